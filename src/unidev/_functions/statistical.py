"""Sums, extremes and moments. A reduction with no `axis` covers the whole array."""

import operator
from collections.abc import Callable
from typing import Any

from unidev._array.array import UniArray
from unidev._array.dtype_rules import default_dtype, held_dtype
from unidev._array.sequences import narrowed
from unidev._core.dtypes import FLOAT32, FLOAT64, SIGNED, UNSIGNED, DType, as_dtype, kind_rank
from unidev._functions.arguments import (
    AnyArray,
    Axes,
    DTypeLike,
    apply,
    as_array,
    as_indices,
    as_number,
    axis_in,
    in_dtype,
    reduce,
    with_64_bits,
)
from unidev._functions.manipulation import reshape

_ACCUMULATORS = {"b": SIGNED[3], "i": SIGNED[3], "u": UNSIGNED[3]}


def _needs_float32(x: UniArray) -> bool:
    """NumPy keeps partial results in a short float, where they stall or overflow. CuPy cannot scan bfloat16."""
    if x.backend == "cupy":
        return x.dtype.kind == "V"
    return x.backend == "numpy" and x._native.itemsize < 4 and kind_rank(x.dtype) == 2


def _accumulate(compute: Callable[[DType], UniArray], x: UniArray, dtype: DTypeLike | None, is_sum: bool) -> UniArray:
    """`compute(accumulator)`. Integers get 64 bits and their own signedness; a device that has only 32 is checked."""
    asked = _ACCUMULATORS.get(x.dtype.kind, x.dtype) if dtype is None else as_dtype(dtype)
    held = x.dtype if asked is x.dtype else held_dtype(asked, x._device)
    if _needs_float32(x) and held == x.dtype:
        return in_dtype(compute(FLOAT32), held)
    if held == asked or kind_rank(held) > 1:
        return compute(held)
    if is_sum and x.dtype.kind in "biu" and x.size << (0 if x.dtype.kind == "b" else 8 * x.dtype.itemsize) < 2**31:
        return compute(held)
    with with_64_bits(x._device):
        return narrowed(compute(asked), held)


def _cumulative(name: str, x: AnyArray, axis: int | None, dtype: DTypeLike | None, include_initial: bool) -> UniArray:
    array = as_array(x)
    if axis is None and array.ndim > 1:
        raise ValueError(f"{name} needs an axis for an array of shape {array.shape}")
    array = array if array.ndim else reshape(array, (1,))
    along = axis_in(axis or 0, array.ndim)
    options = {"axis": along, "include_initial": include_initial}
    return _accumulate(lambda held: apply(name, array, dtype=held, **options), array, dtype, name == "cumulative_sum")


def _moment(name: str, x: AnyArray, axis: Axes | None, keepdims: bool, **options: Any) -> UniArray:
    """Integers go through float64 as in NumPy, and only the result is rounded to the default float."""
    array = as_array(x)
    if _needs_float32(array):
        return in_dtype(reduce(name, in_dtype(array, FLOAT32), axis, keepdims, **options), array.dtype)
    if array.dtype.kind not in "iu" or (dtype := default_dtype(2, array._device)) == FLOAT64:
        return reduce(name, array, axis, keepdims, **options)
    with with_64_bits(array._device):
        return in_dtype(reduce(name, in_dtype(array, FLOAT64), axis, keepdims, **options), dtype)


def _correction(correction: float, ddof: float | None) -> Any:
    if ddof is not None and correction:
        raise ValueError("ddof is another name for correction; pass only one of them")
    return as_number(correction if ddof is None else ddof)


def bincount(x: AnyArray, /, weights: AnyArray | None = None, minlength: int = 0) -> UniArray:
    """How often each of 0, 1, 2 and so on occurs in a vector, or the sum of its `weights`. Not in the standard."""
    array = as_array(x)
    bins = array if array.dtype.kind == "b" else as_indices(array, "bincount")
    if bins.ndim != 1 or (weights is not None and as_array(weights).shape != bins.shape):
        raise ValueError(f"bincount needs a vector, and weights of the same shape; the array's shape is {bins.shape}")
    if minlength < 0:
        raise ValueError(f"minlength cannot be negative, as {minlength} is")
    return apply("bincount", bins, weights, minlength=operator.index(minlength))


def cumulative_prod(
    x: AnyArray, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> UniArray:
    """The running product along `axis`, after a leading 1 if `include_initial`."""
    return _cumulative("cumulative_prod", x, axis, dtype, include_initial)


def cumulative_sum(
    x: AnyArray, /, *, axis: int | None = None, dtype: DTypeLike | None = None, include_initial: bool = False
) -> UniArray:
    """The running sum along `axis`, after a leading 0 if `include_initial`."""
    return _cumulative("cumulative_sum", x, axis, dtype, include_initial)


def max(x: AnyArray, /, *, axis: Axes | None = None, keepdims: bool = False) -> UniArray:
    """The largest element, or NaN if there is one."""
    return reduce("max", x, axis, keepdims)


def mean(x: AnyArray, /, *, axis: Axes | None = None, keepdims: bool = False) -> UniArray:
    """The arithmetic mean."""
    return _moment("mean", x, axis, keepdims)


def min(x: AnyArray, /, *, axis: Axes | None = None, keepdims: bool = False) -> UniArray:
    """The smallest element, or NaN if there is one."""
    return reduce("min", x, axis, keepdims)


def prod(
    x: AnyArray, /, *, axis: Axes | None = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> UniArray:
    """The product, computed in `dtype`. By default narrow integers are widened."""
    array = as_array(x)
    return _accumulate(lambda held: reduce("prod", array, axis, keepdims, dtype=held), array, dtype, False)


def std(
    x: AnyArray,
    /,
    *,
    axis: Axes | None = None,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float | None = None,
) -> UniArray:
    """The standard deviation: the square root of `var`."""
    return _moment("std", x, axis, keepdims, correction=_correction(correction, ddof))


def sum(
    x: AnyArray, /, *, axis: Axes | None = None, dtype: DTypeLike | None = None, keepdims: bool = False
) -> UniArray:
    """The sum, computed in `dtype`. By default narrow integers are widened."""
    array = as_array(x)
    return _accumulate(lambda held: reduce("sum", array, axis, keepdims, dtype=held), array, dtype, True)


def var(
    x: AnyArray,
    /,
    *,
    axis: Axes | None = None,
    correction: float = 0.0,
    keepdims: bool = False,
    ddof: float | None = None,
) -> UniArray:
    """The variance, whose divisor is the number of elements less `correction`, which NumPy calls `ddof`."""
    return _moment("var", x, axis, keepdims, correction=_correction(correction, ddof))
