"""Lends a native array's memory to a place and a stream."""

from typing import Any

from unidev._backends.base import Place
from unidev._cuda.streams import HOST, Stream, order
from unidev._memory.layout import Layout
from unidev._memory.loans import Loan, StreamLoan
from unidev._memory.record import Record


def record_of(native: Any, place: Place, home: Stream | None = None) -> Record:
    """The record of a native array's memory, made now if it has none; `home` then defaults to the current stream."""
    found = place.backend.find(native) or place.backend.attach(native, home or place.current_stream())
    return found if isinstance(found, Record) else found.record


def existing_record(native: Any, place: Place) -> Record | None:
    found = place.backend.find(native)
    return found.record if isinstance(found, Loan) else found


def native_writer(place: Place) -> Stream | None:
    """The stream on which native code may have written an array of `place` unseen."""
    return None if place.backend.immutable else place.current_stream()


def lend(native: Any, origin: Place, target: Place, stream: Stream, *, writable: bool) -> Any:
    """A view of `native` in `target`, which must be able to hold it, for use on `stream`."""
    layout, record, keeper = origin.backend.export(native, origin, stream)
    return lend_exported(layout, record, keeper, origin, target, stream, writable)[0]


def lend_exported(
    layout: Layout,
    record: Record,
    keeper: object,
    origin: Place,
    target: Place,
    stream: Stream,
    writable: bool,
    open_ended: bool = False,
) -> tuple[Any, Loan]:
    """The view and its loan. An `open_ended` one is never closed by hand, so it may go uncounted. Hot path."""
    backend = target.backend
    readonly = layout.readonly or backend.immutable
    if stream is HOST:
        loan = Loan(record, keeper, readonly)
    else:
        seen = None if origin.backend.immutable else origin.current_stream()
        if open_ended and not readonly and record.lend_at_home(stream, seen):
            loan = Loan(record, keeper, readonly)
        else:
            loan = StreamLoan(record, keeper, readonly, stream, writable and not readonly, seen, target.entry_stream)
    if 0 in layout.shape:
        return backend.empty(layout.shape, layout.dtype, target), loan
    return backend.view(layout, loan, target), loan


def give_private(native: Any, origin: Place, target: Place, stream: Stream) -> Any:
    """Like `lend`, for a copy that nothing else refers to: it is the target's to write, whoever made it."""
    if origin is target:
        backend = origin.backend
        if stream is HOST or backend.immutable or stream is not origin.current_stream():
            return expose(native, origin, stream)
        backend.attach(native, stream).expose(stream, stream)
        return native
    layout, record, keeper = origin.backend.export(native, origin, stream)
    layout.readonly = False
    return lend_exported(layout, record, keeper, origin, target, stream, True)[0]


def expose(native: Any, place: Place, stream: Stream) -> Any:
    """`native` for its own framework's use on `stream`: itself where that is safe, else a view on loan."""
    backend = place.backend
    if stream is HOST:
        return native
    if backend.immutable:
        record = existing_record(native, place)
        if record is not None:
            record.begin_read(stream)
        return native
    current = place.current_stream()
    found = backend.find(native) or backend.attach(native, current)
    if isinstance(found, Loan):
        if found.is_open_on(stream):
            if not found.record.lend_at_home(stream, current):
                found.record.observe(current)
                for user in found.record.pending_streams():
                    order(stream, user)
            return native
    elif stream is found.home:
        found.expose(stream, current)
        return native
    if backend.is_traced(native) or not backend.layout(native, place).literal:
        backend.pin_to_stream(native, stream)
        record_of(native, place).expose(stream, current)
        return native
    return lend(native, place, place, stream, writable=True)
