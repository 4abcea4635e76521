"""Putting native arrays into `UniArray`s and taking them out again."""

from typing import Any

import numpy as np

from unidev._array.array import UniArray
from unidev._array.state import UNEXPOSED, UNTRACKED, Derived, Shared, State
from unidev._backends.base import Backend, Place
from unidev._cuda.streams import HOST, Stream
from unidev._exchange.foreign import admit
from unidev._exchange.lending import existing_record, record_of
from unidev._memory.record import Record


def wrap_private(native: Any, place: Place, stream: State) -> UniArray:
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
        if stream is None or stream is array._state or array._state is UNTRACKED:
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
    if isinstance(native, np.generic):
        return wrap_private(np.asarray(native), place, stream)
    if type(native) is not place.array_type:
        native = admit(native)[0]
    array = wrap_private(native, place, stream)
    array._state = existing_record(native, place) or stream
    return array


def follow_share(array: UniArray) -> None:
    """If an immutable array shares mutable memory, arrange for it to get a copy before that is written."""
    backend = array._place.backend
    if backend.is_traced(array._native):
        array._state = UNTRACKED  # Its place is a guess, which a concrete result such as `x > 0` must not inherit.
    elif (record := backend.watch(array._native, array)) is not None:
        array._state = Shared(record)


def current_native(array: UniArray) -> Any:
    """The array's native value, for use within unidev."""
    state = array._state
    if isinstance(state, Derived):
        return state.value(array)
    if state is UNEXPOSED:
        array._state = array._place.current_stream()
    return array._native


def public_native(array: UniArray) -> Any:
    """The array's native value, with a record for the aliases that may now be made of it."""
    state = array._state
    if isinstance(state, Record):
        return array._native
    if array._place.backend.immutable or isinstance(state, Derived):
        return current_native(array)
    if type(state) is Stream:
        array._state = record_of(array._native, array._place, state)
    else:
        array._state = wrap(array._native, array._place)._state
    return array._native


def inspected_native(array: UniArray) -> Any:
    """Like `public_native`, for a caller that keeps no reference and makes no alias."""
    return array._native if array._state is UNEXPOSED else public_native(array)


def unwrap(x: Any, prefer: Backend | None = None, copy: bool | None = None) -> tuple[Any, Place]:
    """Any array, wrapped or not, as a native one and its place."""
    if type(x) is not UniArray:
        return admit(x, prefer, copy)
    return public_native(x), x._place
