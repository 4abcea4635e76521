"""Runs an operation on a backend, with its operands brought there and its stream ordered."""

from collections.abc import Callable, Sequence
from typing import Any

from unidev._array.array import UniArray
from unidev._array.operands import as_operand, choose_place, native_at, require_together, scalar_at
from unidev._array.state import Derived, Shared
from unidev._array.wrapping import current_native, follow_share, public_native, wrap_result
from unidev._backends.base import Place
from unidev._cuda.release import release_finished
from unidev._cuda.streams import Stream, order
from unidev._errors import ReadOnlyError
from unidev._exchange.copies import snapshot
from unidev._exchange.lending import existing_record
from unidev._exchange.transfer import report_copy
from unidev._memory.loans import Loan
from unidev._memory.record import Record

_new = object.__new__


def unary(name: str, x: Any, default: Place | None = None) -> UniArray:
    """The standard's function `name` of one array. Its result must be new memory. Hot path."""
    if type(x) is UniArray:
        place, state = x._place, x._state
        stream = place.current_stream()
        if state is stream or state._reads_freely is stream:
            native = place.ops[name](x._native)
            if type(native) is not place.array_type:
                return wrap_result(native, place, stream)
            result = _new(UniArray)
            result._native = native
            result._place = place
            result._state = stream
            return result
    return call(name, (x,), default)  # type: ignore[no-any-return]


def binary(name: str, x1: Any, x2: Any, default: Place | None = None) -> UniArray:
    """The standard's function `name` of two arrays or scalars. Its result must be new memory. Hot path."""
    if type(x1) is UniArray:
        place, state = x1._place, x1._state
        stream = place.current_stream()
        if state is stream or state._reads_freely is stream:
            cls = type(x2)
            if cls is UniArray:
                state = x2._state
                if x2._place is not place or (state is not stream and state._reads_freely is not stream):
                    return call(name, (x1, x2), default)  # type: ignore[no-any-return]
                native = place.ops[name](x1._native, x2._native)
            elif cls is float or cls is int:
                native = place.ops[name](x1._native, x2)
            else:
                return call(name, (x1, x2), default)  # type: ignore[no-any-return]
            if type(native) is not place.array_type:
                return wrap_result(native, place, stream)
            result = _new(UniArray)
            result._native = native
            result._place = place
            result._state = stream
            return result
    return call(name, (x1, x2), default)  # type: ignore[no-any-return]


def call(name: str, operands: Sequence[Any], default: Place | None = None, /, **options: Any) -> Any:
    """The standard's function `name`, given `operands` by position and `options` by keyword."""
    return run(lambda place, *natives: place.ops[name](*natives, **options), operands, default)


def run(
    body: Callable[..., Any],
    operands: Sequence[Any],
    default: Place | None = None,
    *,
    at: Place | None = None,
    views: bool = False,
) -> Any:
    """`body(place, *natives)`, with the arrays in its result wrapped: one, or a tuple or list, or none.

    An operand is an array of any kind, a scalar or None. The place is `at`, else that of the operands, else
    `default`. `views` says that a result may share an operand's memory.
    """
    given = operands
    operands = [as_operand(operand) for operand in given]
    arrays = [operand for operand in operands if type(operand) is UniArray]
    place = at or choose_place(arrays, default)
    if views:
        for array in arrays:
            public_native(array)
    with _Reading(place, given, operands) as reading:
        result = body(place, *reading.natives)
    return _wrapped(result, place, reading.stream)


def _wrapped(result: Any, place: Place, stream: Stream) -> Any:
    if isinstance(result, tuple | list):
        items = [_wrapped(item, place, stream) for item in result]
        if hasattr(result, "_fields"):
            return type(result)(*items)
        return items if isinstance(result, list) else tuple(items)
    return wrap_result(result, place, stream) if hasattr(result, "dtype") else result


class _Reading:
    """The operands as native arrays of one place, ordered for reading on its current stream while this is open."""

    __slots__ = ("_borrowed", "_open", "natives", "stream")

    def __init__(self, place: Place, given: Sequence[Any], operands: Sequence[Any]) -> None:
        self.stream = stream = place.current_stream()
        self.natives: list[Any] = []
        self._open: list[tuple[Record, Any]] = []
        self._borrowed: list[Place] = []
        for original, operand in zip(given, operands, strict=True):
            if type(operand) is not UniArray:
                self.natives.append(scalar_at(operand, place))
            elif operand._place.backend is place.backend:
                self.natives.append(self._own(operand, stream))
            else:
                traced = any(_is_traced(other) for other in operands)
                self.natives.append(native_at(operand, place, traced=traced))
                if original is not operand and not operand._place.backend.immutable:
                    self._borrowed.append(operand._place)

    def _own(self, array: UniArray, stream: Stream) -> Any:
        state = array._state
        if state is stream or state._reads_freely is stream:
            return array._native
        native = public_native(array)
        record = existing_record(native, array._place)
        if record is not None and array._place.ordinal is not None:
            release_finished()
            record.begin_read(array._place.current_stream())
            self._open.append((record, native))
        return native

    def __enter__(self) -> "_Reading":
        return self

    def __exit__(self, *exception: object) -> None:
        for record, native in self._open:
            record.end_read(self.stream, native)
        for place in self._borrowed:
            # The user goes on with a bare operand natively, and must not overtake this read.
            order(place.current_stream(), self.stream)


def _is_traced(operand: Any) -> bool:
    return type(operand) is UniArray and operand._place.backend.is_traced(operand._native)


def write(array: UniArray, operands: Sequence[Any], mutate: Callable[..., Any], rebuild: Callable[..., Any]) -> None:
    """Change `array`, on its own backend.

    Mutable memory gets `mutate(place, native, *operands)`. An immutable array or a derived view gets the value
    `rebuild(place, native, *operands)`, which has its shape and dtype.
    """
    place = array._place
    given = operands
    operands = [as_operand(operand) for operand in given]
    require_together([place, *(operand._place for operand in operands if type(operand) is UniArray)])
    if place.backend.immutable or isinstance(array._state, Derived):
        with _Reading(place, (array, *given), (array, *operands)) as reading:
            value = rebuild(place, *reading.natives)
        replace_value(array, value)
        return
    with _Reading(place, given, operands) as reading:
        state, stream = array._state, reading.stream
        if state is stream:
            mutate(place, array._native, *reading.natives)
            return
        native = public_native(array)
        record, keeper = claim_for_writing(native, place)
        # A framework sees an overlap only among its own views of one allocation.
        natives = [
            snapshot(other, place, place.backend.dtype_of(other)) if _aliases(other, native, record, place) else other
            for other in reading.natives
        ]
        if record._writes_freely is stream:
            mutate(place, native, *natives)
            return
        record.begin_write(stream)
        try:
            mutate(place, native, *natives)
        finally:
            record.end_write(stream, native)
            if keeper is not None and record.mark_written is not None:
                record.mark_written(keeper)


def _aliases(other: Any, native: Any, record: Record, place: Place) -> bool:
    return other is not native and isinstance(other, place.array_type) and existing_record(other, place) is record


def claim_for_writing(native: Any, place: Place) -> tuple[Record, object]:
    """The record of a mutable array and, if it is a view on loan, its owner's keeper. Raises if it is read-only."""
    found = place.backend.find(native) or place.backend.attach(native, place.current_stream())
    if (isinstance(found, Loan) and found.readonly) or place.backend.is_readonly(native):
        raise ReadOnlyError(
            "this array is read-only, or a view of read-only or JAX memory; "
            "write to a copy, from asarray(x, copy=True), instead"
        )
    return (found.record, found.keeper) if isinstance(found, Loan) else (found, None)


def replace_value(array: UniArray, value: Any) -> None:
    """Give an immutable array or a derived view a new native value, computed on the current stream."""
    if isinstance(array._state, Derived):
        array._state.commit(array, value)
        return
    array._native, array._place = array._place.backend.admit(value)
    array._state = array._place.current_stream()
    follow_share(array)
    if isinstance(array._state, Shared):
        array._leave_share()  # An assignment takes values: the memory that they came from may change.


def take_own_copy(array: UniArray) -> None:
    place = array._place
    report_copy(array._native, place, "memory that this JAX-backed array shares is about to change")
    array._native = snapshot(current_native(array), place, array.dtype)
    array._state = place.current_stream()
