"""Arrays from Python numbers and nested lists, which may hold arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unidev._array import dispatch
from unidev._array.array import UniArray
from unidev._array.dtype_rules import default_dtype, held_dtype, require_room, result_dtype
from unidev._array.operands import PYTHON_SCALARS, choose_place, is_scalar, wrap_operand
from unidev._array.wrapping import unwrap, wrap, wrap_private, wrap_result
from unidev._backends.base import Place
from unidev._backends.registry import host_place, resolve_place
from unidev._backends.scalars import scalar_rank
from unidev._dtypes import DType, kind_rank, supported
from unidev._errors import ExchangeError
from unidev._exchange.foreign import is_array
from unidev._exchange.shortage import with_room
from unidev._exchange.transfer import hand_over
from unidev._memory.layout import MAX_DIMENSIONS


def from_python(obj: Any, dtype: DType | None, device: Any, copy: bool | None) -> UniArray:
    if copy is False:
        raise ExchangeError(f"copy=False, but a {type(obj).__name__} has no array memory to share")
    if type(obj) in PYTHON_SCALARS:
        return filled((), obj, dtype, host_place() if device is None else resolve_place(device))
    items = other_items(obj)
    arrays = [item if type(item) is UniArray else wrap_operand(item) for item in items if _is_array(item)]
    if not arrays:
        place = host_place() if device is None else resolve_place(device)
        return _from_numbers(obj, dtype, place, has_dtype=bool(items))
    place = choose_place(arrays) if device is None else resolve_place(device, arrays[0]._place)
    if dtype is None:
        dtype = result_dtype({array.dtype for array in arrays}, _numbers(obj), place)
        checked = any(not place.abilities().holds[array.dtype] for array in arrays)
        return _stacked(obj, dtype, place, checked)
    return _stacked(obj, held_dtype(dtype, place), place, False)


def filled(shape: tuple[int, ...], value: complex, dtype: Any, place: Place) -> UniArray:
    """A new array with a Python scalar in every element."""
    rank = scalar_rank(value)
    dtype = default_dtype(rank, place) if dtype is None else held_dtype(dtype, place)
    if rank == 3 and kind_rank(dtype) in (1, 2):
        raise TypeError(f"the complex number {value} cannot be stored as {dtype}; pass its real part or its magnitude")
    if rank != kind_rank(dtype):
        value = (bool, int, float, complex)[kind_rank(dtype)](value)  # type: ignore[arg-type, call-overload]
    require_room(value, dtype, place)
    return create("full", place, dtype, shape, value)


def create(name: str, place: Place, dtype: DType, *arguments: Any, **options: Any) -> UniArray:
    """The standard's creation function `name`."""
    native_dtype = place.backend.native_dtype(dtype)
    native = with_room(lambda: place.ops[name](*arguments, dtype=native_dtype, device=place.native_device, **options))
    is_plain = type(native) is place.array_type and not place.backend.immutable
    return (wrap_private if is_plain else wrap_result)(native, place, place.current_stream())


def other_items(obj: Any, depth: int = 0) -> list[Any]:
    """Whatever nested lists hold besides Python's numbers."""
    if not isinstance(obj, list | tuple):
        return [] if type(obj) in PYTHON_SCALARS or type(obj) is range else [obj]
    if depth == MAX_DIMENSIONS:
        raise ValueError(f"this list holds itself, or is nested deeper than the limit of {MAX_DIMENSIONS} dimensions")
    if PYTHON_SCALARS.issuperset(map(type, obj)):
        return []
    return [item for part in obj for item in other_items(part, depth + 1)]


def _is_array(item: Any) -> bool:
    return type(item) is UniArray or (not isinstance(item, np.generic | bytes) and is_array(item))


def _numbers(obj: Any) -> list[Any]:
    if isinstance(obj, list | tuple | range):
        return [number for part in obj for number in _numbers(part)]
    return [obj.item() if isinstance(obj, np.generic) else obj] if is_scalar(obj) else []


def _from_numbers(obj: Any, dtype: DType | None, place: Place, has_dtype: bool) -> UniArray:
    held = None if dtype is None else held_dtype(dtype, place)
    host, values = host_place(), np.array(obj, dtype)
    if dtype is not None and held != dtype:
        dtype = None if kind_rank(dtype) == 1 else held  # A hand-over checks that every integer fits.
    supported(values.dtype)
    if place is host:
        return wrap(values, host)
    if dtype is None and values.dtype.kind in "fc" and not has_dtype:
        dtype = default_dtype(kind_rank(values.dtype), place)
    return wrap(*place.backend.admit(hand_over(values, host, place, dtype)))


def _stacked(obj: Any, dtype: DType, place: Place, checked: bool) -> UniArray:
    """`checked`: some arrays are wider than the place can hold, so they narrow under the rules of a hand-over."""
    if _is_array(obj):
        array = obj if type(obj) is UniArray else wrap_operand(obj)
        if array._place is not place:
            array = wrap(*place.backend.admit(hand_over(*unwrap(array), place, None if checked else dtype)))
        return array if array.dtype == dtype else cast(array, dtype)
    if not any(map(_is_array, other_items(obj))):
        return from_python(obj, dtype, place.device, None)
    return stacked([_stacked(part, dtype, place, checked) for part in obj], 0)


def stacked(arrays: Sequence[UniArray], axis: int) -> UniArray:
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        raise ValueError(f"arrays to be stacked must have one shape, and these have {sorted(shapes)}")
    array: UniArray = dispatch.run(lambda place, *natives: place.ops["stack"](natives, axis=axis), arrays)
    return array


def cast(array: UniArray, dtype: DType) -> UniArray:
    """A copy in the array's own place."""
    if array.dtype.kind == "c" and kind_rank(dtype) in (1, 2):
        raise TypeError(
            f"a cast from {array.dtype} to {dtype} would drop the imaginary part; take real(x) or abs(x) first"
        )
    result: UniArray = dispatch.run(lambda place, native: place.backend.copy(native, dtype, place), (array,))
    return result
