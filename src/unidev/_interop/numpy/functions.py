"""NumPy's functions other than ufuncs and reductions. Parameters have NumPy's names, since callers use them."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unidev import _functions as xp
from unidev._array import views
from unidev._array.array import UniArray
from unidev._array.conversion import asarray
from unidev._array.operands import PYTHON_SCALARS, choose_device, is_operand, is_scalar
from unidev._core.dtypes import kind_rank
from unidev._functions.arguments import as_integers, axis_in, require_choice, result_type_at, together, with_64_bits
from unidev._interop.numpy.arguments import (
    UnsupportedCallError,
    arrays,
    at_least,
    cast,
    deliver,
    flat,
    floating,
    implements,
    operands,
    promoted,
)
from unidev._interop.numpy.recipes import as_wide_as_asked, follow, wrapped_in

# What is known without looking at the values

implements(np.shape)(lambda a: a.shape)
implements(np.ndim)(lambda a: a.ndim)
implements(np.size)(lambda a, axis=None: a.size if axis is None else math.prod(a.shape[at] for at in as_integers(axis)))
implements(np.iscomplexobj)(lambda x: x.dtype.kind == "c")
implements(np.isrealobj)(lambda x: x.dtype.kind != "c")
implements(np.result_type)(lambda *items: np.result_type(*map(_dtype_if_array, items)))


def _dtype_if_array(item: Any) -> Any:
    return asarray(item).dtype if is_operand(item) and not is_scalar(item) else item


# Making arrays


def _like(create: Callable[..., UniArray]) -> Callable[..., UniArray]:
    def like(a: UniArray, dtype: Any = None, order: Any = "K", subok: bool = True, shape: Any = None) -> UniArray:
        return create(a.shape if shape is None else shape, dtype=a.dtype if dtype is None else dtype, device=a.device)

    return like


implements(np.empty_like)(_like(xp.empty))
implements(np.zeros_like)(_like(xp.zeros))
implements(np.ones_like)(_like(xp.ones))


@implements(np.full_like)
def full_like(a: UniArray, fill_value: Any, *args: Any, **kwargs: Any) -> UniArray:
    return _like(functools.partial(xp.full, fill_value=fill_value))(a, *args, **kwargs)


@implements(np.copy)
def copy(a: UniArray, order: Any = "K", subok: bool = False) -> UniArray:
    return asarray(a, copy=True)


implements(np.astype)(xp.astype)


# Shapes


@implements(np.reshape)
def reshape(a: UniArray, shape: Any, order: Any = "C", *, copy: bool | None = None) -> UniArray:
    if order == "F":
        return xp.reshape(a.T, as_integers(shape)[::-1], copy=copy).T
    if order not in ("C", None):
        raise UnsupportedCallError(f"order={order!r}, since each backend has layouts of its own")
    return xp.reshape(a, shape, copy=copy)


implements(np.ravel)(lambda a, order="C": reshape(a, -1, order))
implements(np.transpose)(xp.transpose)
implements(np.moveaxis)(lambda a, source, destination: xp.moveaxis(a, source, destination))
implements(np.expand_dims)(xp.expand_dims)
implements(np.broadcast_to)(lambda array, shape, subok=False: xp.broadcast_to(array, shape))
implements(np.flip)(lambda m, axis=None: xp.flip(m, axis=axis))
implements(np.roll)(lambda a, shift, axis=None: xp.roll(a, shift, axis=axis))
implements(np.tile)(lambda A, reps: xp.tile(A, as_integers(reps)))
implements(np.repeat)(lambda a, repeats, axis=None: xp.repeat(*operands(a, repeats), axis=axis))
implements(np.tril)(lambda m, k=0: xp.tril(xp.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m, k=k))
implements(np.triu)(lambda m, k=0: xp.triu(xp.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m, k=k))


@implements(np.broadcast_arrays)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    """Only the shapes meet, so each argument stays what it is. Matplotlib passes None and strings among them."""
    given = [asarray(x) if list(wrapped_in(x)) else x for x in args]
    shape = np.broadcast_shapes(*map(np.shape, given))
    return tuple(np.broadcast_to(x, shape) for x in given)


@implements(np.swapaxes)
def swapaxes(a: UniArray, axis1: int, axis2: int) -> UniArray:
    first, second = np.lib.array_utils.normalize_axis_tuple((axis1, axis2), a.ndim, allow_duplicate=True)
    return xp.permute_dims(a, tuple({first: second, second: first}.get(at, at) for at in range(a.ndim)))


@implements(np.squeeze)
def squeeze(a: UniArray, axis: Any = None) -> UniArray:
    return xp.squeeze(a, axis=tuple(at for at, n in enumerate(a.shape) if n == 1) if axis is None else axis)


def _each(function: Callable[[UniArray], UniArray], *items: Any) -> Any:
    results = tuple(map(function, arrays(*items)))
    return results[0] if len(results) == 1 else results


implements(np.atleast_1d)(functools.partial(_each, lambda x: at_least(1, x)))
implements(np.atleast_2d)(functools.partial(_each, lambda x: at_least(2, x)))
implements(np.atleast_3d)(functools.partial(_each, lambda x: x if x.ndim > 2 else at_least(2, x)[..., None]))


# Joining and choosing


@implements(np.concatenate)
def concatenate(items: Sequence[Any], /, axis: int | None = 0, out: Any = None, *, dtype: Any = None) -> Any:
    return deliver(xp.concat([cast(x, dtype) for x in arrays(*items)], axis=axis), out)


@implements(np.stack)
def stack(items: Sequence[Any], /, axis: int = 0, out: Any = None, *, dtype: Any = None) -> Any:
    return deliver(xp.stack([cast(x, dtype) for x in arrays(*items)], axis=axis), out)


@implements(np.vstack)
def vstack(tup: Sequence[Any], *, dtype: Any = None) -> Any:
    return concatenate([at_least(2, x) for x in arrays(*tup)], dtype=dtype)


@implements(np.hstack)
def hstack(tup: Sequence[Any], *, dtype: Any = None) -> Any:
    parts = [at_least(1, x) for x in arrays(*tup)]
    return concatenate(parts, axis=0 if parts[0].ndim == 1 else 1, dtype=dtype)


implements(np.column_stack)(
    lambda tup: xp.concat([x if x.ndim > 1 else flat(x)[:, None] for x in arrays(*tup)], axis=1)
)


@implements(np.where)
def where(condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return xp.nonzero(condition)
    condition, x, y = operands(condition, *choices)
    if is_scalar(x) and is_scalar(y):
        x = asarray([x, y], device=condition.device)[0]
    return xp.where(cast(arrays(condition, x, y)[0], bool), x, y)


@implements(np.take)
def take(a: Any, indices: Any, axis: int | None = None, out: Any = None, mode: str = "raise") -> Any:
    x, positions = asarray(a), asarray(indices)  # A list stays on the host, where it is checked at once.
    positions = within(positions, x.size if axis is None else x.shape[axis_in(axis, x.ndim)], mode)
    taken = xp.take(x, flat(positions), axis=axis)
    at = (axis or 0) % taken.ndim
    return deliver(xp.reshape(taken, (*taken.shape[:at], *positions.shape, *taken.shape[at + 1 :])), out)


def within(positions: UniArray, length: int, mode: str) -> UniArray:
    """What `mode=` makes of indices that are out of bounds."""
    require_choice("mode", mode, ("raise", "wrap", "clip"))
    if positions.dtype.kind == "b" or (
        mode != "raise" and positions.dtype.kind in "iu" and positions.dtype.itemsize < 4
    ):
        positions = cast(positions, np.int32)
    if mode == "raise" or not length:
        return positions
    return positions % length if mode == "wrap" else xp.clip(positions, 0, length - 1)


@implements(np.take_along_axis)
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> UniArray:
    return xp.take_along_axis(flat(arr), indices) if axis is None else xp.take_along_axis(arr, indices, axis=axis)


implements(np.nonzero)(xp.nonzero)
implements(np.argwhere)(lambda a: xp.stack(xp.nonzero(at_least(1, a)), axis=1)[:, : a.ndim])


def _sorting(function: Callable[..., UniArray]) -> Callable[..., UniArray]:
    def sort(a: UniArray, axis: int | None = -1, kind: Any = None, *, stable: Any = None) -> UniArray:
        return function(xp.reshape(a, (-1,))) if axis is None else function(a, axis=axis)

    return sort


implements(np.sort)(_sorting(xp.sort))
implements(np.argsort)(_sorting(xp.argsort))
implements(np.searchsorted)(
    lambda a, v, side="left", sorter=None: xp.searchsorted(*operands(a, v), side=side, sorter=sorter)
)


# Arithmetic

implements(np.real)(xp.real)
implements(np.imag)(xp.imag)
implements(np.iscomplex)(lambda x: xp.imag(x) != 0)
implements(np.outer)(as_wide_as_asked(lambda a, b, out=None: deliver(xp.linalg.outer(*map(flat, arrays(a, b))), out)))
implements(np.vdot)(as_wide_as_asked(lambda a, b, /: xp.vecdot(*map(flat, arrays(a, b)))))
implements(np.tensordot)(as_wide_as_asked(lambda a, b, axes=2: xp.tensordot(*arrays(a, b), axes=_paired(axes))))


def _paired(axes: Any) -> Any:
    return tuple(map(as_integers, axes)) if np.iterable(axes) else axes


@implements(np.diff)
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if not n or (prepend is None and append is None):
        return xp.diff(a, n=n, axis=axis)
    return follow(_bordered_diff, a, n, axis, prepend, append)


def _bordered_diff(a: UniArray, n: int, axis: int, prepend: UniArray | None, append: UniArray | None) -> UniArray:
    """NumPy gives a number a dtype of its own here, so that the differences of bytes after a 0 do not wrap around."""
    x = promoted(a, *[border for border in (prepend, append) if border is not None])[0]
    return xp.diff(x, n=n, axis=axis, prepend=prepend, append=append)


@implements(np.inner)
@as_wide_as_asked
def inner(a: Any, b: Any, /) -> UniArray:
    x, y = arrays(a, b)
    return xp.tensordot(x, y, axes=((-1,), (-1,))) if x.ndim and y.ndim else x * y


@implements(np.dot)
@as_wide_as_asked
def dot(a: Any, b: Any, out: Any = None) -> Any:
    x, y = arrays(a, b)
    if not (x.ndim and y.ndim):
        return deliver(x * y, out)
    return deliver(xp.tensordot(x, y, axes=((x.ndim - 1,), (max(y.ndim - 2, 0),))), out)


@implements(np.einsum)
@as_wide_as_asked
def einsum(subscripts: str, /, *items: Any, out: Any = None, dtype: Any = None, optimize: Any = False) -> Any:
    if not isinstance(subscripts, str):
        raise UnsupportedCallError("numpy.einsum with lists for subscripts")
    factors = [cast(x, dtype) for x in arrays(*items)]
    if len(factors) == 1 and _sums_nothing(subscripts, factors[0].ndim):
        # NumPy's is then a view, by which programs write to a diagonal.
        view = views.view_of(
            factors[0],
            lambda device, native: device.backend.namespace.einsum(subscripts, native),
            functools.partial(np.einsum, subscripts),
        )
        return deliver(view, out)
    return deliver(xp.einsum(subscripts, *factors, optimize=optimize), out)


def _sums_nothing(subscripts: str, ndim: int) -> bool:
    probe = np.zeros((1,) * ndim)
    return np.shares_memory(np.einsum(subscripts, probe), probe)


@implements(np.clip)
def clip(a: Any, a_min: Any = None, a_max: Any = None, out: Any = None, *, min: Any = None, max: Any = None) -> Any:
    x, low, high = operands(a, min if a_min is None else a_min, max if a_max is None else a_max)
    for bound in (low, high):
        if bound is not None and type(bound) not in PYTHON_SCALARS:
            x = arrays(x, *wrapped_in((low, high)))[0]
            if x.dtype.kind in "iu":  # The standard's keeps the dtype, in which a wider bound would wrap around.
                x = cast(x, result_type_at(x._device, (x.dtype, np.result_type(_dtype_if_array(bound)))))
    return deliver(xp.clip(x, low, high), out)


@implements(np.round, np.around)
def round_(a: UniArray, decimals: int = 0, out: Any = None) -> Any:
    if not decimals or (decimals > 0 and a.dtype.kind in "biu"):
        return deliver(xp.round(a), out)
    if a.dtype.kind in "iu":
        return deliver(_nearest_multiple(a, 10 ** -operator.index(decimals)), out)
    x, scale = floating(a), 10.0 ** abs(decimals)
    return deliver(cast(xp.round(x * scale) / scale if decimals > 0 else xp.round(x / scale) * scale, a.dtype), out)


def _nearest_multiple(x: UniArray, unit: int) -> UniArray:
    """In integers, which no float holds all of. A tie goes to the even multiple."""
    if unit > xp.iinfo(x).max:
        return xp.zeros_like(x)
    quotient = x // unit
    return (quotient + cast(x % unit + (quotient & 1) > unit // 2, x.dtype)) * unit


# Comparing


@implements(np.isclose)
def isclose(a: Any, b: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> UniArray:
    items = [asarray(item) if is_operand(item) and not is_scalar(item) else item for item in (a, b)]
    given = [item for item in items if type(item) is UniArray]
    if any(kind_rank(array.dtype) < 2 for array in given):  # As in NumPy, integers go through float64.
        with with_64_bits(choose_device(given)):
            wide = np.complex128 if any(array.dtype.kind == "c" for array in given) else np.float64
            widened = [cast(array, wide) for array in together(given)]
            a, b = (widened.pop(0) if type(item) is UniArray else item for item in items)
            return isclose(a, b, rtol, atol, equal_nan)
    x, y = arrays(*items)
    x, y = (one if kind_rank(one.dtype) > 1 else cast(one, xp.finfo(other).dtype) for one, other in ((x, y), (y, x)))
    with np.errstate(invalid="ignore"):
        close = ((xp.abs(x - y) <= atol + rtol * xp.abs(y)) & xp.isfinite(y)) | (x == y)
    return close | (xp.isnan(x) & xp.isnan(y)) if equal_nan else close


implements(np.allclose)(lambda *args, **kwargs: bool(xp.all(isclose(*args, **kwargs))))


@implements(np.array_equal)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> bool:
    x, y = arrays(a1, a2)
    return x.shape == y.shape and bool(xp.all((x == y) | ((x != x) & (y != y)) if equal_nan else x == y))


@implements(np.array_equiv)
def array_equiv(a1: Any, a2: Any) -> bool:
    x, y = arrays(a1, a2)
    agree = all(1 in pair or pair[0] == pair[1] for pair in zip(x.shape[::-1], y.shape[::-1], strict=False))
    return agree and bool(xp.all(x == y))
