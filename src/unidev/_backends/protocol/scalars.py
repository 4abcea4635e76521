"""Python scalars as operands, for the backends that would silently wrap an integer around."""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from unidev._core.dtypes import SIGNED, UNSIGNED, DType

INTEGER_RANGES = {
    **{dtype: (-(1 << 8 * dtype.itemsize - 1), (1 << 8 * dtype.itemsize - 1) - 1) for dtype in SIGNED},
    **{dtype: (0, (1 << 8 * dtype.itemsize) - 1) for dtype in UNSIGNED},
}
_HELD_BY_ALL = 60_000
COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def scalar_rank(scalar: Any) -> int:
    """The `kind_rank` of a Python scalar."""
    return 0 if isinstance(scalar, bool) else 1 if isinstance(scalar, int) else 2 if isinstance(scalar, float) else 3


def fits(scalar: Any, dtype: DType) -> bool:
    """False only for a Python integer outside the range of an integer dtype."""
    limits = INTEGER_RANGES.get(dtype)
    return limits is None or not isinstance(scalar, int) or limits[0] <= scalar <= limits[1]


def require_fit(scalar: Any, dtype: DType, remedy: str = "use a wider dtype") -> None:
    if not fits(scalar, dtype):
        raise OverflowError(f"the Python integer {scalar} is out of bounds for {dtype}; {remedy}")


def require_finite(scalar: complex, dtype: DType, remedy: str) -> None:
    """Raises if a finite number would round to infinity in a floating dtype."""
    for part in (scalar.real, scalar.imag):
        if _HELD_BY_ALL < abs(part) < math.inf:
            with np.errstate(over="ignore"):
                if np.isinf(dtype.type(part)):
                    raise OverflowError(f"the number {scalar} is beyond the range of {dtype}; {remedy}")


def compare_beyond_range(name: str, x1: Any, x2: Any) -> bool:
    """Compares an array with an integer that its dtype cannot hold: every element fares as 0 does."""
    return bool(COMPARISONS[name](x1 if isinstance(x1, int) else 0, x2 if isinstance(x2, int) else 0))


def clip_with(maximum: Callable[..., Any], minimum: Callable[..., Any]) -> Callable[..., Any]:
    """A `clip` that treats its bounds, scalar or NaN, as these two functions do."""

    def clip(x: Any, low: Any, high: Any) -> Any:
        x = x if low is None else maximum(x, low)
        return x if high is None else minimum(x, high)

    return clip


def at_first_nan(xp: Any, name: str) -> Callable[..., Any]:
    """`argmax` or `argmin`, for a framework that gives the position of any of several NaNs on a GPU."""

    def position(x: Any, axis: int | None = None, keepdims: bool = False) -> Any:
        found = getattr(x, name)(axis=axis, keepdims=keepdims)
        if x.dtype.kind in "biu":
            return found
        nans = xp.isnan(x)
        return xp.where(nans.any(axis=axis, keepdims=keepdims), nans.argmax(axis=axis, keepdims=keepdims), found)

    return position


def is_small_whole(exponent: Any) -> bool:
    """Whether NumPy raises a complex number to this power by multiplying, which keeps zero parts exact."""
    return type(exponent) in (int, float) and abs(exponent) < 100 and exponent == int(exponent)
