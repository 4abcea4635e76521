"""PyTorch's memory."""

import dataclasses
import functools
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor, from_numpy, strided
from torch.autograd import forward_ad

from unidev._backends.protocol.backend import Backend, BackendDevice, always
from unidev._backends.torch import foreign, moves, pool, resizes, versions
from unidev._backends.torch.compiler import require_no_recording
from unidev._backends.torch.operators import OPERATORS
from unidev._backends.torch.streams import current_stream_getter, record_stream
from unidev._core import dtypes, hooks
from unidev._core.buffer import Buffer
from unidev._core.cuda.streams import HOST, LEGACY, Stream, stream_at
from unidev._core.device import Target
from unidev._core.dlpack import make_capsule
from unidev._core.dtypes import DType
from unidev._core.errors import ExchangeError, UnsupportedTypeError
from unidev._core.layout import Layout
from unidev._core.loan import Loan
from unidev._core.owners import buffer_in_use
from unidev._core.plan import Abilities
from unidev._core.trees import Node

_NAMES = {getattr(torch, name): name for name in dtypes.NAMES if name in vars(torch)}
# The others may be a compiler's stand-ins.
_REAL_TENSORS = (Tensor, torch.nn.Parameter)
_HOLDS = dtypes.membership(_NAMES.values())
_BATCHED = frozenset(
    (torch.bool, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32, torch.float64)
)
_FROM_NUMPY = frozenset((*dtypes.STANDARD, dtypes.FLOAT16))
TO_TORCH: dict[DType, Any] = dtypes.LazyTable(lambda dtype: getattr(torch, dtype.name))
FROM_TORCH: dict[Any, DType] = dtypes.LazyTable(lambda dtype: dtypes.named(_NAMES[dtype]))


# The private entry points take a fraction of the time of the public ones behind them.
_copy_lists = getattr(torch, "_foreach_copy_", None)
_import_capsule = getattr(torch._C, "_from_dlpack", torch.from_dlpack)


def _new_buffer(tensor: Any, stream: Stream) -> Buffer:
    """The allocator knows on which stream it made a block, and spares it for any other that it is told of. Hot path."""
    if stream is HOST:
        return resizes.host_buffer()
    # The allocator takes every thread's default stream for one. The legacy stream follows them all.
    record_stream(tensor, stream._handle if stream._thread is None else LEGACY, stream._ordinal)
    return Buffer(stream)


def _found_on(storage: Any) -> Any:
    """Hot path."""
    notes = storage.__dict__
    if "_unidev_ptr" in notes and notes["_unidev_ptr"] != storage.data_ptr():
        del notes["_unidev_ptr"], notes["_unidev"]  # `share_memory_` has moved it off the lent memory.
    return notes.get("_unidev")


def _on_loan(tensor: Any, loan: Loan) -> Any:
    """Make the storage of a new tensor own `loan`. Hot path."""
    try:
        notes = tensor.untyped_storage().__dict__
    except RuntimeError:  # Under a torch.func transform even a new tensor is wrapped.
        tensor = torch.func.debug_unwrap(tensor)
        notes = tensor.untyped_storage().__dict__
    notes["_unidev"], notes["_unidev_ptr"] = loan, tensor.data_ptr()
    if not loan.buffer.immutable:
        tensor, notes["_unidev_counter"] = versions.counting_writes(tensor, loan.buffer)
    return tensor


_IMPORTS = "gradients of tensors from torch.from_dlpack"
# The loans in capsules that `torch.from_dlpack` may be about to take, by address.
_offered: weakref.WeakValueDictionary[int, Loan] = weakref.WeakValueDictionary()


@functools.cache
def _watch_imports() -> None:
    """Only the tensor itself leads to its version counter, so unidev must see the ones that torch makes."""
    original = torch._C._from_dlpack

    def from_dlpack(capsule: Any) -> Any:
        tensor = original(capsule)
        loan = _offered.pop(torch.func.debug_unwrap(tensor).data_ptr(), None) if _offered else None
        return tensor if loan is None else _on_loan(tensor, loan)

    torch._C._from_dlpack = from_dlpack


def copy_into(outs: Sequence[Any], values: Sequence[Any]) -> None:
    """One kernel serves a list in which the dtypes are all alike."""
    groups: dict[Any, list[tuple[Any, Any]]] = {}
    for out, value in zip(outs, values, strict=True):
        is_plain = out.stride() == value.stride() and not (
            value.is_neg() or value.is_conj() or out.is_neg() or out.is_conj()
        )
        groups.setdefault(
            is_plain and out.dtype in _BATCHED and value.dtype in _BATCHED and (out.dtype, value.dtype), []
        ).append((out, value))
    for key, group in groups.items():
        if key and len(group) > 1 and _copy_lists is not None:
            _copy_lists(*map(list, zip(*group, strict=True)))
        else:
            for out, value in group:
                out.copy_(value)


def _has_tangent(tensor: Any) -> bool:
    return getattr(forward_ad, "_current_level", 0) >= 0 and forward_ad.unpack_dual(tensor).tangent is not None


class TorchBackend(Backend):
    name = "torch"
    array_type = torch.Tensor
    namespace_name = "array_api_compat.torch"
    usage = staticmethod(pool.usage)

    def __init__(self) -> None:
        super().__init__()
        self._by_native_device: dict[Any, BackendDevice] = {}

    def count(self, kind: str) -> int:
        return 1 if kind == "cpu" else int(torch.cuda.device_count())

    def _make_device(self, kind: str, number: int) -> BackendDevice:
        ordinal = number if kind == "cuda" else None
        abilities = Abilities("torch", ordinal, _HOLDS, negative_strides=False)
        if ordinal is None:
            return BackendDevice(self, "torch:cpu", torch.device("cpu"), always(abilities))
        torch.cuda.init()
        device = torch.device("cuda", ordinal)
        return BackendDevice(self, f"torch:{device}", device, always(abilities), current_stream_getter(ordinal))

    def current_gpu(self) -> int:
        return int(torch.cuda.current_device())

    def default_device(self) -> BackendDevice:
        return self._device_at(torch.get_default_device())

    def target_of(self, device: Any) -> Target | None:
        if not isinstance(device, torch.device):
            return None
        _check_device(device)
        return Target("torch", device.type, device.index)

    def _device_at(self, device: Any) -> BackendDevice:
        _check_device(device)
        backend_device = self._by_native_device[device] = self.device(device.type, device.index or 0)
        return backend_device

    def admit(self, native: Any) -> tuple[Any, BackendDevice]:
        """Hot path."""
        if native.layout is not strided or native.is_nested or type(native) is not Tensor:
            _check_is_plain(native)
        if native.dtype not in _NAMES:
            if native.is_quantized:
                raise UnsupportedTypeError("this tensor is quantized; pass x.dequantize()")
            raise dtypes.unsupported(native.dtype)
        device = native.device
        return native, self._by_native_device.get(device) or self._device_at(device)

    def dtype_of(self, native: Any) -> DType:
        return FROM_TORCH[native.dtype]

    def native_dtype(self, dtype: DType) -> Any:
        if not _HOLDS[dtype]:
            raise UnsupportedTypeError(f"torch has no dtype {dtype}")
        return TO_TORCH[dtype]

    def is_traced(self, native: Any) -> bool:
        return (native.requires_grad and torch.is_grad_enabled()) or _has_tangent(native)

    def identity(self, native: Any) -> Hashable:
        try:
            if not (native.requires_grad and torch.is_grad_enabled()) and (ptr := native.data_ptr()):
                return ptr, native.shape, native.stride(), native.dtype, native.is_neg(), native.is_conj()
        except RuntimeError:  # The wrappers of torch.func have no storage.
            pass
        return id(native)

    def local_parts(self, native: Any) -> list[Any]:
        return [_local(native)]

    def detached(self, native: Any) -> Any:
        return native.detach()

    def write_detector(self, native: Any) -> Callable[[], bool]:
        if native.is_inference():
            return super().write_detector(native)
        counter = versions.counter_of(native)
        version = counter._version
        return lambda: bool(counter._version != version)

    def split_tree(self, node: Any) -> Node | None:
        from torch.utils._pytree import SUPPORTED_NODES

        kind = SUPPORTED_NODES.get(type(node))
        if kind is None:
            return None
        children, context = kind.flatten_fn(node)
        keyed = () if kind.flatten_with_keys_fn is None else kind.flatten_with_keys_fn(node)[0]
        keys = [getattr(key, dataclasses.fields(key)[0].name) for key, _ in keyed] or range(len(children))
        return keys, children, lambda children: kind.unflatten_fn(children, context)

    def check_can_leave(self, native: Any) -> None:
        if self.is_traced(native):
            raise ExchangeError(
                "this tensor needs a gradient, which would be lost outside torch; "
                "pass x.detach(), or keep the gradient by calling the other framework through unidev.runs_on"
            )

    def layout(self, native: Any, device: BackendDevice) -> Layout:
        """Hot path."""
        try:
            ptr = native.data_ptr() if type(native) in _REAL_TENSORS else _address_in_subclass(native)
        except RuntimeError:
            ptr = 0
        if not ptr and native.numel():
            raise ExchangeError(
                "this tensor has no memory of its own: it is freed, or stands for other values inside a torch.func "
                "transform or torch.compile; hand it over outside of that"
            )
        dtype = FROM_TORCH[native.dtype]
        itemsize = dtype.itemsize
        steps = native.stride()
        literal = not (native.is_neg() or (dtype.kind == "c" and native.is_conj()))
        if steps == (1,):
            return Layout(ptr, (native.numel(),), (itemsize,), dtype, device.ordinal, False, literal, literal)
        strides = tuple([step * itemsize for step in steps])
        plain = literal and native.is_contiguous()
        return Layout(ptr, tuple(native.shape), strides, dtype, device.ordinal, False, literal, plain)

    def pointer(self, native: Any, device: BackendDevice) -> int:
        require_no_recording()  # What is written there would be left out.
        return native.data_ptr()  # type: ignore[no-any-return]

    def numpy_view(self, native: Any) -> Any:
        """Hot path."""
        if native.requires_grad or getattr(forward_ad, "_current_level", 0) >= 0:
            return None
        require_no_recording(native)
        try:
            storage = native.untyped_storage()
            notes = storage.__dict__
            if "_unidev_ptr" in notes or not storage.data_ptr():
                return None
            notes["_unidev_viewed"] = True
            return native.numpy()
        except (RuntimeError, TypeError):  # No storage, a pending conjugation, or a dtype that NumPy lacks.
            return None

    def view_of_numpy(self, array: Any) -> Any:
        """Hot path."""
        if array.base is not None or array.dtype not in _FROM_NUMPY or not (array.size and array.flags.carray):
            return None
        return _on_loan(from_numpy(array), Loan(buffer_in_use(array, HOST), array, False))

    def describe(self, native: Any, device: BackendDevice, stream: Stream) -> tuple[Layout, Buffer, object]:
        """Hot path."""
        if native.requires_grad or getattr(forward_ad, "_current_level", 0) >= 0:
            self.check_can_leave(native)
        require_no_recording(native)  # What is computed from its memory would be recorded as a constant.
        layout, storage = self.layout(native, device), native.untyped_storage()
        notes = storage.__dict__
        found = (notes and _found_on(storage)) or notes.setdefault(
            "_unidev", _new_buffer(native, device.current_stream())
        )
        if type(found) is Buffer:
            return layout, found, versions.keeper_of(native, storage, found)
        layout.readonly = found.readonly
        return layout, found.buffer, found.keeper

    def find(self, native: Any) -> Buffer | Loan | None:
        try:
            return _found_on(_local(native).untyped_storage())  # type: ignore[no-any-return]
        except RuntimeError:  # The wrappers of torch.func have no storage.
            return None

    def attach(self, native: Any, device: BackendDevice, stream: Stream, is_home: bool = False) -> Buffer:
        native = _local(native)
        try:
            notes = native.untyped_storage().__dict__
        except RuntimeError:
            return Buffer(stream)
        if (is_home and stream._thread is None and stream is not HOST) or type(native) not in _REAL_TENSORS:
            buffer = Buffer(stream)
        elif stream is HOST or stream is device.current_stream():
            buffer = _new_buffer(native, stream)
        else:  # It might not outlive the block, as `record_stream` needs.
            buffer = Buffer(None)
            buffer.observe(stream)
        return notes.setdefault("_unidev", buffer)  # type: ignore[no-any-return]

    def keeper(self, native: Any, buffer: Buffer) -> object:
        return versions.keeper_of(native, native.untyped_storage(), buffer)

    def view(self, layout: Layout, loan: Loan, device: BackendDevice) -> Any:
        """Hot path."""
        array = layout.array
        if array is None:
            tensor = _import_capsule(make_capsule(layout, loan))
        else:
            tensor = from_numpy(array) if layout.ordinal is None else _import_capsule(array.__dlpack__(stream=-1))
        return _on_loan(tensor, loan)

    def expect_import(self, layout: Layout, loan: Loan, device: BackendDevice | None) -> None:
        hooks.guarded(_IMPORTS, _watch_imports)
        hooks.warn_if_disabled(_IMPORTS)
        if layout.nbytes:
            _offered[layout.ptr] = loan

    def stream_in_use(self, ordinal: int) -> Stream | None:
        if torch.cuda.is_initialized():
            return self.device("cuda", ordinal).current_stream()
        return stream_at(LEGACY, ordinal) if ordinal < self.count("cuda") else None

    def empty(self, shape: tuple[int, ...], dtype: DType, device: BackendDevice) -> Any:
        # torch parses lengths that come one by one faster than a tuple of them.
        return torch.empty(*shape or [()], dtype=TO_TORCH[dtype], device=device.native_device)

    def copy(self, native: Any, dtype: DType, device: BackendDevice) -> Any:
        wanted = TO_TORCH[dtype]
        if wanted is native.dtype and native.is_contiguous():
            return native.clone()
        return native.to(wanted, copy=True, memory_format=torch.contiguous_format)

    def copy_many(self, natives: Sequence[Any], dtypes: Sequence[DType], device: BackendDevice) -> list[Any]:
        if len(natives) == 1:
            return [self.copy(natives[0], dtypes[0], device)]
        copies = [self.empty(native.shape, dtype, device) for native, dtype in zip(natives, dtypes, strict=True)]
        copy_into(copies, natives)
        return copies

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, torch.OutOfMemoryError)

    def free_cached_memory(self, ordinal: int) -> None:
        torch.cuda.empty_cache()

    def allocation(self, native: Any) -> tuple[Hashable, int]:
        storage = native.untyped_storage()
        return storage.data_ptr(), storage.nbytes()

    def operator_of(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[str, bool] | None:
        return OPERATORS.get(function) if len(args) == 2 and not kwargs else None

    def move(self, native: Any, device: BackendDevice) -> Any:
        # Some versions lose a pending conjugation or negation on the way.
        return native.resolve_conj().resolve_neg().to(device.native_device)

    def pin_to_stream(self, native: Any, stream: Stream) -> None:
        record_stream(native, stream.handle, stream._ordinal)


def _check_device(device: Any) -> None:
    if device.type == "meta":
        raise UnsupportedTypeError("a tensor on the meta device has no data; make it on 'cpu' or 'cuda' instead")
    if device.type not in ("cpu", "cuda") or (device.type == "cuda" and torch.version.hip):
        raise UnsupportedTypeError(f"unidev does not support torch's device {device}; pass x.cpu()")


def _is_distributed(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def _local(tensor: Any) -> Any:
    """The tensor whose memory an operation on this one reads and writes."""
    return tensor._local_tensor if type(tensor) is not Tensor and _is_distributed(tensor) else tensor


def _address_in_subclass(tensor: Any) -> int:
    """One that only wraps other tensors counts its offset from address 0. A compiler's stand-in warns if asked."""
    if _is_distributed(tensor):
        raise ExchangeError(
            "this is a DTensor, whose values lie on several ranks; pass x.full_tensor() or x.to_local()"
        )
    ptr = 0 if tensor.untyped_storage().device.type == "meta" else tensor.data_ptr()
    return ptr if ptr and ptr != tensor.storage_offset() * tensor.element_size() else 0


def _check_is_plain(tensor: Any) -> None:
    if tensor.is_nested:
        raise UnsupportedTypeError("this tensor is nested, so it has no one shape; pass it to unidev.Ragged.of")
    if tensor.layout is not torch.strided:
        raise UnsupportedTypeError(f"this tensor is sparse or opaque ({tensor.layout}); pass x.to_dense()")
    if isinstance(tensor, torch.masked.MaskedTensor):
        raise UnsupportedTypeError("this is a masked tensor, and its mask would be lost; pass x.to_tensor(value)")


moves.install()
resizes.install()
foreign.install()
BACKEND = TorchBackend()
