"""The protocols through which other libraries take a `UniArray`: DLPack and the CUDA Array Interface."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

from unidev._array import mpi, views
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.registry import host_device, imported_backends, resolve_device
from unidev._core import cai, dlpack
from unidev._core.cuda.driver import EVERY_STREAM
from unidev._core.cuda.release import release_finished
from unidev._core.cuda.streams import Stream, order
from unidev._core.errors import ExchangeError
from unidev._core.plan import checked_copy
from unidev._exchange.export import consumer_stream, lend_capsule
from unidev._exchange.handover import hand_over
from unidev._exchange.lending import existing_buffer
from unidev._exchange.wrapper import Wrapper, public_native, unwrap, why_copied

# The CUDA Array Interface cannot ask what its reader will do. Each of these gets the array and the reader's frame.
interface_checks: list[Callable[[Wrapper, FrameType], None]] = []


def owning_stream(array: Wrapper) -> Stream:
    device = array._device
    if array._private_on is not None:
        return array._private_on
    buffer = None if device.native_writer() is None else existing_buffer(array._native, device)
    current = device.current_stream()
    writer = current if buffer is None else buffer.last_writer()
    if writer._handle == EVERY_STREAM:  # No caller can use that, so the current stream takes its place.
        order(current, writer)
        return current
    return writer


def to_capsule(
    array: Wrapper, stream: Any, max_version: tuple[int, int] | None, dl_device: Any, copy: bool | None
) -> Any:
    release_finished()
    if array._device.sharded:
        raise ExchangeError("this array is sharded over several devices; gather it on one with to_device")
    if mpi.is_asking():
        return mpi.capsule_for(array, max_version, sys._getframe(1).f_back)
    copy = checked_copy(copy)
    copy = True if why_copied(array, copy) else copy
    native, device = unwrap(array)
    moves = dl_device is not None and tuple(dl_device) != dlpack.device_of(device.ordinal)
    if moves:
        target = _device_for(dl_device, device)
        device.backend.check_can_leave(native)
        native, device, copy = hand_over(native, device, target, None, copy), target, None
    on = consumer_stream(stream, device) or (device.current_stream() if moves else owning_stream(array))
    return lend_capsule(native, device, on, max_version, copy, copied=moves)[0]


def _device_for(dl_device: Any, origin: BackendDevice) -> BackendDevice:
    device_type, device_id = dl_device
    try:
        if (device_type, device_id) == dlpack.device_of(None):
            return host_device()
        if device_type == dlpack.CUDA:
            return resolve_device(f"cuda:{device_id}", origin)
        cause = "it exports only to ordinary host memory, (1, 0), and to CUDA GPUs, (2, n)"
    except ValueError as error:
        cause = str(error)
    raise ExchangeError(f"unidev does not support DLPack device type {int(device_type)} with id {device_id}: {cause}")


def cuda_array_interface(array: Wrapper) -> dict[str, Any]:
    device = array._device
    if device.ordinal is None or device.sharded or not cai.can_name(array.dtype):
        raise AttributeError(f"an array of {array.dtype} on {device.public} has no __cuda_array_interface__")
    for check in interface_checks:
        check(array, sys._getframe(1).f_back or sys._getframe(1))
    forward, axes = views.unreversed(array)
    native, stream = public_native(forward), owning_stream(forward)
    layout, buffer, _keeper = device.backend.describe(native, device, stream)
    if not layout.literal:
        raise ExchangeError("this tensor has a pending conjugation or negation; pass asarray(x, copy=True)")
    # The interface names one stream, so that one must follow all the others.
    for other in {*buffer.pending_streams(), device.native_writer() or stream}:
        order(stream, other)
    # torch takes no notice of that stream, and goes on with its current one.
    for backend in imported_backends():
        order(backend.stream_in_use(device.ordinal) or stream, stream)
    if axes:
        turned = views.memory_layout(array)
        layout.ptr, layout.strides = turned.ptr, turned.strides
    return cai.describe(layout, stream)
