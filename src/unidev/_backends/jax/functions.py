"""Functions that stand in for those of `jax.numpy`, where it departs from the standard or from NumPy."""

import functools
import importlib
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from unidev._backends.jax.linalg import LINALG
from unidev._backends.jax.memory import BACKEND
from unidev._backends.jax.promotion import (
    SMALL_INTEGERS,
    comparing,
    compiled_for_arrays,
    default_dtype,
    overflowed,
    promote_types,
    promoted,
    promoting,
)
from unidev._backends.protocol.scalars import (
    COMPARISONS,
    at_first_nan,
    clip_with,
    compare_beyond_range,
    fits,
    is_small_whole,
)
from unidev._core.dtypes import BOOL, FLOAT64, DType, kind_rank

_Function = Callable[..., Any]
_ARITHMETIC = """
    add subtract multiply floor_divide remainder maximum minimum
    bitwise_and bitwise_or bitwise_xor bitwise_left_shift bitwise_right_shift
""".split()
_FLOATING = "atan2 copysign divide hypot logaddexp nextafter".split()


def _binary(name: str, function: _Function, promote: _Function = promoting) -> _Function:
    if isinstance(function, jnp.ufunc):  # Its own call goes through layers of Python first.
        function = jax.jit(function, inline=True)
    general, array_type = promote(function), BACKEND.array_type
    of_arrays = compiled_for_arrays(general)

    def binary(x1: Any, x2: Any) -> Any:
        """Hot path."""
        if type(x1) is array_type is type(x2):
            return of_arrays(x1, x2)
        scalar, array = (x1, x2) if hasattr(x2, "dtype") else (x2, x1)
        if type(scalar) is float and (name not in COMPARISONS or getattr(array, "dtype", FLOAT64).kind == "f"):
            return function(x1, x2)
        if type(scalar) is int and scalar in SMALL_INTEGERS:
            return function(x1, x2)
        if name in COMPARISONS and not fits(scalar, getattr(array, "dtype", BOOL)):
            return jnp.full_like(array, compare_beyond_range(name, x1, x2), BOOL)
        return general(x1, x2)

    return binary


def _power(x1: Any, x2: Any) -> Any:
    if isinstance(x2, jax.Array) and x2.dtype.kind in "iu" and kind_rank(jnp.result_type(x1, x2)) == 1:
        return _integer_power(x1, x2)
    if is_small_whole(x2) and jnp.iscomplexobj(x1):  # With a float, JAX would go through the logarithm.
        x2 = int(x2)
    return jnp.power(x1, x2)


@functools.partial(jax.jit, inline=True)
def _integer_power(x1: Any, x2: Any) -> Any:
    """JAX reads only an exponent's lowest six bits."""
    base, exponent = (jnp.asarray(x, jnp.result_type(x1, x2)) for x in (x1, x2))
    result = jnp.ones_like(base)
    for bit in range(8 * exponent.dtype.itemsize):
        result = jnp.where((exponent >> bit) & 1, result * base, result)
        base = jnp.square(base)
    return result


def _fresh(function: _Function) -> _Function:
    """JAX hands an operand back where it has nothing to do, but that may be memory which another framework shares."""

    def fresh(x: Any) -> Any:
        result = function(x)
        return BACKEND.copy(x, x.dtype, BACKEND.default_device()) if result is x else result

    return fresh


def _creation(function: _Function) -> _Function:
    """An array on the default device stays uncommitted, so that it can join traced and sharded arrays."""

    def create(*arguments: Any, device: Any, **options: Any) -> Any:
        if device is None or device == BACKEND.default_device().native_device:
            return function(*arguments, **options)
        with jax.default_device(device):
            return jax.device_put(function(*arguments, **options), device)

    return create


def _full(shape: tuple[int, ...], value: Any, dtype: DType) -> Any:
    with np.errstate(over="ignore"):
        return jnp.full(shape, dtype.type(value), dtype)


def _arange(start: int, stop: int, step: int, dtype: DType) -> Any:
    if start == 0 and step == 1:
        return jnp.arange(stop, dtype=dtype)
    return jnp.asarray(np.arange(start, stop, step, dtype=dtype))


def _indices(function: _Function) -> _Function:
    return lambda *operands, **options: function(*operands, **options).astype(default_dtype(1))


def _counting(function: _Function) -> _Function:
    """For a function whose results are positions or counts along `axis`, or else in the whole array."""

    def counting(x: Any, *operands: Any, **options: Any) -> Any:
        length = x.size if options.get("axis") is None else x.shape[options["axis"]]
        if length >= 2**31 and not jax.enable_x64.value:
            raise OverflowError(
                f"positions among {length} elements need int64, which JAX lacks while x64 is off; "
                "turn it on with jax.config.update('jax_enable_x64', True)"
            )
        return function(x, *operands, **options)

    return counting


def _gathering(function: _Function) -> _Function:
    # A narrow dtype would overflow where JAX adds the length to a negative index.
    return _counting(lambda x, indices, axis: function(x, indices.astype(default_dtype(1)), axis=axis))


def _of_truths(function: _Function) -> _Function:
    # JAX would look only at the real parts.
    return lambda x, **options: function(x != 0 if x.dtype.kind == "c" else x, **options)


def _keeping_nan(function: _Function) -> _Function:
    """On the CPU, XLA's reductions of many elements skip NaN."""

    def extreme(x: Any, axis: tuple[int, ...] | None, keepdims: bool) -> Any:
        result = function(x, axis=axis, keepdims=keepdims)
        if kind_rank(x.dtype) != 2:
            return result
        return jnp.where(jnp.any(jnp.isnan(x), axis=axis, keepdims=keepdims), math.nan, result)

    compiled: _Function = jax.jit(extreme, static_argnames=("axis", "keepdims"), inline=True)
    return compiled


def _repeat(x: Any, repeats: Any, axis: int) -> Any:
    if not isinstance(repeats, int):
        repeats = np.asarray(repeats, default_dtype(1))  # JAX would add them up in their own dtype.
    return jnp.repeat(x, repeats, axis)


def _bincount(x: Any, weights: Any, minlength: int) -> Any:
    if x.size and x.min() < 0:
        raise ValueError("bincount cannot count negative values")
    bins, dtype = x.astype(default_dtype(1)), default_dtype(2)
    if weights is None or isinstance(weights, jax.core.Tracer):
        return jnp.bincount(bins, None if weights is None else weights.astype(dtype), minlength)
    with jax.enable_x64(True):  # The weights are added one by one, which in float32 soon goes astray.
        return jnp.bincount(bins, weights.astype(FLOAT64), minlength).astype(dtype)


def _special_module(name: str) -> Any:
    return jnp if name in ("cbrt", "exp2", "sinc") else importlib.import_module("jax.scipy.special")


def _has_special(name: str) -> bool:
    # The `yn` of newer releases takes no array of orders.
    return name == "psi" or (name != "yn" and hasattr(_special_module(name), name))


def _special(name: str, *operands: Any) -> Any:
    counts = {"polygamma": 0, "multigammaln": 1}.get(name)
    dtype = jnp.result_type(*promoted([operand for at, operand in enumerate(operands) if at != counts], True), float)
    values = [operand if at == counts else jnp.asarray(operand, dtype) for at, operand in enumerate(operands)]
    return getattr(_special_module(name), "digamma" if name == "psi" else name)(*values)


_BINARY = {
    **{name: _binary(name, getattr(jnp, name)) for name in _ARITHMETIC},
    **{name: _binary(name, getattr(jnp, name), functools.partial(promoting, floating=True)) for name in _FLOATING},
    **{name: _binary(name, getattr(jnp, name), comparing) for name in COMPARISONS},
    "pow": _binary("pow", _power),
}
_compiled_search = functools.partial(jax.jit, static_argnames=("axis", "keepdims"), inline=True)
_SEARCHES = "nonzero unique_all unique_counts unique_inverse unique_values".split()

OVERRIDES: dict[str, _Function] = {
    **_BINARY,
    **LINALG,
    **{name: _fresh(getattr(jnp, name)) for name in "abs ceil conj floor positive round trunc".split()},
    **{name: _creation(getattr(jnp, name)) for name in "empty eye ones zeros".split()},
    **{name: _counting(getattr(jnp, name)) for name in _SEARCHES},
    **{name: _counting(_compiled_search(at_first_nan(jnp, name))) for name in ("argmax", "argmin")},
    "default_dtype": default_dtype,
    "promote_types": promote_types,
    "overflowed": overflowed,
    "with_64_bits": lambda: jax.enable_x64(True),
    "sign": jax.jit(lambda x: jnp.where(x == 0, 0, jnp.sign(x)), inline=True),  # JAX keeps the sign of a zero.
    "clip": clip_with(_BINARY["maximum"], _BINARY["minimum"]),
    "where": lambda condition, x1, x2: jnp.where(condition, *promoted((x1, x2))),
    "concat": lambda arrays, axis: jnp.concat(promoted(arrays), axis=axis),
    "stack": lambda arrays, axis: jnp.stack(promoted(arrays), axis=axis),
    "arange": _creation(_arange),
    "full": _creation(_full),
    "all": _of_truths(jnp.all),
    "any": _of_truths(jnp.any),
    "max": _keeping_nan(jnp.max),
    "min": _keeping_nan(jnp.min),
    "argsort": _counting(_indices(jnp.argsort)),
    "isin": comparing(jnp.isin),
    "searchsorted": _counting(_indices(comparing(jnp.searchsorted))),
    "repeat": _repeat,
    "take": _gathering(jnp.take),
    "take_along_axis": _gathering(jnp.take_along_axis),
    "bincount": _counting(_bincount),
    "has_special": _has_special,
    "special": _special,
}
