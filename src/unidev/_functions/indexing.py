"""Functions that pick elements by their indices. Like indexing, they keep the array's backend and take host indices."""

from typing import Any

from unidev._array import dispatch, keys
from unidev._array.array import UniArray
from unidev._backends.protocol.backend import BackendDevice
from unidev._functions.arguments import AnyArray, as_array, as_indices, axis_in
from unidev._functions.manipulation import reshape


def _pick(name: str, x: UniArray, indices: UniArray, axis: int) -> UniArray:
    def pick(device: BackendDevice, native: Any, positions: Any) -> Any:
        return device.ops[name](native, positions, axis=axis)

    traced = indices._device.backend.is_traced(indices._native)
    checked = keys.within_bounds(indices, axis, x.shape[axis], []) if traced else keys.index_for(x, indices, axis, [])
    result: UniArray = dispatch.run(pick, (x, checked), at=None if traced else x._device)
    return result


def take(x: AnyArray, indices: AnyArray, /, *, axis: int | None = None) -> UniArray:
    """The slices at `indices` along `axis`. With no axis, the elements of the flattened array."""
    array = as_array(x)
    if axis is None and array.ndim != 1:
        array = reshape(array, (-1,))
    return _pick("take", array, as_indices(indices, "take"), axis_in(axis or 0, array.ndim))


def take_along_axis(x: AnyArray, indices: AnyArray, /, *, axis: int = -1) -> UniArray:
    """From each line along `axis`, the elements at the matching line of `indices`, as from `argsort`."""
    array = as_array(x)
    positions = as_indices(indices, "take_along_axis")
    if positions.ndim != array.ndim:
        raise ValueError(f"take_along_axis needs indices of the array's {array.ndim} dimensions, not {positions.ndim}")
    return _pick("take_along_axis", array, positions, axis_in(axis, array.ndim))
