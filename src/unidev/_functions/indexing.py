"""Functions that pick elements by their indices."""

from unidev._array.array import UniArray
from unidev._functions._common import AnyArray, apply, as_array, axis_in, indices_for
from unidev._functions.manipulation import reshape


def take(x: AnyArray, indices: AnyArray, /, *, axis: int | None = None) -> UniArray:
    """The slices at `indices` along `axis`. With no axis, the elements of the flattened array."""
    array = as_array(x)
    if axis is None and array.ndim != 1:
        array = reshape(array, (-1,))
    return apply("take", array, indices_for(array, indices, "take"), axis=axis_in(axis or 0, array.ndim))


def take_along_axis(x: AnyArray, indices: AnyArray, /, *, axis: int = -1) -> UniArray:
    """From each line along `axis`, the elements at the matching line of `indices`, as from `argsort`."""
    array = as_array(x)
    positions = indices_for(array, indices, "take_along_axis")
    if positions.ndim != array.ndim:
        raise ValueError(f"take_along_axis needs indices of the array's {array.ndim} dimensions, not {positions.ndim}")
    return apply("take_along_axis", array, positions, axis=axis_in(axis, array.ndim))
