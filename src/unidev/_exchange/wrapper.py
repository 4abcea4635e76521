"""What hand-overs know of a `UniArray`: its slots, and how a native array goes in and comes out."""

import math
import weakref
from typing import Any, ClassVar, TypeVar

import numpy as np

from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._core.buffer import Buffer, WriteListener
from unidev._core.cuda.streams import HOST, Stream
from unidev._core.device import Device
from unidev._core.dtypes import DType
from unidev._core.errors import ExchangeError
from unidev._core.plan import copy_because
from unidev._core.trees import Leaf
from unidev._exchange.copies import snapshot
from unidev._exchange.foreign import admit
from unidev._exchange.handover import report_copy
from unidev._exchange.lending import buffer_of, existing_buffer

# The buffer of a wrapper that has none: it is private, an emulated view, a tracer or a result of compiled code.
UNTRACKED = Buffer(None)


class EmulatedView:
    """A view that its backend cannot express. Its wrapper's `_native` gives only the shape and the dtype."""

    __slots__ = ()
    # Why every hand-over of it is a copy, if it is.
    why_copied: str | None = None

    def value(self, view: "Wrapper") -> Any:
        """The view's present value, as a native array that is ready on the current stream."""
        raise NotImplementedError

    def commit(self, view: "Wrapper", value: Any) -> None:
        """Write a native array of the view's shape, dtype and device through to the array that it is a view of."""
        raise NotImplementedError


class Wrapper(Leaf):
    """The base of `UniArray`. A read on `stream` needs no bookkeeping if that is `_private_on` or `_buffer.free_on`."""

    __slots__ = ("__weakref__", "_buffer", "_device", "_native", "_private_on", "_view")
    _native: Any
    _device: BackendDevice
    # While nothing else refers to the memory: the stream that allocated and wrote it.
    _private_on: Stream | None
    _buffer: Buffer
    _view: EmulatedView | None
    # The class of new wrappers.
    _class: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        if cls.__base__ is Wrapper:
            Wrapper._class = cls

    def __setitem__(self, key: Any, value: Any, /) -> None:
        raise NotImplementedError

    @property
    def dtype(self) -> DType:
        """A NumPy dtype, on every backend."""
        return self._device.backend.dtype_of(self._native)

    @property
    def device(self) -> Device:
        """The backend, and where it works."""
        return self._device.public

    @property
    def backend(self) -> str:
        """`"numpy"`, `"cupy"`, `"jax"` or `"torch"`."""
        return self._device.backend.name

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return tuple(self._native.shape)

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return self._native.ndim  # type: ignore[no-any-return]

    @property
    def size(self) -> int:
        """The number of elements."""
        return math.prod(self._native.shape)


W = TypeVar("W", bound=Wrapper)


def new_wrapper(
    native: Any,
    device: BackendDevice,
    private_on: Stream | None = None,
    buffer: Buffer = UNTRACKED,
    view: EmulatedView | None = None,
) -> Any:
    array = object.__new__(Wrapper._class)
    array._native = native
    array._device = device
    array._private_on = private_on
    array._buffer = buffer
    array._view = view
    return array


def wrap(native: Any, device: BackendDevice, stream: Stream | None = None) -> Any:
    """Wrap an admitted array that others may refer to, last written on `stream` or else the current one."""
    array = new_wrapper(native, device)
    track(array, stream)
    return array


def wrap_result(native: Any, device: BackendDevice, stream: Stream) -> Any:
    """Wrap what an operation on `device` returned: new memory, or a view of an operand that has a buffer."""
    backend = device.backend
    if device.constant_buffer is not None:
        array = wrap(*backend.admit(native))  # Only the result itself tells where it is.
        if array._buffer is array._device.constant_buffer and not (array._device.sharded or backend.find(native)):
            array._private_on, array._buffer = array._device.current_stream(), UNTRACKED
        return array
    if isinstance(native, np.generic):
        return new_wrapper(np.asarray(native), device, stream)
    if type(native) is not device.array_type:
        native = admit(native)[0]
    buffer = existing_buffer(native, device)
    return new_wrapper(native, device, stream) if buffer is None else new_wrapper(native, device, None, buffer)


def track(array: Wrapper, stream: Stream | None = None) -> None:
    """Give a wrapper the buffer of its memory, which native work on `stream` may have written."""
    native, device = array._native, array._device
    backend, buffer = device.backend, device.constant_buffer
    if not backend.has_memory(native):
        buffer = UNTRACKED  # Its device is a guess, which a concrete result such as `x > 0` must not inherit.
    elif buffer is None:
        stream = stream or device.current_stream()
        buffer = buffer_of(native, device, stream)
        buffer.observe(stream)
    else:
        native = array._native = backend.anchored(native, device)
        for loan in backend.loans_under(native):
            listener = _LeavesShare(array)
            listener.loan, listener.native = weakref.ref(loan), weakref.ref(native)
            loan.buffer.listen((id(loan), id(array)), listener)
            buffer = buffer if loan.buffer.immutable else loan.buffer
        if stream not in (None, HOST, device.current_stream()):
            buffer = buffer_of(native, device)
            buffer.observe(stream)
    array._buffer, array._private_on = buffer, None


class _LeavesShare(WriteListener):
    """Refers to a wrapper of an immutable array on lent memory, which must keep its value."""

    __slots__ = ("loan", "native")
    loan: weakref.ref[Any]
    native: weakref.ref[Any]

    def before_write(self) -> bool:
        array = self()
        if array is not None and array._view is None and array._native is self.native():
            take_own_copy(array)
        return False

    def depends_on(self, loan: object) -> bool:
        return self.loan() is loan


def leave_share(array: Wrapper) -> None:
    """For a wrapper of an immutable array: take a copy now if it is on memory that may change."""
    if array._buffer is not UNTRACKED and not array._buffer.immutable:
        take_own_copy(array)


def take_own_copy(array: Wrapper) -> None:
    device = array._device
    report_copy(array._native, device, "memory that this JAX-backed array shares is about to change")
    array._native = snapshot(array._native, device, array.dtype)
    array._private_on, array._buffer = device.current_stream(), UNTRACKED


def replace_value(array: Wrapper, value: Any) -> None:
    """Give an immutable array or an emulated view a new native value, computed on the current stream."""
    if array._view is not None:
        array._view.commit(array, value)
        return
    array._native, array._device = array._device.backend.admit(value)
    track(array)
    leave_share(array)  # An assignment takes values: the memory that they came from may change.


def public_native(array: Wrapper) -> Any:
    """The array's native value, with a buffer for the aliases that may now be made of it."""
    if array._buffer is UNTRACKED:
        if array._view is not None:
            return array._view.value(array)
        stream, device = array._private_on, array._device
        if stream is None:
            track(array)
        else:
            array._buffer = device.constant_buffer or buffer_of(array._native, device, stream, is_home=True)
            array._private_on = None
    elif array._buffer.deserted and not array._device.backend.immutable:
        _follow(array)
    if array._buffer.arriving is not None:
        array._buffer.await_arrival()
    return array._native


def _follow(array: Wrapper) -> None:
    """torch's `set_` and `data =` may have given the native array other memory."""
    native, device = array._device.backend.admit(array._native)
    if device is not array._device:
        raise ExchangeError(
            f"this array's tensor has moved from {array.device} to {device.public} since it was wrapped; "
            "wrap it again with unidev.asarray"
        )
    array._buffer = buffer_of(native, device)


def inspected_native(array: Wrapper) -> Any:
    """Like `public_native`, for a caller that keeps no reference and makes no alias."""
    return array._native if array._private_on is not None else public_native(array)


def unwrap(x: Any, prefer: Backend | None = None, copy: bool | None = None) -> tuple[Any, BackendDevice]:
    """Any array, wrapped or not, as a native one and its device."""
    if isinstance(x, Wrapper):
        return public_native(x), x._device
    return admit(x, prefer, copy)


def why_copied(x: Any, copy: bool | None) -> str | None:
    """Why a hand-over of `x` gives a copy whatever its target, if it does. Raises if `copy` forbids that."""
    reason = x._view.why_copied if isinstance(x, Wrapper) and x._view is not None else None
    if reason and copy is False:
        refusal = copy_because(reason, copy)
        raise refusal._error(refusal.reason)
    return reason


def unwrap_announced(x: Any, prefer: Backend | None, copy: bool | None) -> tuple[Any, BackendDevice]:
    """Like `unwrap`, before a hand-over. That reports a copy that was asked for; this reports one that was not."""
    if (reason := why_copied(x, copy)) and not copy:
        report_copy(x._native, x._device, reason)
    return unwrap(x, prefer, copy)
