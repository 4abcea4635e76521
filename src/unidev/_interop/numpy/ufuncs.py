"""NumPy's ufuncs, their options and their methods."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from unidev import _functions as xp
from unidev._array import dispatch
from unidev._array.array import UniArray
from unidev._array.conversion import asarray
from unidev._array.operands import PYTHON_SCALARS, is_scalar
from unidev._core.dtypes import BOOL, FLOAT64, SIGNED, kind_rank
from unidev._functions.arguments import axes_in, axis_in, with_64_bits
from unidev._functions.scatter import scatter
from unidev._interop.numpy.arguments import (
    IMPLEMENTATIONS,
    UnsupportedCallError,
    arrays,
    as_mask,
    cast,
    counting,
    deliver,
    flat,
    floating,
    inexact,
    placed,
    values_for,
    writable,
)
from unidev._interop.numpy.recipes import as_wide_as_asked, leader, mapped, read_only, wrapped_in

_Function = Callable[..., Any]


def _in_numpys_dtypes(ufunc: np.ufunc, compute: _Function) -> _Function:
    """`compute` gets arrays of the dtypes that NumPy's loop takes, and its results get those that the loop gives."""

    def call(*inputs: Any) -> Any:
        like = leader([x if is_scalar(x) else asarray(x) for x in inputs], {})
        with with_64_bits(like._device):
            given = [placed(x, like) for x in inputs]
            kinds = [
                type(x) if type(x) in PYTHON_SCALARS - {bool} else y.dtype for x, y in zip(inputs, given, strict=True)
            ]
            dtypes = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout))
            given = [
                placed(dtype.type(x), like) if is_scalar(x) else cast(y, dtype)
                for x, y, dtype in zip(inputs, given, dtypes, strict=False)
            ]
            computed = compute(*given)
            results = tuple(map(cast, computed if ufunc.nout > 1 else [computed], dtypes[ufunc.nin :]))
        return mapped(lambda x: cast(x, x.dtype), results if ufunc.nout > 1 else results[0])

    return call


def _backends_own(name: str, *inputs: UniArray) -> Any:
    return dispatch.call(name, inputs)


def _cube_root(x: UniArray) -> UniArray:
    root = xp.copysign(abs(cast(x, FLOAT64)) ** (1 / 3), x)
    # One step of Newton's method makes up for the rounding of 1/3.
    return xp.where(xp.isfinite(x) & (x != 0), root - (root - x / (root * root)) / 3, x)


def _spacing(x: UniArray) -> UniArray:
    away = xp.where((x < 0) & (x.dtype.itemsize > 2), -math.inf, xp.full_like(x, math.inf))  # As NumPy's halves go.
    step = xp.nextafter(x, away) - x
    # XLA takes the smallest numbers for zero in arithmetic.
    return xp.where(x == 0, xp.nextafter(xp.zeros_like(x), away), step)


def _ldexp(x: UniArray, exponent: UniArray) -> UniArray:
    """In three steps, since the power alone may overflow."""
    whole = xp.clip(cast(exponent, SIGNED[3]), -3000, 3000)
    wide, third = cast(x, FLOAT64), whole // 3
    power, rest = (2.0 ** cast(part, FLOAT64) for part in (third, whole - 2 * third))
    return wide * power * power * rest


def _gcd(x: UniArray, y: UniArray) -> Any:
    """JAX's never ends on the lowest integer. Half of that has the same divisors, but for itself."""
    if x.dtype.kind == "u":
        return _backends_own("gcd", x, y)
    lowest = xp.iinfo(x).min
    divisor = _backends_own("gcd", *[xp.where(each == lowest, lowest // 2, each) for each in (x, y)])
    return xp.where(x | y == lowest, lowest, divisor)


def _fmod(x: UniArray, y: UniArray) -> Any:
    """CuPy's takes integers through float64, which rounds the large ones."""
    if kind_rank(x.dtype) > 1:
        return _backends_own("fmod", x, y)
    rest = x % xp.where(y == 0, 1, y)
    return rest if x.dtype.kind == "u" else xp.where((rest != 0) & ((x < 0) != (y < 0)), rest - y, rest)


@np.errstate(all="ignore")
def _divmod(x: UniArray, y: UniArray) -> Any:
    """An integer over 0 gives 0, whatever the backend makes of it. Floats go by `fmod`, as CuPy's `%` is not exact."""
    if kind_rank(x.dtype) < 2:
        divisor = xp.where(y == 0, 1, y)
        return xp.where(y == 0, 0, x // divisor), x % divisor
    rest = _fmod(x, y)
    overshoots = (rest != 0) & ((rest < 0) != (y < 0))
    quotient = xp.round((x - rest) / y) - cast(overshoots, x.dtype)
    return xp.where(y == 0, x / y, xp.copysign(quotient, x / y)), xp.copysign(xp.where(overshoots, rest + y, rest), y)


# NumPy has each of the standard's elementwise functions under the standard's name too, and most are ufuncs.
UFUNCS: dict[np.ufunc, _Function] = {
    ufunc: getattr(xp, name) for name in xp.__all__ if isinstance(ufunc := getattr(np, name, None), np.ufunc)
}
UFUNCS[np.rint] = lambda x: xp.round(inexact(asarray(x)))
UFUNCS[np.fabs] = lambda x: xp.abs(inexact(asarray(x)))
UFUNCS[np.fmax] = lambda x, y: xp.where((x >= y) | (y != y), x, y)
UFUNCS[np.fmin] = lambda x, y: xp.where((x <= y) | (y != y), x, y)
UFUNCS[np.deg2rad] = UFUNCS[np.radians] = lambda x: floating(x) * (np.pi / 180)
UFUNCS[np.rad2deg] = UFUNCS[np.degrees] = lambda x: floating(x) * (180 / np.pi)
_BEYOND_THE_STANDARD: dict[str, _Function] = {
    **{name: functools.partial(_backends_own, name) for name in ("exp2", "logaddexp2")},
    "cbrt": _cube_root,
    "divmod": _divmod,
    "float_power": xp.pow,
    "fmod": _fmod,
    "frexp": lambda x: dispatch.run(lambda device, native: tuple(device.ops["frexp"](native)), (x,)),
    "gcd": _gcd,
    "lcm": lambda x, y: abs(x // xp.where(y == 0, 1, _gcd(x, y))) * abs(y),
    "heaviside": lambda x, at_zero: xp.where(x == 0, at_zero, xp.where(x < 0, 0, xp.sign(x))),
    "ldexp": _ldexp,
    "modf": lambda x: (xp.copysign(xp.where(xp.isinf(x), 0, x - xp.trunc(x)), x), xp.trunc(x)),
    "spacing": _spacing,
}
UFUNCS |= {getattr(np, name): _in_numpys_dtypes(getattr(np, name), f) for name, f in _BEYOND_THE_STANDARD.items()}

_REDUCTIONS: dict[np.ufunc, _Function] = {
    np.add: np.sum,
    np.multiply: np.prod,
    np.minimum: np.min,
    np.maximum: np.max,
    np.logical_and: np.all,
    np.logical_or: np.any,
}
_SCANS: dict[np.ufunc, _Function] = {np.add: np.cumsum, np.multiply: np.cumprod}
# These may be applied in any grouping, so that a line of n elements takes log n steps.
_ASSOCIATIVE = {np.minimum, np.maximum, np.fmin, np.fmax, np.logaddexp, np.bitwise_and, np.bitwise_or, np.bitwise_xor}
_ASSOCIATIVE |= {np.logical_and, np.logical_or, np.logical_xor}
_SCATTERS: dict[np.ufunc, Any] = {
    np.add: "add",
    np.subtract: "add",
    np.multiply: "multiply",
    np.minimum: "min",
    np.maximum: "max",
}


@as_wide_as_asked
def call(ufunc: np.ufunc, *inputs: Any, out: Any = None, dtype: Any = None, where: Any = True, **options: Any) -> Any:
    casting = options.pop("casting", "same_kind")
    compute = functools.partial(xp.vecdot, axis=options.pop("axis", -1)) if ufunc is np.vecdot else UFUNCS[ufunc]
    for name in options.keys() - {"order", "subok"}:
        raise UnsupportedCallError(f"the ufunc {ufunc.__name__} with {name}=")
    if all(map(is_scalar, inputs)):
        inputs = (asarray(inputs[0], device=leader((out, where), {}).device), *inputs[1:])
    if dtype is not None or casting != "same_kind":
        inputs = _for_the_loop(ufunc, inputs, dtype, casting)
    if where is True:
        mask, result = None, compute(*inputs)
    else:
        # What is left out must not divide by zero, nor put NaN in a gradient.
        mask = as_mask(where, leader((out, where, inputs), {}))
        inputs = tuple(x if is_scalar(x) else xp.where(mask, x, True) for x in inputs)
        with np.errstate(all="ignore"):
            result = compute(*inputs)
    if ufunc.nout > 1:
        return tuple(deliver(x, each, casting, mask) for x, each in zip(result, out or (None, None), strict=True))
    return deliver(cast(result, dtype), out, casting, mask)


def _for_the_loop(ufunc: np.ufunc, inputs: Any, dtype: Any, casting: Any) -> tuple[Any, ...]:
    """The inputs as NumPy casts them for a result of `dtype`. Raises where `casting` forbids that."""
    given = [x if is_scalar(x) else asarray(x) for x in inputs]
    asked = None if dtype is None else _numpys(np.dtype(dtype))
    kinds = [type(x) if type(x) in PYTHON_SCALARS - {bool} else _numpys(np.result_type(x)) for x in given]
    signature = (None,) * ufunc.nin + (asked,) * ufunc.nout
    loop = ufunc.resolve_dtypes((*kinds, *[None] * ufunc.nout), signature=signature, casting=casting)

    def fitted(x: Any, needed: Any) -> Any:
        # A predicate's dtype is only that of its result.
        if asked is None or asked == BOOL != needed:
            return x
        needed = np.dtype(dtype) if needed == asked else needed
        if is_scalar(x):
            return x if kind_rank(needed) > 1 and type(x) in (int, float) else needed.type(x).item()
        return cast(x, needed)

    return tuple(map(fitted, given, loop))


def _numpys(dtype: Any) -> Any:
    """NumPy has few loops for the floats of ml_dtypes, so its own narrowest stands in."""
    return np.dtype(np.float16) if kind_rank(dtype) == 2 and not issubclass(dtype.type, np.floating) else dtype


@as_wide_as_asked
def outer(ufunc: np.ufunc, a: Any, b: Any, **options: Any) -> Any:
    x, y = arrays(a, b)
    return call(ufunc, xp.reshape(x, x.shape + (1,) * y.ndim), y, **options)


def _line_first(ufunc: np.ufunc, array: Any, axes: tuple[int, ...], dtype: Any) -> UniArray:
    x = cast(array, dtype)
    if ufunc.__name__.startswith("logical"):
        x = cast(x, BOOL)
    x = xp.moveaxis(floating(x) if ufunc is np.logaddexp else x, axes, tuple(range(len(axes))))
    return xp.reshape(x, (math.prod(x.shape[: len(axes)]), *x.shape[len(axes) :]), copy=True)


def reduce(ufunc: np.ufunc, array: Any, *, axis: Any = 0, dtype: Any = None, out: Any = None, **options: Any) -> Any:
    axis = None if axis == 0 and not array.ndim else axis
    if ufunc in _REDUCTIONS:
        if ufunc in _SCANS:
            return IMPLEMENTATIONS[_REDUCTIONS[ufunc]](array, axis, dtype, out, **options)
        return IMPLEMENTATIONS[_REDUCTIONS[ufunc]](cast(array, dtype), axis, out, **options)
    axes, keepdims = axes_in(axis, array.ndim), options.pop("keepdims", False)
    x = _line_first(ufunc, array, axes, dtype)
    if options or not len(x):
        raise UnsupportedCallError(f"{ufunc.__name__}.reduce " + (f"with {min(options)}=" if options else "of nothing"))
    while half := len(x) // 2:
        x = xp.concat([UFUNCS[ufunc](x[:half], x[half : 2 * half]), x[2 * half :]])
    return deliver(xp.expand_dims(x[0], axis=axes) if keepdims else x[0], out)


def accumulate(ufunc: np.ufunc, array: Any, *, axis: int = 0, dtype: Any = None, out: Any = None) -> Any:
    along = axis_in(axis, array.ndim)
    if ufunc in _SCANS:
        return IMPLEMENTATIONS[_SCANS[ufunc]](array, along, dtype, out)
    x, step = _line_first(ufunc, array, (along,), dtype), 1
    while step < len(x):
        x, step = xp.concat([x[:step], UFUNCS[ufunc](x[:-step], x[step:])]), 2 * step
    return deliver(xp.moveaxis(x, 0, along), out)


def at(ufunc: np.ufunc, a: Any, indices: Any, b: Any) -> None:
    target = writable(a)
    if target.backend == "numpy" and all(x.backend == "numpy" for x in wrapped_in((indices, b))):
        key, operand = mapped(read_only, (indices, b))
        dispatch.write_memory(target, (), lambda device, native: ufunc.at(native, key, operand))
        return
    positions: Any = xp.zeros_like(target[indices], dtype=counting(0, target).dtype)
    for axis, length in enumerate(target.shape):
        line = xp.reshape(counting(length, target), (length, *[1] * (target.ndim - 1 - axis)))
        positions = positions * length + xp.broadcast_to(line, target.shape)[indices]
    values = flat(xp.broadcast_to(_operand_for(ufunc, target, b), positions.shape))
    target[...] = xp.reshape(scatter(flat(target), flat(positions), values, reduce=_SCATTERS[ufunc]), target.shape)


def _operand_for(ufunc: np.ufunc, target: UniArray, b: Any) -> UniArray:
    with with_64_bits(target._device):
        values = placed(b, target)
        is_lossy = ufunc in (np.minimum, np.maximum) and not is_scalar(b) and target.dtype.kind in "iu"
        if kind_rank(values.dtype) > kind_rank(target.dtype) or (is_lossy and _exceeds(values, target.dtype)):
            raise UnsupportedCallError(f"{ufunc.__name__}.at with values that an array of {target.dtype} cannot hold")
    return -values_for(target, b) if ufunc is np.subtract else values_for(target, b)


def _exceeds(values: UniArray, dtype: Any) -> bool:
    return not np.can_cast(values.dtype, dtype) and bool(xp.any(cast(values, dtype) != values))


# Each method, and the ufuncs that have it.
METHODS: dict[str, tuple[_Function, Any]] = {
    "__call__": (call, UFUNCS),
    "outer": (outer, {ufunc for ufunc in UFUNCS if ufunc.nin == 2 and ufunc.signature is None}),
    "reduce": (reduce, {*_REDUCTIONS, *_ASSOCIATIVE}),
    "accumulate": (accumulate, {*_SCANS, *_ASSOCIATIVE}),
    "at": (at, _SCATTERS),
}
