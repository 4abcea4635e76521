"""Makes JAX's functions give another backend's dtypes, where the standard leaves those to each library.

int32 / int32 is float32 in JAX and float64 in NumPy, and `zeros(3)` is float32 in torch whatever JAX's default is.
"""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.transforms import transforms_of
from unidev._core.dtypes import kind_rank

_model: ContextVar[BackendDevice | None] = ContextVar("model", default=None)
# Where their result is 0, torch's gradient is 0, and JAX's is NaN or 1.
_FLAT_AT_ZERO = frozenset(("abs", "std", "linalg.vector_norm"))


@contextlib.contextmanager
def imitating(model: BackendDevice) -> Iterator[None]:
    """`model` is a device on the host."""
    token = _model.set(model)
    try:
        yield
    finally:
        _model.reset(token)


def imitative(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **options: Any) -> Any:
        """Hot path."""
        model = _model.get()
        if model is None:
            return function(*args, **options)
        if name in ("default_dtype", "promote_types"):
            return model.ops[name](*args)
        if name in _FLAT_AT_ZERO and transforms_of(model.backend).differentiates and not _is_exact(args[0]):
            args = _constant_where_zero(name, function, args[0], options), *args[1:]
        return _as_on(model, name, function, args, options)

    return call


def _constant_where_zero(name: str, function: Callable[..., Any], x: Any, options: dict[str, Any]) -> Any:
    constant = jax.lax.stop_gradient(x)
    result = function(constant, **(options if name == "abs" else options | {"keepdims": True}))
    has_corners = options.get("ord", 2) <= 1
    return jax.numpy.where((result == 0) | (has_corners & (constant == 0)), constant, x)


def _is_exact(operand: Any) -> bool:
    return isinstance(operand, jax.Array) and kind_rank(operand.dtype) < 2


def _as_on(model: BackendDevice, name: str, function: Callable[..., Any], args: Any, options: Any) -> Any:
    """Backends differ only in the floating-point dtype that they make of integers and booleans."""
    result = function(*args, **options)
    is_open = isinstance(result, jax.Array) and not _is_exact(result) and options.get("dtype") is None
    if not (is_open and any(map(_is_exact, jax.tree.leaves(args)))):
        return result

    def sample(operand: Any) -> Any:
        if not isinstance(operand, jax.Array):
            return operand
        return model.ops["zeros"]((2,) * operand.ndim, dtype=model.backend.native_dtype(operand.dtype))

    try:
        with np.errstate(all="ignore"):
            dtype = model.backend.dtype_of(model.ops[name](*jax.tree.map(sample, args), **options))
    except Exception:  # It depends on the shapes, so it only moves elements.
        return result
    if dtype.itemsize > result.dtype.itemsize:
        result = function(*jax.tree.map(lambda each: each.astype(dtype) if _is_exact(each) else each, args), **options)
    return result.astype(dtype)
