"""Owners of GPU memory that are kept alive until a stream has finished with it."""

import threading
from collections import deque
from typing import Any

from unidev._cuda.driver import driver
from unidev._cuda.events import return_event
from unidev._cuda.streams import Stream, is_capturing, mark

# Finalizers only append to `_arrivals`, so they need no lock. Whoever releases sorts them by stream, where events
# complete in order: the cost of a look is one query for each stream, however many owners wait.
_arrivals: deque[tuple[Stream, Any, object]] = deque()
_waiting: dict[Stream, deque[tuple[Any, object]]] = {}
_releasing = threading.Lock()

# Owners whose last use could not be marked. A leak is better than a use after free.
leaked: list[object] = []


def hold_until_done(owner: object, stream: Stream) -> None:
    """Keep `owner` alive until the work queued on `stream` so far has finished."""
    try:
        if not is_capturing(stream):  # Nothing runs during a capture, and a graph's inputs are its maker's to keep.
            _arrivals.append((stream, mark(stream), owner))
    except BaseException:
        leaked.append(owner)
        raise


def release_finished(*, wait: bool = False) -> None:
    """Let go of the owners whose streams are done with them; with `wait`, of all, once they are. Hot path."""
    if (_arrivals or _waiting) and _releasing.acquire(blocking=False):
        try:
            cuda = driver()
            mode = cuda.relax_capture()
            try:
                _release(wait)
            finally:
                cuda.restore_capture(mode)
        finally:
            _releasing.release()


def _release(wait: bool) -> None:
    cuda = driver()
    while _arrivals:
        stream, event, owner = _arrivals[0]
        _waiting.setdefault(stream, deque()).append((event, owner))
        _arrivals.popleft()
    for stream, queue in tuple(_waiting.items()):
        if wait and queue:
            cuda.synchronize_event(queue[-1][0])
        while queue and cuda.is_done(queue[0][0]):
            return_event(queue.popleft()[0], stream._ordinal)
        if not queue:
            del _waiting[stream]
