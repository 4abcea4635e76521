"""The standard's promotion on JAX, which would let a weakly typed array yield and wrap uint32 around."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unidev._backends.protocol.scalars import require_fit, scalar_rank
from unidev._core.dtypes import BOOL, COMPLEX, FLOAT32, FLOAT64, SIGNED, DType, kind_rank, promote

_Function = Callable[..., Any]
_DEFAULTS = {False: (BOOL, SIGNED[2], FLOAT32, COMPLEX[0]), True: (BOOL, SIGNED[3], FLOAT64, COMPLEX[1])}
# Every dtype holds these.
SMALL_INTEGERS = range(128)


def default_dtype(rank: int) -> DType:
    return _DEFAULTS[bool(jax.enable_x64.value)][rank]


def _is_scalar(x: Any) -> bool:
    """A Python number, or the tracer that `jit` or a loop makes of one."""
    return not hasattr(x, "dtype") or (isinstance(x, jax.core.Tracer) and x.weak_type and not x.ndim)


def promote_types(first: DType, second: DType) -> DType:
    if kind_rank(first) == 1 and promote(first, second) == SIGNED[3] and not jax.enable_x64.value:
        raise TypeError(
            f"{first} and {second} promote to int64, which JAX lacks while x64 is off; cast one with astype, "
            "or turn x64 on with jax.config.update('jax_enable_x64', True)"
        )
    dtype: DType = jnp.result_type(first, second)
    return dtype


def promoted(operands: Sequence[Any], floating: bool = False) -> Sequence[Any]:
    """The operands with the arrays in their common dtype, and with Python's integers in a form that it holds."""
    dtypes = {x.dtype for x in operands if not _is_scalar(x)}
    if not dtypes:
        return operands
    ordered = sorted(dtypes, key=kind_rank, reverse=True)
    if floating and len(ordered) > 1 and kind_rank(ordered[0]) < 2:
        ordered.insert(0, default_dtype(2))
    dtype = functools.reduce(promote_types, ordered)
    as_floats = floating or kind_rank(dtype) > 1
    return [
        _typed(x, dtype, as_floats) if type(x) is int else x if len(dtypes) == 1 or _is_scalar(x) else x.astype(dtype)
        for x in operands
    ]


def _typed(number: int, dtype: DType, as_float: bool) -> Any:
    """JAX would wrap a Python integer around, or refuse it for its default type."""
    if number in SMALL_INTEGERS or (dtype == BOOL and not as_float):
        return number
    if as_float:
        return float(number)
    require_fit(number, dtype)
    return dtype.type(number)


def promoting(function: _Function, floating: bool = False) -> _Function:
    """For a function of two operands."""
    return lambda x1, x2, **options: function(*promoted((x1, x2), floating), **options)


def comparing(function: _Function) -> _Function:
    """Like `promoting`, for a function that only compares. It is free to do that in 64 bits, as NumPy does."""

    def compare(x1: Any, x2: Any, **options: Any) -> Any:
        integers = {x.dtype for x in (x1, x2) if not _is_scalar(x) and kind_rank(x.dtype) == 1}
        rank = max(kind_rank(x.dtype) if hasattr(x, "dtype") else scalar_rank(x) for x in (x1, x2))
        if len(integers) < 2 and not (integers and rank > 1):
            return function(*promoted((x1, x2)), **options)
        with jax.enable_x64(True):
            wide = default_dtype(rank) if rank > 1 else np.result_type(*integers)
            return function(*(jnp.asarray(jax.lax.stop_gradient(x), wide) for x in (x1, x2)), **options)

    return compare


def compiled_for_arrays(function: _Function) -> _Function:
    """For two arrays that are no tracers. They are promoted once for each pair of dtypes, as this is traced."""
    # A cast ends weak typing, by which a 0-dimensional one would pass for a Python number here.
    compiled: _Function = jax.jit(lambda x1, x2: function(x1.astype(x1.dtype), x2.astype(x2.dtype)), inline=True)
    return compiled


@functools.partial(jax.jit, static_argnums=0)
def overflowed(function: _Function, result: Any, x1: Any, x2: Any) -> Any:
    """Whether `function` gives in 64 bits what the 32 of `result` cannot hold. One kernel, so it takes no memory."""
    with jax.numpy_dtype_promotion("standard"):
        wide = function(x1, x2)
        return jnp.any(wide != result if kind_rank(result.dtype) == 1 else jnp.isfinite(wide) & ~jnp.isfinite(result))
