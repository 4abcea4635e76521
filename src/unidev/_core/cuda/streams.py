"""Streams, and the order between two of them."""

import operator
import threading
from collections.abc import Callable
from typing import Any, TypeAlias

from unidev._core import runtime
from unidev._core.cuda.driver import EVERY_STREAM
from unidev._core.public import public

LEGACY = 1
PER_THREAD = 2
# Any other handle is an address, and the driver would crash on one in the first page.
_LOWEST_ADDRESS = 4096
_TAKEN_FOR_BUSY = 15


@public
class Stream:
    """A CUDA stream of any framework.

    `Stream(s)` takes a CuPy, torch, Numba or cuda.core stream, any object with `__cuda_stream__`, or a raw handle
    (0 and 1 are the legacy default stream, 2 is the calling thread's). A stream object is kept alive; a raw handle
    must outlive the arrays used on it. The same stream always gives the same `Stream`.
    """

    __slots__ = ("__weakref__", "_handle", "_may_capture", "_ordinal", "_owner", "_thread", "_unasked")
    _handle: int
    _may_capture: bool
    _ordinal: int
    _owner: object
    _thread: threading.Thread | None
    _unasked: int

    def __new__(cls, stream: Any) -> "Stream":
        return stream if isinstance(stream, Stream) else resolve_stream(stream, _ordinal_of(stream))

    @property
    def handle(self) -> int:
        """The `CUstream`, with 1 for the legacy default stream, which also stands for another thread's default one."""
        return usable_handle(self)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, usable_handle(self)

    def synchronize(self) -> None:
        """Block until the work queued on this stream has finished."""
        runtime.report("host wait", 0, f"the host waits for {self}")
        runtime.current.driver.synchronize(usable_handle(self), self._ordinal)
        runtime.run_pending_checks()

    def __repr__(self) -> str:
        name = {LEGACY: "default", PER_THREAD: "per-thread default", EVERY_STREAM: "(all)"}.get(
            self._handle, f"{self._handle:#x}"
        )
        return "<host>" if self is HOST else f"<Stream {name} on cuda:{self._ordinal}>"


def _new_stream(handle: int, ordinal: int, thread: threading.Thread | None) -> Stream:
    stream = object.__new__(Stream)
    stream._handle, stream._ordinal, stream._thread, stream._owner = handle, ordinal, thread, None
    stream._may_capture, stream._unasked = handle > LEGACY, 0
    return stream


# Where work on host memory happens. It is the only "stream" there, so nothing is ever ordered against it.
HOST = _new_stream(0, -1, None)

_streams_lock = runtime.fork_safe_lock()


def stream_at(handle: int, ordinal: int, owner: object = None) -> Stream:
    """The one `Stream` for a handle, so that streams compare by identity."""
    thread = threading.current_thread() if handle == PER_THREAD else None
    key = (handle or LEGACY, ordinal, thread)
    stream: Stream | None = runtime.current.streams.get(key)
    if stream is None:
        with _streams_lock:
            stream = runtime.current.streams.setdefault(key, _new_stream(*key))
    if stream._owner is None:
        stream._owner = owner
    return stream


def outliving(stream: Stream) -> Stream:
    """`stream` if it is sure to stay valid, or else a stand-in for all the streams of its GPU.

    The driver crashes on a destroyed handle, and a handle is all that a DLPack consumer gives.
    """
    if stream._owner is not None or stream._handle <= PER_THREAD or not stream._may_capture or is_capturing(stream):
        return stream
    return stream_at(EVERY_STREAM, stream._ordinal)


def resolve_stream(stream: Any, ordinal: int) -> Stream:
    """The `Stream` that a user's argument names, for memory on the GPU `ordinal`."""
    if isinstance(stream, Stream) and stream._ordinal == ordinal:
        return stream
    handle = _handle_of(stream)
    if not (0 <= handle <= PER_THREAD or _LOWEST_ADDRESS <= handle < 2**63):
        raise ValueError(f"{handle} is not a CUDA stream handle; 1 is the default stream and 2 the per-thread one")
    return stream_at(handle, ordinal, None if isinstance(stream, int) else stream)


def _handle_of(stream: Any) -> int:
    protocol = getattr(stream, "__cuda_stream__", None)
    if protocol is not None:
        return int((protocol() if callable(protocol) else protocol)[1])
    if hasattr(stream, "native_handle"):  # A device-neutral stream, such as torch.Stream.
        return int(stream.native_handle)
    if hasattr(stream, "getPtr"):  # A CUstream or cudaStream_t of cuda.bindings.
        return int(stream)
    if isinstance(stream, bool) or not hasattr(stream, "__index__"):
        raise TypeError(
            f"a stream is a framework's stream, an object with __cuda_stream__ or an integer handle, "
            f"not {type(stream).__name__}"
        )
    return operator.index(stream)


def _ordinal_of(stream: Any) -> int:
    return max(getattr(stream, "device_id", None) or getattr(stream, "device_index", None) or 0, 0)


def usable_handle(stream: Stream) -> int:
    """The handle by which the calling thread reaches `stream`.

    Another thread's default stream has none, but the legacy stream is ordered with it both ways.
    """
    if stream._thread is None or (stream._thread.ident == threading.get_ident() and stream._thread.is_alive()):
        return stream._handle
    return LEGACY


def is_capturing(stream: Stream) -> bool:
    """Whether work on `stream` goes into a CUDA graph now, instead of running."""
    return stream._may_capture and runtime.current.driver.is_capturing(usable_handle(stream), stream._ordinal)


def is_off_limits(stream: Stream) -> bool:
    """Whether a query of `stream`, or an event on it, would break a graph capture. Hot path."""
    if stream._handle <= LEGACY:
        return runtime.current.driver.is_capturing(LEGACY, stream._ordinal)
    return stream._may_capture and is_capturing(stream)


def is_idle(stream: Stream) -> bool:
    """Whether all work queued on `stream` has finished. Host overhead matters most then, and no event is needed."""
    handle = stream._handle if stream._thread is None else usable_handle(stream)
    return not is_off_limits(stream) and runtime.current.driver.is_idle(handle, stream._ordinal)


def is_known_idle(stream: Stream) -> bool:
    """Like `is_idle`, but takes a busy stream to stay so for a while: asking it costs more than the wait it spares."""
    if stream._unasked > 0:
        stream._unasked -= 1
        return False
    if is_idle(stream):
        return True
    stream._unasked = _TAKEN_FOR_BUSY
    return False


def mark(stream: Stream) -> Any:
    """An event from the pool that completes with the work queued on `stream` so far."""
    cuda, ordinal = runtime.current.driver, stream._ordinal
    idle = runtime.current.idle_events[ordinal]
    try:
        event = idle.pop()
    except IndexError:
        event = cuda.create_event(ordinal)
    try:
        cuda.record(event, stream._handle if stream._thread is None else usable_handle(stream), ordinal)
    except BaseException:
        idle.append(event)
        raise
    return event


def return_event(event: Any, stream: Stream) -> None:
    """A wait that is already queued keeps its meaning when the event is recorded again."""
    runtime.current.idle_events[stream._ordinal].append(event)


def order(waiter: Stream, after: Stream) -> None:
    """Make later work on `waiter` follow the work queued on `after` so far. The host does not wait. Hot path."""
    if waiter is after:
        return
    if (waiter._may_capture or after._may_capture) and is_capturing(waiter) != is_capturing(after):
        return  # An edge into or out of a capture would break it; the graph is ordered by whoever launches it.
    state = runtime.current
    if state.observers:
        runtime.report("stream wait", 0, f"{waiter} waits for {after}")
    event = mark(after)
    try:
        state.driver.wait(event, waiter._handle if waiter._thread is None else usable_handle(waiter), waiter._ordinal)
    finally:
        state.idle_events[after._ordinal].append(event)


Order: TypeAlias = Callable[[Stream, Stream], None]


def order_once() -> Order:
    """An `order` that skips repeats, for a stretch in which no work is queued."""
    followers: dict[Stream, set[Stream]] = {}

    def once(waiter: Stream, after: Stream) -> None:
        if waiter is not after and waiter not in followers.setdefault(after, set()):
            order(waiter, after)
            followers[after].add(waiter)
            followers.pop(waiter, None)  # It now stands for more work than they have waited for.

    return once
