"""CuPy's memory."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy
from cupy import ndarray
from cupy.cuda import MemoryPointer, UnownedMemory, get_current_stream

from unidev._backends.cupy import arenas, blocks, copies
from unidev._backends.cupy.arenas import ALLOCATED
from unidev._backends.protocol.backend import Backend, BackendDevice, always
from unidev._backends.protocol.usage import Usage
from unidev._core import dtypes
from unidev._core.buffer import Buffer
from unidev._core.cuda import pool
from unidev._core.cuda.streams import PER_THREAD, Stream, stream_at
from unidev._core.device import Target
from unidev._core.dtypes import DType
from unidev._core.layout import Layout
from unidev._core.loan import Loan
from unidev._core.owners import anchored, buffer_in_use, find_anchored, find_in_use
from unidev._core.plan import Abilities

_HOLDS = dtypes.membership(dtypes.NAMES.difference(dtypes.FLOAT8_NAMES))


def _array_without_wrappers(shape: tuple[int, ...], dtype: DType, memory: Any, strides: tuple[int, ...]) -> Any:
    """`cupy.ndarray(...)` without its two layers of Python, which take a third of its time."""
    array = _new_array(ndarray)
    array._init(shape, dtype, memory, strides)
    return array


_new_array = cupy.ndarray.__mro__[1].__new__
_array_on = _array_without_wrappers if hasattr(cupy.ndarray, "_init") else cupy.ndarray


def _current_stream_getter(ordinal: int) -> Callable[[], Stream]:
    last: tuple[object, Any] = (None, None)

    def current_stream() -> Stream:
        """Hot path."""
        nonlocal last
        native = get_current_stream(ordinal)
        seen, stream = last
        if native is not seen:
            stream = stream_at(native.ptr, ordinal, native)
            if native.ptr != PER_THREAD:
                last = native, stream
        return stream  # type: ignore[no-any-return]

    return current_stream


class CuPyBackend(Backend):
    name = "cupy"
    array_type = cupy.ndarray
    namespace_name = "array_api_compat.cupy"
    ufunc_prefix = "cupy_"

    @functools.cached_property
    def _gpus(self) -> int:
        return int(cupy.cuda.runtime.getDeviceCount()) if cupy.cuda.is_available() else 0

    def count(self, kind: str) -> int:
        return self._gpus if kind == "cuda" else 0

    def _make_device(self, kind: str, number: int) -> BackendDevice:
        abilities = Abilities("cupy", number, _HOLDS)
        device = cupy.cuda.Device(number)
        return BackendDevice(self, f"cupy:cuda:{number}", device, always(abilities), _current_stream_getter(number))

    def current_gpu(self) -> int:
        return int(cupy.cuda.runtime.getDevice())

    def default_device(self) -> BackendDevice:
        return self.device("cuda", self.current_gpu() if self._gpus else 0)

    def target_of(self, device: Any) -> Target | None:
        return Target("cupy", "cuda", device.id) if isinstance(device, cupy.cuda.Device) else None

    def admit(self, native: Any) -> tuple[Any, BackendDevice]:
        if type(native) is not ndarray:
            native = native.view(type=cupy.ndarray)
        if not _HOLDS[native.dtype]:
            raise dtypes.unsupported(native.dtype)
        key = "cuda", native.data.device_id
        return native, self._devices.get(key) or self.device(*key)

    def layout(self, native: Any, device: BackendDevice) -> Layout:
        shape, strides, dtype = native.shape, native.strides, native.dtype
        # The stride of an axis of length 1 can be anything.
        plain = strides == (dtype.itemsize,) or (native.flags.c_contiguous and 1 not in shape)
        return Layout(native.data.ptr, shape, strides, dtype, device.ordinal, False, True, plain)

    def pointer(self, native: Any, device: BackendDevice) -> int:
        return native.data.ptr  # type: ignore[no-any-return]

    def identity(self, native: Any) -> Hashable:
        return native.data.ptr, native.shape, native.strides, native.dtype, id(native.data.mem)

    def describe(self, native: Any, device: BackendDevice, stream: Stream) -> tuple[Layout, Buffer, object]:
        """Hot path."""
        memory = native.data.mem
        if type(memory) not in ALLOCATED:
            return super().describe(native, device, stream)
        buffer = memory.__dict__.get("_unidev_buffer") or self.attach(native, device, device.current_stream())
        layout = self.layout(native, device)
        if layout.plain and memory.identity == "Memory" and layout.dtype.isbuiltin == 1:
            layout.array = native
        return layout, buffer, native

    def find(self, native: Any) -> Buffer | Loan | None:
        memory = native.data.mem
        if type(memory) in ALLOCATED:
            return getattr(memory, "_unidev_buffer", None)
        if type(memory) is _LentMemory:
            return memory.loan
        return find_anchored(_root(native)) or find_in_use(memory)

    def attach(self, native: Any, device: BackendDevice, stream: Stream, is_home: bool = False) -> Buffer:
        """Hot path."""
        memory = native.data.mem
        home = stream if is_home or arenas.is_reused_on(memory, stream) else None
        if type(memory) in ALLOCATED:
            buffer: Buffer = memory.__dict__.setdefault("_unidev_buffer", Buffer(home))
        else:  # It takes neither an attribute nor a weak reference.
            buffer = anchored(_root(native), buffer_in_use(memory, home))
        if home is None:
            buffer.observe(stream)
        return buffer

    def stream_in_use(self, ordinal: int) -> Stream | None:
        return self.device("cuda", ordinal).current_stream() if ordinal < self._gpus else None

    def view(self, layout: Layout, loan: Loan, device: BackendDevice) -> Any:
        """Hot path."""
        ptr, shape = layout.ptr, layout.shape
        if layout.plain and shape and shape[0] > 1:
            low, high = ptr, ptr + shape[0] * layout.strides[0]
        else:
            low, high = layout.extent()
        memory = _LentMemory(low, high - low, None, device.ordinal)
        memory.loan = loan
        return _array_on(shape, layout.dtype, MemoryPointer(memory, ptr - low), layout.strides)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: BackendDevice) -> Any:
        return self._on(device, cupy.ndarray)(shape, dtype)

    def copy(self, native: Any, dtype: DType, device: BackendDevice) -> Any:
        if dtype == native.dtype:
            return self._on(device, native.copy)()
        return self._on(device, native.astype)(dtype, order="C")

    def copy_many(self, natives: Sequence[Any], dtypes: Sequence[DType], device: BackendDevice) -> list[Any]:
        small = [at for at, native in enumerate(natives) if copies.can_join(native, dtypes[at])]
        if len(small) < 2:
            return super().copy_many(natives, dtypes, device)
        made = dict(zip(small, self._on(device, copies.copy_together)([natives[at] for at in small]), strict=True))
        return [made[at] if at in made else self.copy(native, dtypes[at], device) for at, native in enumerate(natives)]

    def free_cached_memory(self, ordinal: int) -> None:
        if ordinal < self._gpus:
            blocks.free_postponed()
            with cupy.cuda.Device(ordinal):
                cupy.get_default_memory_pool().free_all_blocks()

    def usage(self, ordinal: int) -> Usage | None:
        if ordinal >= self._gpus:
            return None
        own = cupy.get_default_memory_pool()
        with cupy.cuda.Device(ordinal):
            return Usage(own.used_bytes(), own.free_bytes(), pool.allocated[ordinal])

    def allocation(self, native: Any) -> tuple[Hashable, int]:
        return native.data.mem.ptr, native.data.mem.size

    def function(self, name: str, device: BackendDevice) -> Callable[..., Any]:
        return self._on(device, super().function(name, device))

    def _on(self, device: BackendDevice, function: Callable[..., Any]) -> Callable[..., Any]:
        """CuPy works on the current GPU, whichever one its operands are on."""
        if self._gpus == 1:
            return function

        def on_its_gpu(*args: Any, **kwargs: Any) -> Any:
            with cupy.cuda.Device(device.ordinal):
                return function(*args, **kwargs)

        return on_its_gpu


class _LentMemory(UnownedMemory):
    __slots__ = ("loan",)
    loan: Loan


def _root(native: Any) -> Any:
    return native if native.base is None else native.base


BACKEND = CuPyBackend()
