"""The inverse of `take` and `take_along_axis`."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from unidev._array import checks, conversion, dispatch, keys
from unidev._array.array import UniArray
from unidev._array.operands import cast_beside, choose_device, is_scalar, require_together
from unidev._array.sequences import cast
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.indexing import indexing_of
from unidev._backends.protocol.keys import check_bounds
from unidev._backends.protocol.scatter import Placement
from unidev._core.dtypes import BOOL, FLOAT32, SIGNED, DType, kind_rank
from unidev._functions.arguments import (
    AnyArray,
    apply,
    as_array,
    as_indices,
    axis_in,
    filled,
    in_dtype,
    require_choice,
    with_64_bits,
)

_ON_TRUTHS = {"add": "max", "multiply": "min"}


def scatter(
    x: AnyArray,
    indices: AnyArray | Sequence[Any] | int,
    values: AnyArray | Sequence[Any] | complex,
    *,
    axis: int = 0,
    reduce: Literal["add", "multiply", "min", "max"] | None = None,
) -> UniArray:
    """A copy of `x` with `values` put at `indices` along `axis`, or combined with what is there. Not in the standard.

    Indices pick slices, as in `take` and `np.add.at`. If they and `values` both have `x`'s rank, they pick elements, as
    in `take_along_axis`. With a repeated index and no `reduce`, the last value wins.
    """
    require_choice("reduce", reduce, (None, "add", "multiply", "min", "max"))
    array, positions = as_array(x), as_indices(indices, "scatter")
    along, dtype = axis_in(axis, array.ndim), array.dtype
    # Frameworks have few atomic operations on narrow dtypes, and a sum of halves soon stops growing.
    working = dtype if reduce is None or dtype.itemsize >= 4 else FLOAT32 if kind_rank(dtype) == 2 else SIGNED[2]
    given = _values_for(array, values, working, reduce)
    traced = [part for part in (array, positions, given) if _is_traced(part)]
    if traced and (device := choose_device(traced)).backend is not array._device.backend:
        array = conversion.asarray(array, device=device.backend.name)
        return scatter(array, positions, given, axis=along, reduce=reduce)

    by_line = positions.ndim == given.ndim == array.ndim > 1
    shape = _picked_shape(array.shape, positions.shape, along, by_line)
    if given.ndim > len(shape) or any(a not in (1, b) for a, b in zip(given.shape[::-1], shape[::-1], strict=False)):
        raise ValueError(f"values of shape {given.shape} do not broadcast to {shape}, which the indices pick")
    flags: list[Any] = []
    checked = _checked(array, positions, along, flags)
    if 0 in shape or not array.size:
        return cast(array, dtype)
    require_together((array, given))
    given = in_dtype(cast_beside(given, array._device, working), working)
    placement = Placement(along, by_line, shape, _ON_TRUTHS.get(reduce or "", reduce) if dtype == BOOL else reduce)

    def place(device: BackendDevice, native: Any, *operands: Any) -> Any:
        return indexing_of[device.backend].scatter(native, placement, *operands)

    result = in_dtype(dispatch.run(place, (in_dtype(array, working), checked, given), at=array._device), dtype)
    for flag in flags:  # An index on a GPU that is out of bounds raises later, and changes nothing meanwhile.
        result = apply("where", conversion.asarray(flag, device=array.device), array, result)
    return result


def _is_traced(array: UniArray) -> bool:
    backend = array._device.backend
    return backend.is_traced(array._native) or not indexing_of[backend].has_values(array._native)


def _values_for(array: UniArray, values: Any, working: DType, reduce: str | None) -> UniArray:
    """As an array that may be cast to `working`. Numbers and lists of them are brought to the array's device."""
    is_plain = is_scalar(values) or (isinstance(values, list | tuple | range) and not keys.holds_arrays(values))
    given = np.asarray(values) if is_plain else as_array(values)
    have, want = kind_rank(given.dtype) if given.size else 0, kind_rank(array.dtype)
    if want == 3 and reduce in ("min", "max"):
        raise TypeError(f"complex numbers have no order, so scatter cannot take their {reduce}")
    if have > want and given.dtype != object and (reduce is not None or (have == 3 and want)):
        raise TypeError(f"values of {given.dtype} would lose a part in an array of {array.dtype}; cast one of them")
    if is_plain:
        held = np.asarray(values, array.dtype if want < 2 else working)  # It raises for an integer that does not fit.
        with with_64_bits(array._device):
            if not held.ndim:  # It needs no upload.
                return filled((), held.item(), held.dtype, array._device)
            return conversion.asarray(held, device=array.backend if array._device.sharded else array.device)
    return as_array(given)


def _picked_shape(shape: tuple[int, ...], indices: tuple[int, ...], axis: int, by_line: bool) -> tuple[int, ...]:
    if not by_line:
        return (*shape[:axis], *indices, *shape[axis + 1 :])
    if any(at != axis and length not in (1, shape[at]) for at, length in enumerate(indices)):
        raise ValueError(
            f"indices of shape {indices} pick elements, so beside axis {axis} they must broadcast to {shape}; "
            "to pick whole slices, flatten them"
        )
    return (*shape[:axis], indices[axis], *shape[axis + 1 :])


def _checked(array: UniArray, indices: UniArray, axis: int, flags: list[Any]) -> Any:
    """The indices as an operand. Left to itself, a backend would drop one that is out of bounds."""
    if _is_traced(indices):
        return keys.within_bounds(indices, axis, array.shape[axis], flags) if checks.can_check(indices) else indices
    if indices._device.ordinal is not None:
        return keys.index_for(array, indices, axis, flags)
    on_host = indices.to_device("numpy")
    for extreme in (on_host._native.min(), on_host._native.max()) if on_host.size else ():
        check_bounds(int(extreme), array.shape[axis], axis)
    return keys.index_for(array, on_host, axis, flags)
