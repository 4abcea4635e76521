"""Functions that stand in for those of CuPy's namespace, where it departs from the standard or is slow."""

import importlib
from collections.abc import Callable
from typing import Any

import cupy
import numpy as np

from unidev._backends.numpy.shared_functions import as_index, shared_overrides
from unidev._backends.protocol.scalars import at_first_nan, clip_with, require_fit

_LACKS_SPECIAL = frozenset(("hyp1f1", "hyp2f1", "spence"))
_SHARED = shared_overrides(cupy)
_SIGN_BIT = np.int32(-(2**31))


def _where(condition: Any, x1: Any, x2: Any) -> Any:
    dtype = cupy.result_type(x1, x2)
    require_fit(x1, dtype)
    require_fit(x2, dtype)
    x1, x2 = (x if isinstance(x, cupy.ndarray) else dtype.type(x) for x in (x1, x2))
    return cupy.where(cupy.asarray(condition), x1, x2).astype(dtype, copy=False)  # It widens bfloat16.


def _keeping_bfloat16(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that has no kernel for it, and so refuses it or gives a wider dtype."""

    def call(x: Any, *args: Any, **options: Any) -> Any:
        if x.dtype.kind != "V":
            return function(x, *args, **options)
        result = function(x.astype(np.float32), *args, **options)
        return result.astype(x.dtype) if result.dtype.kind == "f" else result

    return call


def _matmul(x1: Any, x2: Any) -> Any:
    """It has no kernel for stacks of bfloat16."""
    if type(x1) is type(x2) is cupy.ndarray and x1.dtype.kind == "V" == x2.dtype.kind:
        return cupy.matmul(x1.astype(np.float32), x2.astype(np.float32)).astype(x1.dtype)
    return cupy.matmul(x1, x2)


def _nextafter(x1: Any, x2: Any) -> Any:
    """CuPy's float32 arithmetic skips the subnormal numbers, so this counts on the bits."""
    if cupy.result_type(x1, x2) != np.float32:
        return cupy.nextafter(x1, x2)
    x, y = (
        each.astype(np.float32, copy=False) if isinstance(each, cupy.ndarray) else cupy.full((), each, np.float32)
        for each in (x1, x2)
    )
    bits, goal_bits = x.view(np.int32), y.view(np.int32)
    rank, goal = (cupy.where(each < 0, -(each & ~_SIGN_BIT), each) for each in (bits, goal_bits))
    outwards = bits + cupy.where((goal > rank) == (rank > 0), np.int32(1), np.int32(-1))
    stepped = cupy.where(rank == goal, goal_bits, cupy.where(rank == 0, goal_bits & _SIGN_BIT | 1, outwards))
    return cupy.where(cupy.isnan(x) | cupy.isnan(y), np.float32("nan"), stepped.view(np.float32))


def _sign(x: Any) -> Any:
    if x.dtype.kind == "c":
        return cupy.where(x == 0, x.dtype.type(0), x / cupy.abs(x))
    return cupy.where(cupy.isnan(x), x, cupy.sign(x)) if x.dtype.kind == "f" else cupy.sign(x)


def _reshape(x: Any, shape: tuple[int, ...], copy: bool | None = None) -> Any:
    result = x.reshape(shape)
    if copy is False and x.size and result.data.mem is not x.data.mem:
        raise ValueError(f"copy=False, but this view cannot be reshaped to {shape} without a copy")
    return result


def _bincount(x: Any, weights: Any, minlength: int) -> Any:
    if not x.size:
        return cupy.zeros(minlength, np.intp if weights is None else np.float64)
    return cupy.bincount(as_index(x), weights, minlength or None)


def _vecdot(x1: Any, x2: Any) -> Any:
    products = (x1.conj() if x1.dtype.kind == "c" else x1) * x2
    return products.sum(-1, products.dtype)


def _solve(x1: Any, x2: Any) -> Any:
    """CuPy does not broadcast the stacks."""
    if x2.ndim == 1:
        return _solve(x1, x2[:, None])[..., 0]
    stack = np.broadcast_shapes(x1.shape[:-2], x2.shape[:-2])
    return cupy.linalg.solve(*(cupy.broadcast_to(x, stack + x.shape[-2:]) for x in (x1, x2)))


def _eig(x: Any) -> tuple[Any, Any]:
    dtype = np.result_type(x.dtype, np.complex64)
    values, vectors = cupy.empty(x.shape[:-1], dtype), cupy.empty(x.shape, dtype)
    if x.size:
        for at in np.ndindex(x.shape[:-2]):
            values[at], vectors[at] = cupy.linalg.eig(x[at])
    return values, vectors


def _cholesky(x: Any, upper: bool) -> Any:
    """As in NumPy, the upper factor comes from the upper triangle."""
    return cupy.linalg.cholesky(x.swapaxes(-1, -2)).swapaxes(-1, -2) if upper else cupy.linalg.cholesky(x)


def _in_one_dtype(function: Callable[..., Any]) -> Callable[..., Any]:
    """CuPy's searches compare signed with unsigned integers as C does."""

    def search(x1: Any, x2: Any, **options: Any) -> Any:
        dtype = cupy.result_type(x1, x2)
        return function(cupy.asarray(x1, dtype), cupy.asarray(x2, dtype), **options)

    return search


def _special(name: str, *operands: Any) -> Any:
    function = getattr(importlib.import_module("cupyx.scipy.special"), name)
    if name != "polygamma":
        return function(*operands)
    dtype = cupy.result_type(*operands, 1.0)
    return function(*(cupy.asarray(operand, dtype) for operand in operands))  # It takes no scalars.


OVERRIDES: dict[str, Callable[..., Any]] = {
    **_SHARED,
    **{name: _keeping_bfloat16(_SHARED[name]) for name in ("argsort", "sort")},
    **{name: _keeping_bfloat16(getattr(cupy, name)) for name in ("tril", "triu")},
    **{name: at_first_nan(cupy, name) for name in ("argmax", "argmin")},
    "matmul": _matmul,
    "nextafter": _nextafter,
    "clip": clip_with(cupy.maximum, cupy.minimum),
    "isin": _in_one_dtype(cupy.isin),
    "searchsorted": _in_one_dtype(cupy.searchsorted),
    "sign": _sign,
    "where": _where,
    "reshape": _reshape,
    "bincount": _bincount,
    "vecdot": _vecdot,
    "linalg.cholesky": _cholesky,
    "linalg.eig": _eig,
    "linalg.eigvals": lambda x: _eig(x)[0],
    "linalg.solve": _solve,
    "linalg.vector_norm": cupy.linalg.norm,
    "has_special": lambda name: name not in _LACKS_SPECIAL,
    "special": _special,
}
