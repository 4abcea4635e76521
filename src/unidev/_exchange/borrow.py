"""`borrow`: native access for the length of a block, ordered both ways."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.registry import general_device, resolve_device
from unidev._core import runtime
from unidev._core.cuda.release import release_finished
from unidev._core.cuda.streams import HOST, Stream, order, resolve_stream
from unidev._core.errors import ExchangeError, ReadOnlyError
from unidev._core.loan import open_loan
from unidev._core.plan import SHARE, Abilities
from unidev._exchange.copies import snapshot
from unidev._exchange.handover import announce, foresee, hand_over, report_copy
from unidev._exchange.lending import await_download, buffer_of, claim_for_writing, lend
from unidev._exchange.request import needs_of, unplaced_if_unnamed, unwrap_for
from unidev._exchange.routes import Route, own_route, route_for
from unidev._exchange.wrapper import Wrapper, leave_share, public_native, replace_value, unwrap, wrap

# The wrappers that borrows for reading have yielded, by id.
only_read: weakref.WeakValueDictionary[int, Wrapper] = weakref.WeakValueDictionary()


def borrow(
    x: Any, target: Any = None, *, write: bool = False, stream: Any = None, order: str | None = None
) -> contextlib.AbstractContextManager[Any]:
    """Use the memory of `x` natively inside a `with` block.

    It yields an array of `target` or, with no target, a `UniArray` whose `ptr` is safe to use. Work on `stream` (by
    default the target's current one) follows all earlier work on `x`. On exit, the owner's stream is ordered after
    `stream`, and the yielded array must no longer be used: a `jax.Array` on shared memory is deleted.
    `order="C"` asks for row-major, aligned memory.

    `write=True` works on any writable array. Where the memory cannot be shared, and for a JAX-backed `UniArray`,
    the block gets a copy, which is committed on exit unless the block raises. The commit replaces every element, so
    do not write to `x` itself inside the block. If a JAX-backed `x` that is no view was written, it keeps that value,
    and the exit raises `RuntimeError` instead of committing.
    """
    route = route_for(x, target)
    if route is None:
        return borrowed(x, target, write, stream, memory_order=order)
    if order is None or own_route(x) is not None:
        return route.borrow(x, target, write=write, stream=stream)
    return _row_major_by(route, x, target, write, stream, order)


@contextlib.contextmanager
def _row_major_by(route: Route, x: Any, target: Any, write: bool, stream: Any, memory_order: str) -> Iterator[Any]:
    with (
        borrowed(x, None, write, stream, memory_order=memory_order) as packed,
        route.borrow(packed, target, write=write, stream=stream) as view,
    ):
        yield view


class _Borrower(NamedTuple):
    device: BackendDevice
    stream: Stream
    needs: Abilities | None

    def can_share(self, native: Any, origin: BackendDevice) -> bool:
        return foresee(native, origin, self.device, needs=self.needs) is SHARE

    def copy_of(self, native: Any, origin: BackendDevice) -> Any:
        stream = None if self.stream is HOST else self.stream
        copy = self.can_share(native, origin) or None
        return hand_over(native, origin, self.device, None, copy, stream, needs=self.needs)

    def values_for(self, copy: Any, origin: BackendDevice, fresh: bool | None = None) -> Any:
        """What the borrower has left in its copy, as an array of `origin`."""
        return hand_over(*unwrap(wrap(copy, self.device, self.stream)), origin, None, fresh)


@contextlib.contextmanager
def borrowed(
    x: Any, target: Any, write: bool, stream: Any, needs: Abilities | None = None, memory_order: Any = None
) -> Iterator[Any]:
    """`borrow` for a backend. `needs` is as in `hand_over`."""
    release_finished()
    native, origin = unwrap(x, None, False) if write else unwrap_for(x, target, None)
    await_download(native, origin)
    if target is not None:
        device = resolve_device(target, origin)
        if write and device.backend.immutable:
            raise ReadOnlyError("a jax.Array cannot be written; borrow for another target, or assign to a UniArray")
        on = device.stream_for(stream)
    else:  # The stream is for `ptr`.
        device = general_device(origin.ordinal) if write and origin.backend.immutable else origin
        on = (
            device.current_stream()
            if stream is None or device.ordinal is None
            else resolve_stream(stream, device.ordinal)
        )
    if needs is None and (needs := needs_of(memory_order, device)) is not None:
        needs.unaligned_elements = False  # It is for compiled code, such as MPI.
    borrower = _Borrower(device, on, needs)

    if not write:
        scope = _reading(native, origin, borrower, target)
    elif origin.backend.immutable or (isinstance(x, Wrapper) and x._view is not None):
        scope = _writing_new_value(x, native, origin, borrower)
    else:
        scope = _writing(native, origin, borrower)
    is_exiting = sys.is_finalizing
    try:
        with scope as view, contextlib.ExitStack() as watches:
            for observer in () if write else runtime.current.observers:
                watches.enter_context(observer.around_read_borrow(view, device, on))
            if target is None:
                view = wrap(view, device, on if device.entry_stream is None else None)
                if not write:
                    only_read[id(view)] = view
            yield view
    except Exception:
        if not is_exiting():  # A borrow left open at exit is closed after the modules that it needs have gone.
            raise


@contextlib.contextmanager
def _reading(native: Any, origin: BackendDevice, borrower: _Borrower, target: Any) -> Iterator[Any]:
    device = borrower.device
    shares = borrower.can_share(native, origin)
    scope = (
        _lent(native, origin, borrower, False) if shares else contextlib.nullcontext(borrower.copy_of(native, origin))
    )
    with scope as view:
        view = unplaced_if_unnamed(view, origin, device, target)
        try:
            yield view
        finally:
            if view is not native:
                device.backend.take_back(view)


@contextlib.contextmanager
def _writing(native: Any, origin: BackendDevice, borrower: _Borrower) -> Iterator[Any]:
    buffer, _listening = claim_for_writing(native, origin)
    if not borrower.can_share(native, origin):
        copy = borrower.copy_of(native, origin)
        yield copy
        wrap(native, origin)[...] = wrap(*origin.backend.admit(borrower.values_for(copy, origin)))
        return
    with _lent(native, origin, borrower, True) as view:
        buffer.write_borrows += 1
        try:
            yield view
        finally:
            buffer.write_borrows -= 1


@contextlib.contextmanager
def _writing_new_value(x: Any, native: Any, origin: BackendDevice, borrower: _Borrower) -> Iterator[Any]:
    """For an array whose memory must not be written: the block fills a private copy, which becomes its value."""
    if not isinstance(x, Wrapper):
        raise ReadOnlyError("a jax.Array cannot be written; wrap it with unidev.asarray, and borrow the wrapper")
    backend, device, stream = origin.backend, borrower.device, borrower.stream
    backend.check_can_leave(native)
    if origin.sharded:
        raise ExchangeError("this array is sharded over several devices; gather it on one with to_device")
    if backend.immutable:
        leave_share(x)  # Left to happen inside the block, it would look like a write.
        native = public_native(x)
    before = x._native
    if not (backend.immutable and borrower.can_share(native, origin)):
        copy = borrower.copy_of(native, origin)
        yield copy
        value = borrower.values_for(copy, origin, True)
    else:
        report_copy(native, origin, "a JAX array never changes, so a borrow for writing gets a copy")
        scratch = snapshot(native, origin, x.dtype)
        layout, buffer, keeper = backend.describe(scratch, origin, stream)
        layout.readonly = buffer.immutable = False
        if device is origin:
            view, loan = scratch, open_loan(buffer, keeper, False, stream, True, None)
        else:
            view, loan = lend(layout, buffer, keeper, None, device, stream, True, scoped=True)
        try:
            yield view
        finally:
            loan.readonly = buffer.immutable = True
            loan.close()
        for user in buffer.pending_streams():
            order(origin.current_stream(), user)
        value = backend.seal(scratch, keeper)
    # A view's value is renewed by a write anywhere in its parent, so there a new one proves nothing.
    if x._view is None and x._native is not before:
        raise RuntimeError(
            "this array was written while it was borrowed for writing, so the borrowed copy is not committed; "
            "inside the block, write only to the array that borrow yields"
        )
    replace_value(x, value)


@contextlib.contextmanager
def _lent(native: Any, origin: BackendDevice, borrower: _Borrower, write: bool) -> Iterator[Any]:
    backend, seen, device, stream = origin.backend, origin.native_writer(), borrower.device, borrower.stream
    if device is origin and (origin.sharded or not backend.has_memory(native)):
        yield native
        return
    if device is origin and seen is not None:
        buffer = buffer_of(native, origin)
        keeper = backend.keeper(native, buffer) if write else native
    else:
        layout, buffer, keeper = backend.describe(native, origin, stream)
    if write:
        buffer.notify_listeners()
    if device is origin:  # The array itself, which keeps what autograd knows of it.
        view, loan = native, open_loan(buffer, keeper, seen is None, stream, write, seen)
    else:
        if runtime.current.observers:
            announce(SHARE, layout, origin, device.public)
        view, loan = lend(layout, buffer, keeper, seen, device, stream, write, scoped=True)
    owners = buffer.owning_streams()
    # JAX on the CPU is known to be done with the memory once nothing holds the loan.
    close = None if stream is HOST else loan.close
    del loan
    try:
        yield view
    finally:
        for owner in owners:
            order(owner, stream)
        buffer.hold_back_loans(stream, write)
        if close is not None:
            close()
        if write:
            buffer.notify_listeners()  # Autograd may have saved the memory inside the block.
        backend.end_export(native, keeper)
