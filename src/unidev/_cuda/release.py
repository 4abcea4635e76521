"""Owners of GPU memory that are kept alive until a stream has finished with it."""

import threading
from collections import deque
from typing import Any

from unidev._cuda.driver import Driver, driver
from unidev._cuda.events import return_event
from unidev._cuda.streams import Stream, is_capturing, mark

# Finalizers only append to `_arrivals`, so they need no lock. Whoever releases sorts them by stream, where events
# complete in order: the cost of a look is one query for each stream, however many owners wait.
_Hold = tuple[Stream, Any, object]
_arrivals: deque[_Hold] = deque()
_waiting: dict[Stream, deque[_Hold]] = {}
_releasing = threading.Lock()

# Owners whose last use could not be marked. A leak is better than a use after free.
leaked: list[object] = []


def hold_until_done(owner: object, stream: Stream) -> None:
    """Keep `owner` alive until the work queued on `stream` so far has finished."""
    try:
        # Nothing runs during a capture, and a graph's inputs are its maker's to keep.
        if not (stream._may_capture and is_capturing(stream)):
            _arrivals.append((stream, mark(stream), owner))
    except BaseException:
        leaked.append(owner)
        raise


def release_finished(wait: bool = False) -> None:
    """Let go of the owners whose streams are done with them; with `wait`, of all, once they are. Hot path."""
    if not ((_arrivals or _waiting) and _releasing.acquire(False)):
        return
    try:
        cuda = driver()
        mode = cuda.relax_capture()
        try:
            while _arrivals:
                stream = _arrivals[0][0]
                if stream not in _waiting and cuda.is_done(_arrivals[0][1]):
                    return_event(_arrivals.popleft()[1], stream._ordinal)
                else:
                    _waiting.setdefault(stream, deque()).append(_arrivals[0])
                    _arrivals.popleft()
            if _waiting:
                _release_waiting(cuda, wait)
        finally:
            cuda.restore_capture(mode)
    finally:
        _releasing.release()


def _release_waiting(cuda: Driver, wait: bool) -> None:
    for stream, queue in tuple(_waiting.items()):
        if wait and queue:
            cuda.synchronize_event(queue[-1][1])
        while queue and cuda.is_done(queue[0][1]):
            return_event(queue.popleft()[1], stream._ordinal)
        if not queue:
            del _waiting[stream]
