"""Transfers that the host does not wait for. Whatever then touches their host memory through unidev waits instead."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from unidev._backends.protocol.backend import BackendDevice
from unidev._core import runtime
from unidev._core.buffer import Buffer, WriteListener
from unidev._core.carrier import host_view
from unidev._core.cuda.pinned import pinned_pool
from unidev._core.cuda.release import hold
from unidev._core.cuda.streams import HOST, Stream, mark, return_event
from unidev._core.dtypes import DType
from unidev._core.layout import Layout
from unidev._exchange.copies import read_now, snapshot
from unidev._exchange.lending import give_private
from unidev._exchange.shortage import with_room


class _Transfer:
    """Held until its stream has run it. It keeps the host memory, and then takes its `last_step`."""

    _event: Any = None

    def __init__(self, stream: Stream, buffer: Buffer, keep: object, last_step: Callable[[], object]) -> None:
        self._stream, self._buffer, self._keep, self._last_step = stream, buffer, keep, last_step
        self._runtime = runtime.current
        try:
            self._event = mark(stream)
        finally:
            hold(self, stream)

    def wait(self) -> None:
        if self._event is not None:
            runtime.report("host wait", 0, "a transfer with non_blocking=True is still using this memory")
            runtime.current.driver.synchronize_event(self._event)
            self.__del__()

    def __del__(self) -> None:
        event, self._event = self._event, None
        if event is not None and runtime.current is self._runtime:
            self._last_step()
            return_event(event, self._stream)


class _AwaitsUpload(WriteListener):
    __slots__ = ()

    def before_write(self) -> bool:
        if (transfer := self()) is not None:
            transfer.wait()
        return False


def await_uploads(buffer: Buffer) -> None:
    for listener in buffer.listeners.copy().values():
        if type(listener) is _AwaitsUpload:
            listener.before_write()


def _is_pinned(layout: Layout) -> bool:
    is_one_block = layout.literal and layout.nbytes > 0 and layout.is_row_major()
    return is_one_block and runtime.current.driver.locate(layout.ptr)[0] == "pinned"


def _queue_copy(destination: int, source: int, nbytes: int, stream: Stream) -> None:
    runtime.current.driver.copy(destination, source, nbytes, stream.handle, stream._ordinal)


def start_upload(native: Any, origin: BackendDevice, target: BackendDevice, dtype: DType | None, stream: Stream) -> Any:
    """An array of `target`, or None if the host memory is not pinned as it is needed."""
    layout, buffer, keeper = origin.backend.describe(native, origin, HOST)
    wanted, holds = layout.dtype if dtype is None else dtype, target.abilities().holds
    if not (
        holds[layout.dtype]
        and holds[wanted]
        and (layout.dtype.kind != "c" or wanted.kind == "c")
        and _is_pinned(layout)
    ):
        return None
    runtime.report("transfer", layout.nbytes, f"{origin.public} to {target.public}: pinned memory moves, with no wait")
    backend, on = target.backend, target.current_stream()
    result = with_room(backend.empty, layout.shape, layout.dtype, target)
    try:
        _queue_copy(backend.pointer(result, target), layout.ptr, layout.nbytes, on)
    finally:
        transfer = _Transfer(on, buffer, keeper, lambda: None)
        buffer.listen(id(transfer), _AwaitsUpload(transfer))
    result = backend.seal(result)
    return give_private(result if wanted == layout.dtype else snapshot(result, target, wanted), target, target, stream)


def start_download(native: Any, origin: BackendDevice, out: Any, host: BackendDevice) -> bool:
    """Fill the mutable host array `out`. Returns False, with nothing done, if no pinned memory can be had."""
    into, buffer, keeper = host.backend.describe(out, host, HOST)
    is_direct = _is_pinned(into)
    lease = None if is_direct or not into.nbytes else pinned_pool._lease(into.nbytes, origin.ordinal or 0)
    if not (into.literal and origin.abilities().holds[into.dtype] and (is_direct or lease)):
        return False
    runtime.report("transfer", into.nbytes, f"{origin.public} to {host.public}: the memory moves, with no wait")
    buffer.notify_listeners()
    stream = origin.current_stream()
    layout, _, _keeper = origin.backend.describe(native, origin, stream)
    if layout.dtype != into.dtype or not (layout.literal and layout.is_row_major()):
        native = snapshot(native, origin, into.dtype)
        layout, _, _keeper = origin.backend.describe(native, origin, stream)

    def arrive() -> None:
        if lease is not None:
            host_view(into, None)[...] = np.ndarray(into.shape, into.dtype, np.asarray(lease))
        buffer.arriving, buffer.free_on = None, HOST
        runtime.current.arriving.discard(buffer)

    try:
        read_now(native, origin, lambda: _queue_copy(lease.ptr if lease else into.ptr, layout.ptr, into.nbytes, stream))
    except BaseException:
        hold((keeper, lease), stream)
        raise
    buffer.arriving, buffer.free_on = weakref.WeakMethod(_Transfer(stream, buffer, keeper, arrive).wait), None
    runtime.current.arriving.add(buffer)
    return True
