"""What unidev needs to know of a framework."""

import functools
import importlib
import itertools
import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from unidev._backends.protocol.scalars import fits
from unidev._backends.protocol.usage import Usage
from unidev._core.buffer import Buffer
from unidev._core.cuda.streams import HOST, Stream, order, resolve_stream
from unidev._core.cuda.transfers import upload
from unidev._core.device import Device, Target
from unidev._core.dtypes import COMPLEX, FLOAT16, FLOAT32, FLOAT64, SIGNED, UNSIGNED, DType, LazyTable
from unidev._core.layout import Layout
from unidev._core.loan import Loan
from unidev._core.plan import Abilities
from unidev._core.trees import Node

_T = TypeVar("_T")
_ITEM_ACCESS = {"getitem": operator.getitem, "setitem": operator.setitem}
_IN_PLACE: dict[str, Callable[[Any, Any], Any]] = {
    "add": operator.iadd,
    "subtract": operator.isub,
    "multiply": operator.imul,
    "divide": operator.itruediv,
}
_FLOATS = frozenset((FLOAT16, FLOAT32, FLOAT64, *COMPLEX))
_INTEGERS = frozenset((*SIGNED, UNSIGNED[0]))  # torch has no arithmetic on the wider unsigned ones.

# The ufuncs behind the operators of NumPy and CuPy, with the standard's name for each.
_UFUNC_OPERATORS = {
    **{name: name for name in "add subtract multiply divide floor_divide remainder matmul".split()},
    **{name: name for name in "bitwise_and bitwise_or bitwise_xor".split()},
    **{name: name for name in "equal not_equal less less_equal greater greater_equal".split()},
    "true_divide": "divide",
    "power": "pow",
    "left_shift": "bitwise_left_shift",
    "right_shift": "bitwise_right_shift",
}


# What the layers above add to every device, by name: its "namespace", and NumPy's protocols. Each loads at first use.
extension_loaders: dict[str, Callable[["BackendDevice"], Any]] = {}


def always(value: _T) -> Callable[[], _T]:
    """`lambda: value` without a Python frame, which costs up to 0.4 µs amid JAX's calls."""
    return itertools.repeat(value).__next__


_ON_THE_HOST = always(HOST)


class BackendDevice:
    """One device of one backend, with what its hot paths need at hand. They compare by identity."""

    def __init__(
        self,
        backend: "Backend",
        name: str,
        native_device: Any,
        abilities: Callable[[], Abilities],
        current_stream: Callable[[], Stream] = _ON_THE_HOST,
    ) -> None:
        self.backend = backend
        self.public = Device(name)
        self.native_device = native_device
        # The GPU's ordinal, or None on the host.
        self.ordinal = self.public.index if self.public.kind == "cuda" else None
        self.abilities = abilities
        self.current_stream = current_stream
        # The stream on which native code may have written an array unseen, if it can write at all.
        self.native_writer: Callable[[], Stream | None] = always(None) if backend.immutable else current_stream
        # If the framework works on a stream that users cannot choose: the one after which it orders an import.
        self.entry_stream: Stream | None = None
        # For an immutable framework: stands for all its own memory, which needs no order.
        self.constant_buffer: Buffer | None = None
        # Whether an array that is put here by default would draw a computation off other devices; see `left_unplaced`.
        self.draws_work = False
        self.array_type = backend.array_type
        # True for the device of arrays that span several.
        self.sharded = False
        # Its functions by the standard's names, such as "add" or "linalg.svd".
        self.ops: LazyTable[str, Callable[..., Any]] = LazyTable(lambda name: backend.function(name, self))
        self.extensions: LazyTable[str, Any] = LazyTable(lambda name: extension_loaders[name](self))
        # Where each target string leads from here.
        self.targets: dict[str, BackendDevice] = {}

    def stream_for(self, stream: Any) -> Stream:
        """The stream on which the framework will use an array for which a user has named `stream`."""
        if stream is None or self.ordinal is None or self.entry_stream is not None:
            return self.current_stream()
        return resolve_stream(stream, self.ordinal)

    def binary_op(self, name: str) -> tuple[Any, Any, Any]:
        """The function and, for an override, the framework's own and the dtypes for which that is right on equals."""
        compute = self.ops[name]
        direct, dtypes = getattr(compute, "direct", (None, ()))
        return compute, direct, dtypes


class Backend(ABC):
    """One framework. A `native` is one of its arrays; work is queued on its current stream."""

    name: str
    # The exact type of its concrete arrays.
    array_type: type
    # Its Array API namespace, by module name.
    namespace_name: str
    # Whether its arrays never change, so that an assignment makes a new one.
    immutable = False
    # What the names of its own ufuncs start with.
    ufunc_prefix = ""

    def __init__(self) -> None:
        self._devices: dict[tuple[str, int], BackendDevice] = {}

    # Devices

    @abstractmethod
    def count(self, kind: str) -> int:
        """How many devices of a kind, "cpu" or "cuda", it can use."""

    @abstractmethod
    def _make_device(self, kind: str, number: int) -> BackendDevice: ...

    @abstractmethod
    def default_device(self) -> BackendDevice:
        """Where it puts a new array."""

    def current_gpu(self) -> int:
        return 0

    def device(self, kind: str, number: int) -> BackendDevice:
        device = self._devices.get((kind, number))
        if device is None:
            count = self.count(kind)
            if number >= count:
                raise ValueError(
                    f"there is no device {self.name}:{kind}:{number}: this {self.name} sees {count} {kind} devices"
                )
            device = self._devices.setdefault((kind, number), self._make_device(kind, number))
        return device

    def target_of(self, device: Any) -> Target | None:
        """What one of the framework's own device objects names; None for any other object."""
        return None

    # Looking at an array

    @abstractmethod
    def admit(self, native: Any) -> tuple[Any, BackendDevice]:
        """A user's array as a plain one, and its device. Raises for one that is masked, sparse, deleted and so on."""

    def dtype_of(self, native: Any) -> DType:
        dtype: DType = native.dtype
        return dtype

    def native_dtype(self, dtype: DType) -> Any:
        return dtype

    def is_readonly(self, native: Any) -> bool:
        """Whether the framework itself forbids writing to this array's memory."""
        return self.immutable

    def write_detector(self, native: Any) -> Callable[[], bool]:
        """For the checking mode: tells whether `native` or a view of it may have been written. It keeps no memory."""
        return lambda: True

    def is_traced(self, native: Any) -> bool:
        """Whether the framework follows what is computed from `native`, so that it must stay on this backend."""
        return False

    @abstractmethod
    def layout(self, native: Any, device: BackendDevice) -> Layout:
        """Orders nothing. Raises if the array has no memory of its own to show."""

    def pointer(self, native: Any, device: BackendDevice) -> int:
        return self.layout(native, device).ptr

    def has_memory(self, native: Any) -> bool:
        """False for a stand-in that could be on any device."""
        return True

    def identity(self, native: Any) -> Hashable:
        """Equal for two arrays that are the same elements, as tied weights are. It holds while both are alive."""
        return id(native)

    def local_parts(self, native: Any) -> list[Any]:
        """The arrays on one device each that hold this process's share of the values."""
        return [native]

    def detached(self, native: Any) -> Any:
        """`native` in a form whose writes the framework does not follow."""
        return native

    def check_can_gather(self, native: Any) -> None:  # noqa: B027
        """Raises if a sharded array has values that only other processes hold."""

    def check_can_leave(self, native: Any) -> None:  # noqa: B027
        """Raises if something would be lost were another framework to take `native`."""

    def split_tree(self, node: Any) -> Node | None:
        """The parts of an object whose type is registered with the framework as a pytree."""
        return None

    # Buffers and loans

    @abstractmethod
    def find(self, native: Any) -> Buffer | Loan | None:
        """The loan that `native` derives from, or else its memory's buffer, if it has one yet."""

    @abstractmethod
    def attach(self, native: Any, device: BackendDevice, stream: Stream, is_home: bool = False) -> Buffer:
        """Give a buffer to memory for which `find` found nothing. `stream` wrote it and, if `is_home`, allocated it."""

    def keeper(self, native: Any, buffer: Buffer) -> object:
        """An object that keeps the memory of `native` allocated."""
        return native

    def describe(self, native: Any, device: BackendDevice, stream: Stream) -> tuple[Layout, Buffer, object]:
        """The layout, buffer and keeper of `native`, for a loan on `stream`."""
        self.check_can_leave(native)
        layout = self.layout(native, device)
        found = self.find(native) or self.attach(native, device, device.current_stream())
        if isinstance(found, Buffer):
            return layout, found, self.keeper(native, found)
        if found.readonly:
            layout.readonly = True
        return layout, found.buffer, found.keeper

    @abstractmethod
    def view(self, layout: Layout, loan: Loan, device: BackendDevice) -> Any:
        """An array on memory that its abilities allow. Its memory object owns `loan`."""

    def views(
        self,
        layouts: Sequence[Layout],
        loans: Sequence[Loan],
        device: BackendDevice,
        stream: Stream,
        users: set[Stream],
    ) -> list[Any]:
        """Like `view` for many loans on `stream`, which has yet to follow their memory's `users`."""
        for user in users:
            order(stream, user)
        return [self.view(layout, loan, device) for layout, loan in zip(layouts, loans, strict=True)]

    def view_of_numpy(self, array: Any) -> Any:
        """A quick share of a NumPy array that needs no plan, or None."""
        return None

    def numpy_view(self, native: Any) -> Any:
        """A quick share with NumPy that needs no loan, or None. Its base must lead to an array of this backend."""
        return None

    def loans_under(self, native: Any) -> list[Loan]:
        """The loans whose end deletes `native`."""
        return []

    def anchored(self, native: Any, device: BackendDevice) -> Any:
        """`native`, in a form whose operations stay on `device`."""
        return native

    def take_back(self, view: Any) -> None:  # noqa: B027
        """Make sure that the framework is done with an array that `view` made, where no stream can tell."""

    def end_export(self, native: Any, keeper: object) -> None:  # noqa: B027
        """Make `native` free to donate again, although views of it that `keeper` keeps may linger."""

    def undonatable(self, native: Any, device: BackendDevice) -> Any:
        """An array from `view`, in a form whose memory the framework will not reuse for a result."""
        return native

    def left_unplaced(self, native: Any, device: BackendDevice) -> Any:
        """A host array for which the user named no device, so it must not draw a computation off the GPU."""
        return native

    def reads_late(self, device: BackendDevice, traced: bool) -> bool:
        """Whether an operation may read its operands later, with no stream to hold a native write back."""
        return False

    def await_reads(self, device: BackendDevice) -> None:  # noqa: B027
        """Block until the operations that read late have run."""

    # Imports that the framework makes by itself

    def is_importing(self) -> bool:
        """A hint that its `from_dlpack` is the one asking for a capsule."""
        return False

    def expect_import(self, layout: Layout, loan: Loan, device: BackendDevice | None) -> None:  # noqa: B027
        """A capsule of `loan` has gone out. `device` is its own if `is_importing` said so."""

    def stream_in_use(self, ordinal: int) -> Stream | None:
        """The stream that users have made current, found without starting the framework's use of the GPU."""
        return None

    # Making arrays

    @abstractmethod
    def empty(self, shape: tuple[int, ...], dtype: DType, device: BackendDevice) -> Any:
        """A row-major array with any contents."""

    @abstractmethod
    def copy(self, native: Any, dtype: DType, device: BackendDevice) -> Any:
        """A dense copy that shares nothing with `native`."""

    def copy_many(self, natives: Sequence[Any], dtypes: Sequence[DType], device: BackendDevice) -> list[Any]:
        return [self.copy(native, dtype, device) for native, dtype in zip(natives, dtypes, strict=True)]

    def upload(self, host: np.ndarray[Any, Any], device: BackendDevice) -> Any:
        """A copy on the GPU of a row-major array, which is free to change once this returns."""
        result = self.empty(host.shape, host.dtype, device)
        upload(self.pointer(result, device), host, device.current_stream())
        return result

    def moves_itself(self, native: Any) -> bool:
        """Whether only `move` can take this array to another of its devices. unidev's transfers are faster."""
        return self.is_traced(native)

    def move(self, native: Any, device: BackendDevice) -> Any:
        raise NotImplementedError

    def pin_to_stream(self, native: Any, stream: Stream) -> None:
        """Tell its allocator that a traced array, for which no view can stand in, is in use on `stream`."""
        raise NotImplementedError

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, MemoryError)

    def free_cached_memory(self, ordinal: int) -> None:  # noqa: B027
        """Give the memory that its allocator keeps for reuse on a GPU back to the driver."""

    def usage(self, ordinal: int) -> Usage | None:
        """What it has on a GPU, found without starting it there. None if it has not started, or does not say."""
        return None

    def allocation(self, native: Any) -> tuple[Hashable, int]:
        """What tells the allocation under `native` from others, and its bytes."""
        return id(native), math.prod(native.shape) * self.dtype_of(native).itemsize

    def drop_references(self) -> None:  # noqa: B027
        """Make it let go of the arrays that it has put aside to free later."""

    def seal(self, native: Any, keeper: object = None) -> Any:
        """A private array that foreign work has filled, as a value that follows all work on the current stream."""
        return native

    def finish(self, native: Any) -> None:  # noqa: B027
        """Block until `native` has been computed, where that is not a matter of streams."""

    # Functions

    @functools.cached_property
    def namespace(self) -> Any:
        return importlib.import_module(self.namespace_name)

    def function(self, name: str, device: BackendDevice) -> Callable[..., Any]:
        """The standard's function `name`: from the `OVERRIDES` of its `functions`, or else the namespace's."""
        overrides = importlib.import_module(f"unidev._backends.{self.name}.functions").OVERRIDES
        function: Any = overrides.get(name) or _ITEM_ACCESS.get(name)
        return function or operator.attrgetter(name)(self.namespace)  # type: ignore[no-any-return]

    def update_in_place(self, name: str, native: Any, operand: Any, device: BackendDevice) -> bool:
        """Apply the binary function `name` to `native` in place, if that is sure to be right and needs no temporary."""
        update = _IN_PLACE.get(name)
        dtype = self.dtype_of(native)
        if update is None or not (dtype in _FLOATS or (dtype in _INTEGERS and name != "divide")):
            return False
        if isinstance(operand, self.array_type):
            is_safe = operand.dtype == native.dtype and operand.shape in (native.shape, ())  # type: ignore[attr-defined]
        else:
            is_safe = (
                type(operand) in (int, float) if dtype in _FLOATS else type(operand) is int and fits(operand, dtype)
            )
        if is_safe:
            update(native, operand)
        return bool(is_safe)

    def operator_of(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, bool] | None:
        """If this call of one of its functions is an operator at work: the standard's name, and whether in place."""
        label, prefix = getattr(function, "__name__", ""), self.ufunc_prefix
        name = _UFUNC_OPERATORS.get(label.removeprefix(prefix)) if label.startswith(prefix) else None
        out = args[2:] or kwargs.get("out", ())
        out = out if isinstance(out, tuple) else (out,)
        if name is None or len(args) < 2 or kwargs.keys() - {"out", "axes"} or (out and out[0] is not args[0]):
            return None
        return (name, bool(out)) if out or not kwargs else None
