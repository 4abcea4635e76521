"""Makes the one copy that a plan calls for."""

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from unidev._backends.numpy.memory import BACKEND as NUMPY
from unidev._backends.numpy.memory import aligned_copy, aligned_empty
from unidev._backends.protocol.backend import BackendDevice
from unidev._core import runtime
from unidev._core.addresses import pointer_of
from unidev._core.buffer import Buffer
from unidev._core.carrier import host_view
from unidev._core.cuda.release import hold_until_done
from unidev._core.cuda.streams import HOST, Stream, order, order_once, usable_handle
from unidev._core.cuda.transfers import download
from unidev._core.dtypes import FLOAT32, DType
from unidev._core.layout import Layout
from unidev._core.loan import Loan, StreamLoan
from unidev._core.plan import can_view
from unidev._exchange.lending import buffer_of, change_owner, existing_buffer, give_private, lend, view_in
from unidev._exchange.shortage import with_room

HOST_DEVICE = NUMPY.default_device()
_SMALL_COPY = 2**16
# A native array with its layout, buffer and keeper.
Described: TypeAlias = tuple[Any, Layout, Buffer, object]


def read_now(native: Any, device: BackendDevice, operation: Callable[[], Any]) -> Any:
    """Run an operation of the array's own framework that takes a snapshot of it.

    Native writes that follow on the memory's other streams must not overtake it, so those streams wait.
    """
    # An allocator with streams may have made the array on another one than the current.
    buffer = (existing_buffer if device.native_writer() in (None, HOST) else buffer_of)(native, device)
    if buffer is None:
        return with_room(operation)
    stream = device.current_stream()
    result = while_reading([(buffer, native)], stream, operation)
    if stream is HOST and not buffer.immutable:
        device.backend.finish(result)
    return result


def while_reading(memories: Sequence[tuple[Buffer, object]], stream: Stream, operation: Callable[[], Any]) -> Any:
    before, after = (order, order) if len(memories) <= 1 else (order_once(), order_once())
    for buffer, _ in memories:
        buffer.begin_read(stream, before)
    try:
        result = with_room(operation)
    finally:
        for buffer, keeper in memories:
            buffer.end_operation(stream, keeper, False, after)
    for buffer, _ in memories:
        for owner in () if buffer.immutable else buffer.owning_streams():
            after(owner, stream)
    return result


def snapshot(native: Any, device: BackendDevice, dtype: DType) -> Any:
    """A dense copy in the array's own device."""
    return read_now(native, device, lambda: device.backend.copy(native, dtype, device))


def host_values(native: Any, origin: BackendDevice, layout: Layout) -> Any:
    """A NumPy array with the values of a host array, to be read at once, on the same memory if it can be."""
    if origin is HOST_DEVICE:
        return native
    if layout.literal and not origin.backend.immutable:
        return host_view(layout, native)
    if not layout.literal:
        native = snapshot(native, origin, layout.dtype)
    return view_in(native, origin, HOST_DEVICE, HOST, writable=False)


def copy_to(
    native: Any,
    origin: BackendDevice,
    layout: Layout,
    buffer: Buffer,
    keeper: object,
    target: BackendDevice,
    dtype: DType,
    stream: Stream,
) -> Any:
    """A copy of `native` in another backend or device, usable on `stream`. `layout` and `buffer` describe it."""
    if 0 in layout.shape:
        return give_private(target.backend.empty(layout.shape, dtype, target), target, target, stream)
    # Nothing can overtake a read of memory that never changes, so a loan and a plain copy will do.
    is_constant = buffer.immutable and layout.readonly and not target.backend.immutable
    if layout.plain and dtype is layout.dtype and origin.ordinal == target.ordinal:
        # Hot paths: making a view to copy from would take longer than a copy of the bytes.
        if origin.ordinal is None and (copy := _small_host_copy(layout, target)) is not None:
            return copy
        if (
            origin.ordinal is not None
            and is_constant
            and (copy := _gpu_copy(layout, buffer, keeper, target)) is not None
        ):
            return give_private(copy, target, target, stream)
    if is_constant and can_view(layout, target.abilities()):
        view = lend(layout, buffer, keeper, None, target, target.current_stream(), False, scoped=True)[0]
        return give_private(with_room(target.backend.copy, view, dtype, target), target, target, stream)
    if origin.ordinal is None:
        if target.ordinal is None:
            # NumPy copies at once, while JAX would read the source after the call has returned.
            return _give_host_copy(aligned_copy(host_values(native, origin, layout), dtype), target)
        host = np.asarray(host_values(native, origin, layout), dtype, "C")
        return give_private(with_room(target.backend.upload, host, target), target, target, stream)
    if target.ordinal is None:
        host = _download(native, origin, layout, buffer)
        return _give_host_copy(host if host.dtype == dtype else aligned_copy(host, dtype), target)
    if origin.ordinal != target.ordinal:
        return _copy_between_gpus(native, origin, layout, target, dtype, stream)
    ((copy, maker),) = copies_on_gpu([((native, layout, buffer, keeper), dtype)], origin, target)
    return give_private(copy, maker, target, stream)


def copies_on_gpu(
    arrays: Sequence[tuple[Described, DType]], origin: BackendDevice, target: BackendDevice
) -> list[tuple[Any, BackendDevice]]:
    """A copy of each array in its dtype, made by one of two frameworks on its current stream, and that one's device."""
    jobs: dict[BackendDevice, list[tuple[int, Any, DType, tuple[Buffer, object]]]] = {}
    for at, ((native, layout, buffer, keeper), dtype) in enumerate(arrays):
        # A source that can change copies on its own stream, where no later write can overtake the copy.
        maker = origin if not (buffer.immutable and layout.readonly) and origin.abilities().holds[dtype] else target
        if maker is target:
            if not can_view(layout, target.abilities()):
                native = snapshot(native, origin, layout.dtype if target.abilities().holds[layout.dtype] else FLOAT32)
                layout, buffer, keeper = origin.backend.describe(native, origin, target.current_stream())
            if buffer.home_waits and target.entry_stream is None:  # The read itself orders all that a loan would.
                native = target.backend.view(layout, Loan(buffer, keeper, True), target)
            else:
                native = lend(layout, buffer, keeper, origin.native_writer(), target, target.current_stream(), False)[0]
        jobs.setdefault(maker, []).append((at, native, dtype, (buffer, keeper)))
    copies: list[Any] = [None] * len(arrays)
    for maker, job in jobs.items():
        indices, natives, dtypes, memories = zip(*job, strict=True)
        copy_all = functools.partial(maker.backend.copy_many, natives, dtypes, maker)
        for at, copy in zip(indices, while_reading(memories, maker.current_stream(), copy_all), strict=True):
            copies[at] = copy, maker
    return copies


def _small_host_copy(layout: Layout, target: BackendDevice) -> Any:
    if (nbytes := layout.nbytes) > _SMALL_COPY:
        return None
    if target.backend.immutable:
        copy = aligned_empty(layout.shape, layout.dtype)
        ctypes.memmove(pointer_of(copy), layout.ptr, nbytes)
        return _give_host_copy(copy, target)
    copy, destination = empty_with_address(layout.shape, layout.dtype, target)
    if destination:
        ctypes.memmove(destination, layout.ptr, nbytes)
    return copy


def _gpu_copy(layout: Layout, buffer: Buffer, keeper: object, target: BackendDevice) -> Any:
    (copy, destination), stream = empty_with_address(layout.shape, layout.dtype, target), target.current_stream()
    if destination:
        loan = StreamLoan(buffer, keeper, True, stream, False, None)
        runtime.current.driver.copy(destination, layout.ptr, layout.nbytes, usable_handle(stream), stream._ordinal)
        loan.close()
    return copy


def empty_with_address(shape: tuple[int, ...], dtype: DType, target: BackendDevice) -> tuple[Any, int]:
    """A new array and its address, or None and 0 if it has no memory to show, as under a torch.func transform."""
    backend = target.backend
    array = with_room(backend.empty, shape, dtype, target)
    try:
        ptr = backend.pointer(array, target) if type(array) is backend.array_type and 0 not in shape else 0
    except RuntimeError:
        ptr = 0
    return array if ptr else None, ptr


def _give_host_copy(copy: Any, target: BackendDevice) -> Any:
    """A NumPy array that nothing else refers to, as an array of `target`. Its buffer is found through the loan."""
    if target is HOST_DEVICE:
        return copy
    layout, buffer = NUMPY.layout(copy, HOST_DEVICE), Buffer(HOST)
    change_owner(layout, buffer, target)
    return lend(layout, buffer, copy, HOST, target, HOST, True, scoped=True)[0]


def _download(native: Any, origin: BackendDevice, layout: Layout, buffer: Buffer) -> Any:
    stream = origin.current_stream()
    if not (layout.plain or (layout.literal and layout.is_dense())):
        native = snapshot(native, origin, layout.dtype)
        layout, buffer, _ = origin.backend.describe(native, origin, stream)
    buffer.begin_read(stream)  # The download has ended when it returns, so nothing need be held or ordered after it.
    return np.ndarray(layout.shape, layout.dtype, *download(layout.ptr, layout.nbytes, stream), layout.strides)


def _copy_between_gpus(
    native: Any, origin: BackendDevice, layout: Layout, target: BackendDevice, dtype: DType, stream: Stream
) -> Any:
    wire = dtype if origin.abilities().holds[dtype] else FLOAT32
    if wire != layout.dtype or not (layout.literal and layout.is_row_major()):
        native = snapshot(native, origin, wire)
    result = with_room(target.backend.empty, layout.shape, wire, target)
    sender, receiver = origin.current_stream(), target.current_stream()
    layout, _, _keeper = origin.backend.describe(native, origin, sender)
    destination = target.backend.pointer(result, target)
    order(sender, receiver)  # The new block may still be in use by work queued there.
    try:
        read_now(
            native,
            origin,
            lambda: runtime.current.driver.copy(
                destination, layout.ptr, layout.nbytes, usable_handle(sender), sender._ordinal
            ),
        )
        order(receiver, sender)
    except BaseException:
        hold_until_done(result, sender)
        raise
    result = target.backend.seal(result)
    return give_private(result if wire == dtype else snapshot(result, target, dtype), target, target, stream)
