"""Putting native arrays into `UniArray`s and taking them out again."""

from typing import Any

from unidev._array.array import UniArray
from unidev._array.state import Derived, Shared
from unidev._backends.base import Backend, Place
from unidev._cuda.streams import HOST, Stream
from unidev._exchange.foreign import admit
from unidev._exchange.lending import existing_record, record_of


def wrap_private(native: Any, place: Place, stream: Stream) -> UniArray:
    """Wrap an array that nothing else refers to, last written on `stream`."""
    array = object.__new__(UniArray)
    array._native = native
    array._place = place
    array._state = stream
    return array


def wrap(native: Any, place: Place, stream: Stream | None = None) -> UniArray:
    """Wrap an admitted array that others may refer to, last written on `stream` or else the current one."""
    array = wrap_private(native, place, place.current_stream())
    if place.backend.immutable:
        follow_share(array)
        if stream is None or stream is array._state or place.backend.is_traced(native):
            return array
        record = record_of(native, place)
        array._state = Shared(record)
    else:
        stream = stream or place.current_stream()
        record = array._state = record_of(native, place, stream)
    if stream is not HOST:
        record.observe(stream)
    return array


def wrap_result(native: Any, place: Place, stream: Stream) -> UniArray:
    """Wrap what an operation at `place` returned, which may be a view of an operand that has a record."""
    backend = place.backend
    if backend.immutable:
        native, place = backend.admit(native)
        array = wrap_private(native, place, place.current_stream())
        follow_share(array)
        return array
    if type(native) is not place.array_type:
        native = admit(native)[0]
    array = wrap_private(native, place, stream)
    array._state = existing_record(native, place) or stream
    return array


def follow_share(array: UniArray) -> None:
    """If an immutable array shares mutable memory, arrange for it to get a copy before that is written."""
    record = array._place.backend.watch(array._native, array)
    if record is not None:
        array._state = Shared(record)


def current_native(array: UniArray) -> Any:
    """The array's native value, for use within unidev."""
    if isinstance(array._state, Derived):
        array._state.refresh(array)
    return array._native


def public_native(array: UniArray) -> Any:
    """The array's native value, with a record for the aliases that may now be made of it."""
    native, state = current_native(array), array._state
    if type(state) is Stream and not array._place.backend.immutable:
        array._state = record_of(native, array._place, state)
    return native


def unwrap(x: Any, prefer: Backend | None = None, copy: bool | None = None) -> tuple[Any, Place]:
    """Any array, wrapped or not, as a native one and its place."""
    if type(x) is not UniArray:
        return admit(x, prefer, copy)
    return public_native(x), x._place
