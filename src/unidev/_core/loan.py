"""Loans: native views that other frameworks or streams hold."""

from typing import Any

from unidev._core import runtime
from unidev._core.buffer import Buffer
from unidev._core.cuda.streams import HOST, Order, Stream, order


class Loan:
    """Owned by the view's memory object, so it lasts as long as any array derived from the view.

    `keeper` holds the memory's first owner, never a view in between: round trips build no chain.
    `readonly` marks a view of memory that must not be written. This plain kind has no end to act on: it is for the
    host, and for a buffer's home stream once `Buffer.lend_at_home` has agreed.
    """

    __slots__ = ("__weakref__", "buffer", "keeper", "readonly")

    def __init__(self, buffer: Buffer, keeper: object, readonly: bool) -> None:
        self.buffer = buffer
        self.keeper = keeper
        self.readonly = readonly
        if buffer.hold_in_place is not None:
            buffer.hold_in_place(keeper)

    def is_open_on(self, stream: Stream) -> bool:
        return stream is self.buffer.home

    def close(self) -> None:
        """End the native use. The memory stays allocated while the view exists."""


class StreamLoan(Loan):
    """A loan of GPU memory, in use on one stream until it is closed or dropped."""

    __slots__ = ("_stream", "_writable", "waits")

    def __init__(
        self,
        buffer: Buffer,
        keeper: object,
        readonly: bool,
        stream: Stream,
        writable: bool,
        seen: Stream | None,
        entry: Stream | None = None,
        order: Order = order,
    ) -> None:
        self._stream: Stream | None = None
        self.buffer = buffer
        self.keeper = keeper
        self.readonly = readonly
        self._writable = writable
        # Whether `entry` was made to wait for anything.
        self.waits = buffer.lend(stream, writable, seen, entry, order)
        self._stream = stream

    def is_open_on(self, stream: Stream) -> bool:
        return self._stream is stream

    def close(self) -> None:
        stream, self._stream = self._stream, None
        if stream is not None:
            try:
                self.buffer.end_loan(stream, self._writable, self.keeper)
            except BaseException:
                runtime.current.leaked.append(self.keeper)
                raise

    def __del__(self, runtime: Any = runtime) -> None:
        try:
            stream, self._stream = self._stream, None  # A weak reference can still reach the loan and close it.
            if stream is not None:
                self.buffer.end_loan(stream, self._writable, self.keeper)
        except BaseException:  # A finalizer never raises: the driver may be gone, or the interpreter exiting.
            getattr(runtime.current, "leaked", []).append(getattr(self, "keeper", None))


def open_loan(
    buffer: Buffer, keeper: object, readonly: bool, stream: Stream, writable: bool, seen: Stream | None
) -> Loan:
    """Order `stream` after the memory's other users, native work on `seen` included, and lend it."""
    if stream is HOST:
        return Loan(buffer, keeper, readonly)
    return StreamLoan(buffer, keeper, readonly, stream, writable, seen)
