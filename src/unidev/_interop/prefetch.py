"""`prefetch`: a thread takes the next items from a source while the caller works on the present one."""

import contextlib
import contextvars
import operator
import queue
import threading
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from typing import Any

from unidev._backends.registry import host_device, resolve_device
from unidev._core import runtime
from unidev._core.cuda.release import release_finished
from unidev._core.cuda.streams import Stream, is_off_limits, mark, return_event
from unidev._exchange.casts import DTypeRule
from unidev._exchange.routes import route_named
from unidev._interop.staging import Staged
from unidev._interop.thread_settings import settings_of_this_thread

# A source that takes longer over an item is left to finish it, and is released then.
_SECONDS_TO_STOP = 2
# A DataLoader with persistent workers restarts its one iterator, so the last thread that read it must end first.
_closers: weakref.WeakKeyDictionary[Any, Callable[[], object]] = weakref.WeakKeyDictionary()


def prefetch(iterable: Iterable[Any], target: Any, *, depth: int = 2, dtype: Any = None) -> Iterator[Any]:
    """Yield each item as `to(item, target, dtype=dtype, copy=True)` would, with the next `depth` on their way.

    A thread reads `iterable`, and copies each item before it asks for the next, so the source may reuse its buffers.
    Uploads run on a side stream. An exception from the source arrives after the items before it. The thread ends,
    and a generator is closed, when the iterator is used up, dropped or closed with its `close()`.
    """
    if isinstance(depth, bool) or operator.index(depth) < 1:
        raise ValueError(f"depth is how many items to fetch ahead, at least 1, and cannot be {depth!r}")
    DTypeRule(dtype)  # A wrong argument raises here, and not in the loop.
    if route_named(target) is None:
        resolve_device(target, host_device())
    has_one_iterator = getattr(iterable, "persistent_workers", False)
    if has_one_iterator and iterable in _closers:
        _closers[iterable]()
    # A DataLoader starts its workers now: they would end with the thread that started them.
    prefetcher = _Prefetcher(_Reader(iter(iterable), target, dtype, operator.index(depth)))
    if has_one_iterator:
        _closers[iterable] = prefetcher.close
    return prefetcher


class _Reader:
    """The thread. It takes one item for each permit: the events that must pass first."""

    def __init__(self, source: Iterator[Any], target: Any, dtype: Any, depth: int) -> None:
        self.items: queue.SimpleQueue[Staged | BaseException] = queue.SimpleQueue()
        self.permits: queue.SimpleQueue[list[tuple[Any, Stream]]] = queue.SimpleQueue()
        self.stopped = False
        self._source, self._target, self._dtype, self._unasked = source, target, dtype, depth
        arguments = self._run, settings_of_this_thread()
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=arguments, name="unidev-prefetch", daemon=True
        )
        self._thread.start()

    def _run(self, settings: contextlib.AbstractContextManager[None]) -> None:
        try:
            with settings:
                while self._await_permit():
                    self.items.put(Staged(next(self._source), self._target, self._dtype))
        except BaseException as error:  # The source's StopIteration too.
            self.items.put(error)
        finally:
            source, self._source = self._source, iter(())
            try:
                if isinstance(source, Generator):
                    source.close()
            finally:
                if self.stopped:
                    self._discard_items()

    def _await_permit(self) -> bool:
        if self._unasked:
            self._unasked -= 1
            return not self.stopped
        for event, stream in self.permits.get():
            if not self.stopped:
                runtime.current.driver.synchronize_event(event)
            return_event(event, stream)
        return not self.stopped

    def stop(self) -> None:
        self.stopped = True
        self.permits.put([])
        if self._thread is not threading.current_thread():  # The collector may run on any thread.
            self._thread.join(_SECONDS_TO_STOP)
        self._discard_items()
        release_finished()

    def _discard_items(self) -> None:
        with contextlib.suppress(queue.Empty):
            while True:
                self.items.get_nowait()
        self.items.put(StopIteration())  # Another thread may be waiting for an item.


class _Prefetcher:
    """Apart from its reader, so that the thread does not keep it alive."""

    def __init__(self, reader: _Reader) -> None:
        self._reader = reader
        self.close = weakref.finalize(self, reader.stop)

    def __iter__(self) -> "_Prefetcher":
        return self

    def __next__(self) -> Any:
        if self._reader.stopped:
            raise StopIteration
        staged = self._reader.items.get()
        try:
            if isinstance(staged, BaseException):
                raise staged
            item, streams = staged.arrive()
            # The host may be many steps ahead of the GPU, and each of them holds its item. So the next item is taken
            # only once the work on the last one has ended.
            self._reader.permits.put([(mark(stream), stream) for stream in streams if not is_off_limits(stream)])
        except BaseException:
            self.close()
            raise
        finally:
            del staged  # An exception would otherwise keep itself alive through this frame.
        return item
