"""The buffer: which streams have used an allocation, what each new use must wait for, and who must hear of a write."""

import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from unidev._core import runtime
from unidev._core.cuda.release import hold_until_done
from unidev._core.cuda.streams import Order, Stream, is_capturing, is_known_idle, is_off_limits, order

# A buffer remembers this many reading or writing streams; past that, the newest takes over the oldest.
_MOST_STREAMS = 16
_NOTHING: dict[Any, Any] = {}

# Guards every buffer. Finalizers never take it, and no framework is called under it.
_lock = runtime.fork_safe_lock()


class WriteListener(weakref.ref[Any]):
    """Hears of a write to a buffer before it happens. It refers weakly to something that ends with a loan."""

    __slots__ = ()
    # A listener that takes the memory away from a framework is told after those that still need it.
    goes_last = False

    def before_write(self) -> bool:
        """Returns whether to hear of the next write too."""
        raise NotImplementedError

    def depends_on(self, loan: object) -> bool:
        """Whether it must also be told before `loan` is taken back."""
        return False


class Buffer:
    """Shared by every view and alias of one allocation. It does not keep the allocation alive; a `keeper` does.

    `home` is the stream on which the owner's allocator reuses the memory, so work there needs no hold, or None if that
    is unknown. It counts as a reader at all times, which lets a read skip the buffer when `free_on` is its stream.
    """

    # Most buffers never leave these defaults, and a hand-over should not pay for setting them.
    readers: tuple[Stream, ...] = ()
    # Whether native code may use the memory on `home` at any time.
    _exposed = False
    # How many loans are open on each stream, as of the last `_settle`.
    _lent: dict[Stream, int] = _NOTHING
    _lent_writable: dict[Stream, int] = _NOTHING
    _prune_at = 8
    write_borrows = 0
    # Whether an array has left the memory. Its wrapper may still have this buffer, so no read may skip it.
    deserted = False
    # Whether the owner's arrays never change.
    immutable = False
    # Whether `home` waits for other users, in place of a hold: holding an export would break the owner's donation.
    home_waits = False
    # For an owner that never names its streams: the stand-in for all of them.
    hidden_stream: Stream | None = None
    # For an owner that may move host memory: given a keeper, it forbids that from then on.
    hold_in_place: Callable[[Any], None] | None = None
    # While a download or another process may be filling the memory: a weak reference to what must precede a use.
    arriving: Callable[[], Callable[[], None] | None] | None = None

    def __init__(self, home: Stream | None) -> None:
        self.home = self.free_on = home
        self.writers: tuple[Stream, ...] = () if home is None else (home,)
        # The loans that have begun (+1) and ended (-1) since the last `_settle`: the stream, whether writable, which.
        self._changes: list[tuple[Stream, bool, int]] = []
        self.listeners: dict[Hashable, WriteListener] = {}

    def _is_only_for(self, stream: Stream | None) -> bool:
        """Whether no other stream has a part in the memory. Hot path."""
        return (
            stream is self.free_on and not (self._changes or self._lent or self.readers) and self.writers == (stream,)
        )

    def await_arrival(self) -> None:
        if self.arriving is not None and (wait := self.arriving()) is not None:
            wait()

    # unidev's own operations

    def observe(self, stream: Stream) -> None:
        """Note that native work on `stream` may have written the memory."""
        if stream is not self.free_on or stream not in self.writers:
            with _lock:
                self._settle()
                self._note_writer(stream)

    def begin_read(self, stream: Stream, order: Order = order) -> None:
        """Order `stream` for an operation that reads. `end_operation` follows the operation."""
        if stream is self.free_on or (stream is not self.home and is_capturing(stream)):
            return
        with _lock:
            self._settle()
            for writer in {*self.writers, *self._open_loans(writable=True)}:
                order(stream, writer)
            if stream is not self.home:
                self.readers = _including(self.readers, stream)
            elif self._lent_writable.keys() <= {stream} and not (self.deserted or is_capturing(stream)):
                self.free_on = stream

    def begin_write(self, stream: Stream, order: Order = order) -> None:
        """Order `stream` for an operation that writes. `end_operation` follows the operation."""
        self.notify_listeners()
        if self._is_only_for(stream) or is_capturing(stream):
            return
        with _lock:
            self._settle()
            for user in self._users():
                order(stream, user)
            self.writers, self.readers = (stream,), ()
            is_free = stream is self.home and self._lent_writable.keys() <= {stream} and not self.deserted
            self.free_on = stream if is_free else None

    def end_operation(self, stream: Stream, keeper: object, wrote: bool, order: Order = order) -> None:
        if self._is_only_for(stream):
            return
        with _lock:
            self.hold_back_loans(stream, wrote, order)
            if stream not in self._lent:  # Otherwise the end of that loan comes later, and holds the memory.
                self._retire(stream, keeper, order)
                if not wrote and len(self.readers) >= _MOST_STREAMS and not is_capturing(stream):
                    # Other threads' reads may have taken this one over before its kernel was queued.
                    self.readers = _including(self.readers, stream)

    def hold_back_loans(self, stream: Stream, wrote: bool, order: Order = order) -> None:
        """Make the native users of open loans follow the work on `stream`, where they could conflict with it."""
        with _lock:
            self._settle()
            for lent in self._open_loans(writable=not wrote):
                order(lent, stream)

    # Native use

    def lend_at_home(self, stream: Stream, seen: Stream | None) -> bool:
        """Lend for good if `stream` is the only one with a part in the memory: nothing needs order then. Hot path."""
        if stream is seen and self._is_only_for(stream):
            self._exposed = True
            return True
        return False

    def lend(
        self, stream: Stream, writable: bool, seen: Stream | None, entry: Stream | None = None, order: Order = order
    ) -> bool:
        """Order `stream` for native use until `end_loan`. Native work on `seen` may have written. Hot path.

        A borrower that can follow an `entry` stream has that one ordered instead. Returns whether it had to wait.
        """
        with _lock:
            users: Iterable[Stream] = self.writers
            if not self._is_only_for(seen):
                self._settle()
                if seen is not None:
                    self._note_writer(seen)
                users = self._users() if writable else {*self.writers, *self._open_loans(writable=True)}
            waits = False
            for user in users:
                if entry is None:
                    order(stream, user)
                elif not is_known_idle(user):
                    order(entry, user)
                    waits = True
            if writable and stream is not self.home:
                self.free_on = None
            self._changes.append((stream, writable, 1))
            return waits

    def end_loan(self, stream: Stream, writable: bool, keeper: object) -> None:
        """Safe in a finalizer: it takes no lock, and leaves the counts for the next use to settle. Hot path."""
        self._changes.append((stream, writable, -1))
        self._retire(stream, keeper)

    def expose(self, stream: Stream, seen: Stream | None) -> None:
        """Lend for good, to native code whose use has no end that unidev can see."""
        if not self.lend_at_home(stream, seen):
            self.lend(stream, True, seen)

    def desert(self, keeper: object) -> None:
        """An array has been given other memory, so the holds on that array no longer keep this."""
        with _lock:
            self.deserted, self.free_on = True, None
            for stream in self.pending_streams():
                self._retire(stream, keeper)

    def _retire(self, stream: Stream, keeper: object, order: Order = order) -> None:
        """Keep the memory from being reused before the work queued on `stream` has finished."""
        if stream is self.home:
            return
        if self.home_waits and self.home is not None and not is_off_limits(stream):
            order(self.home, stream)
        else:
            hold_until_done(keeper, stream)

    # Who has a part in the memory

    def owning_streams(self) -> set[Stream]:
        """The streams on which the owner's side may go on natively."""
        return {stream for stream in (self.home, self.hidden_stream, *self.writers) if stream is not None}

    def pending_streams(self) -> set[Stream]:
        """Every stream that may have unfinished work on the memory."""
        with _lock:
            self._settle()
            return self._users()

    def last_writer(self) -> Stream:
        with _lock:
            self._settle()
            return self.writers[-1]

    def _users(self) -> set[Stream]:
        return {*self.writers, *self.readers, *self._lent, *(() if self.home is None else (self.home,))}

    def _open_loans(self, writable: bool) -> set[Stream]:
        """The streams of all open loans, or of the writable ones."""
        streams = {*(self._lent_writable if writable else self._lent)}
        return {*streams, self.home} if self._exposed and self.home is not None else streams

    def _note_writer(self, stream: Stream) -> None:
        if stream is not self.home:
            self.free_on = None
        if stream not in self.writers:
            self.writers = _including(self.writers, stream)

    def _settle(self) -> None:
        """Bring the counts up to date. Every use that goes through the buffer starts with this."""
        changes = self._changes
        if changes and self._lent is _NOTHING:
            self._lent, self._lent_writable = {}, {}
        lent, lent_writable = self._lent, self._lent_writable
        while changes:
            stream, writable, step = changes[0]
            if step < 0 and writable:
                self._note_writer(stream)
            elif step < 0 and stream is not self.home:
                self.readers = _including(self.readers, stream)
            count, writable_count = lent.get(stream, 0) + step, lent_writable.get(stream, 0) + step * writable
            # There is no call from here on, so an interrupt finds the change either made in full or still to make.
            lent[stream], lent_writable[stream] = count, writable_count
            if not count:
                del lent[stream]
            if not writable_count:
                del lent_writable[stream]
            del changes[0]

    # Write listeners

    def listen(self, key: Hashable, listener: WriteListener) -> None:
        """Loans that need the same thing done share a `key`, so that a write tells one listener for all. Hot path."""
        if len(self.listeners) > self._prune_at:
            self._forget(lambda each: each() is None)
            self._prune_at = 2 * len(self.listeners) + 8
        self.listeners[key] = listener

    def notify_listeners(self) -> None:
        """Tell other frameworks that the memory is about to change."""
        for observer in runtime.current.observers:
            observer.before_write(self)
        if self.listeners:
            told = sorted(self.listeners.copy().values(), key=lambda listener: listener.goes_last)
            ended = {id(listener) for listener in told if not listener.before_write()}
            if ended:
                self._forget(lambda each: id(each) in ended)

    def _forget(self, has_ended: Callable[[WriteListener], bool]) -> None:
        listeners = self.listeners
        for key, each in listeners.copy().items():
            # There is no call between the last look and the removal, so no other thread's new listener is lost.
            if has_ended(each) and key in listeners and listeners[key] is each:
                del listeners[key]


class ExportBuffer(Buffer):
    """Of one export of an immutable array. Its framework has ordered `stream` after the definition."""

    immutable = home_waits = True
    free_on = None

    def __init__(self, home: Stream, stream: Stream) -> None:
        self.home = home
        self.writers = (stream,)
        self._changes = []
        self.listeners = {}

    def lend(
        self, stream: Stream, writable: bool, seen: Stream | None, entry: Stream | None = None, order: Order = order
    ) -> bool:
        """The first loan needs no order and no lock: no other thread can find the buffer yet. Hot path."""
        if self._changes or self._lent is not _NOTHING or stream is not self.writers[0] or writable or seen or entry:
            return super().lend(stream, writable, seen, entry, order)
        self._changes.append((stream, False, 1))
        return False


def _including(streams: tuple[Stream, ...], stream: Stream) -> tuple[Stream, ...]:
    if stream in streams:
        return streams
    if len(streams) >= _MOST_STREAMS and not is_capturing(stream):
        order(stream, streams[0])
        streams = streams[1:]
    return (*streams, stream)
