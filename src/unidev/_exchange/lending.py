"""Lends a native array's memory to a device and a stream."""

from typing import Any

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.indexing import indexing_of
from unidev._core import runtime
from unidev._core.buffer import Buffer
from unidev._core.cuda.streams import HOST, Stream, order
from unidev._core.errors import ReadOnlyError
from unidev._core.layout import Layout, repeats_elements
from unidev._core.loan import Loan, StreamLoan


def buffer_of(native: Any, device: BackendDevice, stream: Stream | None = None, is_home: bool = False) -> Buffer:
    """The buffer of a native array's memory. If it has none yet, `stream` or else the current one wrote it."""
    backend = device.backend
    found = backend.find(native) or backend.attach(native, device, stream or device.current_stream(), is_home)
    return found if isinstance(found, Buffer) else found.buffer


def existing_buffer(native: Any, device: BackendDevice) -> Buffer | None:
    found = device.backend.find(native)
    return found.buffer if isinstance(found, Loan) else found


def await_download(native: Any, device: BackendDevice) -> None:
    """For a bare array, which may be on the memory of a wrapper that is being filled."""
    if device.ordinal is None and (buffer := existing_buffer(native, device)) is not None:
        buffer.await_arrival()


def lend(
    layout: Layout,
    buffer: Buffer,
    keeper: object,
    seen: Stream | None,
    target: BackendDevice,
    stream: Stream,
    writable: bool,
    scoped: bool = False,
) -> tuple[Any, Loan]:
    """Order `stream` after the memory's other users, and give a view in `target` and its loan. Hot path.

    Native work on `seen` may have written the memory. A `scoped` loan is closed by hand, so it must be counted.
    """
    backend = target.backend
    readonly = layout.readonly or backend.immutable
    if stream is HOST or (writable and not (scoped or readonly) and buffer.lend_at_home(stream, seen)):
        loan = Loan(buffer, keeper, readonly)
    else:
        loan = StreamLoan(buffer, keeper, readonly, stream, writable and not readonly, seen, target.entry_stream)
    if 0 in layout.shape:
        return backend.empty(layout.shape, layout.dtype, target), loan
    view = backend.view(layout, loan, target)
    if runtime.current.observers and not scoped:
        for observer in runtime.current.observers:
            observer.on_loan(layout, loan, view, target)
    return view, loan


def view_in(native: Any, origin: BackendDevice, target: BackendDevice, stream: Stream, *, writable: bool) -> Any:
    """A view of `native` in `target`, which must be able to hold it, for use on `stream`."""
    return lend(*origin.backend.describe(native, origin, stream), origin.native_writer(), target, stream, writable)[0]


def change_owner(layout: Layout, buffer: Buffer, target: BackendDevice) -> None:
    """Make memory that nothing else refers to the target's own, whoever allocated it."""
    layout.readonly, buffer.immutable = False, target.backend.immutable


def give_private(native: Any, origin: BackendDevice, target: BackendDevice, stream: Stream) -> Any:
    """Like `view_in`, for a copy that was just made on the current stream."""
    if origin is target:
        if stream is not HOST and origin.entry_stream is None:
            made_on = origin.current_stream()
            if buffer_of(native, origin, made_on, is_home=True).lend_at_home(stream, made_on):
                return native
        return expose(native, origin, stream)
    layout, buffer, keeper = origin.backend.describe(native, origin, stream)
    change_owner(layout, buffer, target)
    return lend(layout, buffer, keeper, origin.native_writer(), target, stream, True)[0]


def expose(native: Any, device: BackendDevice, stream: Stream) -> Any:
    """`native` for its own framework's use on `stream`: itself where that is safe, else a view on loan."""
    backend, seen = device.backend, device.native_writer()
    if stream is HOST:
        return native
    if seen is None:
        if (buffer := existing_buffer(native, device)) is not None:
            buffer.begin_read(stream)
        return native
    found = backend.find(native) or backend.attach(native, device, seen)
    if isinstance(found, Loan):
        if found.is_open_on(stream):
            if not found.buffer.lend_at_home(stream, seen):
                found.buffer.observe(seen)
                for user in found.buffer.pending_streams():
                    order(stream, user)
            return native
    elif stream is found.home:
        found.expose(stream, seen)
        return native
    if backend.is_traced(native) or not backend.layout(native, device).literal:
        backend.pin_to_stream(native, stream)
        buffer_of(native, device).expose(stream, seen)
        return native
    return view_in(native, device, device, stream, writable=True)


def is_readonly(native: Any, device: BackendDevice) -> bool:
    found = device.backend.find(native)
    return device.backend.is_readonly(native) or (isinstance(found, Loan) and found.readonly)


def claim_for_writing(native: Any, device: BackendDevice) -> tuple[Buffer, object]:
    """The buffer of a mutable array, and what keeps its owner listening. Raises if the array is read-only."""
    found = device.backend.find(native) or device.backend.attach(native, device, device.current_stream())
    if (isinstance(found, Loan) and found.readonly) or device.backend.is_readonly(native):
        raise ReadOnlyError(
            "this array is read-only, or a view of read-only or JAX memory; "
            "write to a copy, from asarray(x, copy=True), instead"
        )
    refuse_broadcast(native, device)
    return found.buffer if isinstance(found, Loan) else found, found


def refuse_broadcast(native: Any, device: BackendDevice) -> None:
    """Only NumPy marks a broadcast read-only; on a GPU, the writes to one element would race."""
    strides = indexing_of[device.backend].strides(native)
    if 0 in strides and repeats_elements(native.shape, strides):
        raise read_only_view()


def read_only_view() -> ReadOnlyError:
    return ReadOnlyError(
        "this view is read-only, as a broadcast or a diagonal is; write to a copy, from asarray(x, copy=True), instead"
    )
