"""Functions that make arrays. With no `device`, a new array is NumPy's."""

import operator
from typing import Any, Literal

from unidev._array.array import UniArray
from unidev._array.dtype_rules import default_dtype, held_dtype, require_room
from unidev._array.operands import is_scalar
from unidev._array.sequences import cast, create, filled
from unidev._backends.base import Place
from unidev._backends.registry import host_place, resolve_place
from unidev._backends.scalars import scalar_rank
from unidev._dtypes import DType
from unidev._functions._common import (
    AnyArray,
    Axes,
    DeviceLike,
    DTypeLike,
    apply,
    as_array,
    as_integers,
    as_number,
    require_choice,
    together,
)
from unidev._functions.linear_algebra import as_matrices
from unidev._functions.manipulation import broadcast_to, reshape


def _place(device: DeviceLike | None) -> Place:
    return host_place() if device is None else resolve_place(device)


def _dtype(dtype: DTypeLike | None, place: Place, default_rank: int = 2) -> DType:
    return default_dtype(default_rank, place) if dtype is None else held_dtype(dtype, place)


def _shape(shape: Axes) -> tuple[int, ...]:
    lengths = as_integers(shape)
    if any(length < 0 for length in lengths):
        raise ValueError(f"a length cannot be negative, as one in {lengths} is")
    return lengths


def _blank(name: str, shape: Axes, dtype: DTypeLike | None, device: DeviceLike | None) -> UniArray:
    place = _place(device)
    return create(name, place, _dtype(dtype, place), _shape(shape))


def _like(x: AnyArray, dtype: DTypeLike | None, device: DeviceLike | None, name: str, *fill: Any) -> UniArray:
    array = as_array(x)
    place = array._place if device is None else resolve_place(device, array._place)
    wanted = held_dtype(array.dtype if dtype is None else dtype, place)
    if place.sharded:
        return apply("full_like", array, *(fill or [int(name == "ones")]), dtype=wanted)
    return (
        full(array.shape, *fill, dtype=wanted, device=place.device)
        if fill
        else create(name, place, wanted, array.shape)
    )


def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> UniArray:
    """The numbers from `start` up to but without `stop`, `step` apart. One number alone is the stop."""
    first, end, stride = map(as_number, (0, start, step) if stop is None else (start, stop, step))
    if stride == 0:
        raise ValueError("the step of arange cannot be 0")
    place = _place(device)
    rank = max(1, scalar_rank(first), scalar_rank(end), scalar_rank(stride))
    wanted = _dtype(dtype, place, rank)
    if rank == 1:
        count = -((first - end) // stride)
        if count <= 0:
            return create("empty", place, wanted, (0,))
        require_room(first, wanted, place)
        require_room(first + (count - 1) * stride, wanted, place)
    elif wanted.kind in "iu":  # NumPy would round the step.
        return cast(create("arange", place, default_dtype(2, place), first, end, stride), wanted)
    return create("arange", place, wanted, first, end, stride)


def empty(shape: Axes, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> UniArray:
    """An array with any contents."""
    return _blank("empty", shape, dtype, device)


def empty_like(x: AnyArray, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> UniArray:
    """An array with any contents and the shape of `x`, by default with its dtype and on its device."""
    return _like(x, dtype, device, "empty")


def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
) -> UniArray:
    """A matrix of zeros with ones on the diagonal that lies `k` above the main one."""
    place = _place(device)
    rows, columns = _shape((n_rows, n_rows if n_cols is None else n_cols))
    return create("eye", place, _dtype(dtype, place), rows, columns, k=max(-rows, min(operator.index(k), columns)))


def full(
    shape: Axes, fill_value: complex, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> UniArray:
    """An array with `fill_value` in every element."""
    if is_scalar(fill_value):
        return filled(_shape(shape), as_number(fill_value), dtype, _place(device))
    value = as_array(fill_value)
    value = value if device is None else value.to_device(device)
    wanted = value.dtype if dtype is None else held_dtype(dtype, value._place, value.dtype)
    return cast(broadcast_to(value, _shape(shape)), wanted)


def full_like(
    x: AnyArray, /, fill_value: complex, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> UniArray:
    """An array of `fill_value` with the shape of `x`, by default with its dtype and on its device."""
    return _like(x, dtype, device, "full", fill_value)


def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    endpoint: bool = True,
) -> UniArray:
    """`num` evenly spaced numbers from `start` to `stop`, which is left out if `endpoint` is false."""
    first, last, place = as_number(start), as_number(stop), _place(device)
    wanted = _dtype(dtype, place, max(2, scalar_rank(first), scalar_rank(last)))
    return create("linspace", place, wanted, first + 0.0, last + 0.0, *_shape(num), endpoint=endpoint)


def meshgrid(*arrays: AnyArray, indexing: Literal["xy", "ij"] = "xy") -> tuple[UniArray, ...]:
    """The coordinates of a grid, one array for each vector. With "xy" the first two axes are swapped."""
    require_choice("indexing", indexing, ("xy", "ij"))
    vectors = together(arrays)
    axes = list(range(len(vectors)))
    if indexing == "xy" and len(vectors) > 1:
        axes[:2] = 1, 0
    shape = tuple([vectors[axis].size for axis in axes])
    lines = [
        reshape(vector, tuple([length if at == axis else 1 for at, length in enumerate(shape)]))
        for vector, axis in zip(vectors, axes, strict=True)
    ]
    return tuple([cast(broadcast_to(line, shape), line.dtype) for line in lines])


def ones(shape: Axes, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> UniArray:
    """An array of ones."""
    return _blank("ones", shape, dtype, device)


def ones_like(x: AnyArray, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> UniArray:
    """An array of ones with the shape of `x`, by default with its dtype and on its device."""
    return _like(x, dtype, device, "ones")


def tril(x: AnyArray, /, *, k: int = 0) -> UniArray:
    """Each matrix, with zeros above the diagonal that lies `k` above the main one."""
    return apply("tril", as_matrices(x, "tril"), k=k)


def triu(x: AnyArray, /, *, k: int = 0) -> UniArray:
    """Each matrix, with zeros below the diagonal that lies `k` above the main one."""
    return apply("triu", as_matrices(x, "triu"), k=k)


def zeros(shape: Axes, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> UniArray:
    """An array of zeros."""
    return _blank("zeros", shape, dtype, device)


def zeros_like(x: AnyArray, /, *, dtype: DTypeLike | None = None, device: DeviceLike | None = None) -> UniArray:
    """An array of zeros with the shape of `x`, by default with its dtype and on its device."""
    return _like(x, dtype, device, "zeros")
