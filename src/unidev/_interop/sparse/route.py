"""`to` and `explain` for a sparse array. Each of its buffers goes as a dense array would."""

import functools
import importlib
from typing import Any, NoReturn

import numpy as np

from unidev._backends.registry import resolve_device
from unidev._core import runtime
from unidev._core.dtypes import DType, as_dtype
from unidev._core.errors import NarrowingError, UnsupportedTypeError
from unidev._core.plan import Plan, copy_because, worst_of
from unidev._exchange.foreign import admit
from unidev._exchange.routes import route_named
from unidev._exchange.to import explain, to
from unidev._interop.sparse.parts import Library, Parts, inspect

_INT32, _INT64 = np.dtype(np.int32), np.dtype(np.int64)
_LIBRARIES = {
    "numpy": ("scipy_like", "SciPy"),
    "cupy": ("scipy_like", "CuPy"),
    "torch": ("torch_sparse", "Torch"),
    "jax": ("jax_sparse", "Jax"),
}


@functools.cache
def _library(backend: str) -> Library:
    module, name = _LIBRARIES[backend]
    return getattr(importlib.import_module(f"{__package__}.{module}"), name)()  # type: ignore[no-any-return]


class SparseRoute:
    """For the arrays whose buffers are one backend's. `dtype` concerns only the values."""

    def __init__(self, backend: str) -> None:
        self._source = _library(backend)

    def owns(self, obj: Any) -> bool:
        return False

    def to(self, x: Any, target: Any, *, dtype: Any, copy: bool | None, stream: Any) -> Any:
        trip = _Trip(self._source, x, target, dtype)
        return x if trip.stays and not copy and stream is None else trip.go(copy, stream)

    def explain(self, x: Any, target: Any, *, dtype: Any, copy: bool | None) -> Plan:
        trip = _Trip(self._source, x, target, dtype)
        return Plan("share", "the array is there already") if trip.stays and not copy else trip.foresee(copy)

    def borrow(self, x: Any, target: Any, *, write: bool, stream: Any) -> NoReturn:
        raise UnsupportedTypeError(
            "this array is sparse, so it cannot be borrowed; hand it over with unidev.to, or borrow its values, "
            "x.toarray() or x.to_dense()"
        )


class _Trip:
    def __init__(self, source: Library, x: Any, target: Any, dtype: Any) -> None:
        if route_named(target) is not None:
            raise UnsupportedTypeError(f"this array is sparse, and {target!r} has no such arrays; pass its buffers")
        values, origin = admit(source.values_of(x))
        self._source, self._x, self._target, self._origin = source, x, target, origin
        self._device, own = resolve_device(target, origin), origin.backend.dtype_of(values)
        self._dtype = own if dtype is None else as_dtype(dtype)
        self._cast = None if dtype is None else self._dtype
        self._changes_dtype = self._dtype != own
        self.stays = self._device is origin and not self._changes_dtype
        if self._device.backend is not origin.backend:
            origin.backend.check_can_leave(values)

    def _survey(self) -> None:
        """Find what must change before the buffers can go."""
        source, origin, name = self._source, self._origin, self._device.backend.name
        self._library = library = _library(name)
        self._parts = parts = source.take_apart(self._x)
        if not library.holds(self._dtype, len(parts.shape)):
            raise UnsupportedTypeError(
                f"{name} has no sparse arrays of {self._dtype} with {len(parts.shape)} dimensions; "
                "pass dtype= to cast to one that it has, or reshape the array"
            )
        # SciPy and CuPy sort CSR and CSC in place whenever they like, and torch takes them to be sorted. A cast does
        # not commute with the sum of duplicates.
        needs_order = parts.format != "coo" or self._changes_dtype
        is_traced = origin.backend.is_traced(parts.values) and origin.backend.name == "jax"
        is_tidy = True if is_traced or (library is source and not self._changes_dtype) else None
        is_tidy = is_tidy or source.is_tidy(self._x, parts)
        is_free_to_look = parts.format == "coo" and origin.ordinal is None and name == "torch"
        is_unsure = parts.format == "coo" and (self._changes_dtype or is_free_to_look)
        if is_tidy is None or (is_unsure and not (parts.canonical or is_traced)):
            inside, canonical = inspect(parts)
            self._parts = parts._replace(canonical=canonical)
            is_tidy = canonical if needs_order else inside
        self._must_tidy, self._must_convert = not is_tidy, parts.format not in library.FORMATS
        self._stacks = library.STACKS_ALONG is not None and (parts.format == "coo" or self._must_convert)
        reasons = {
            "its entries are unsorted, repeated or padded, and must be put in order": self._must_tidy,
            f"{name} has no {parts.format.upper()} format, so it gets COO": self._must_convert,
            f"{name} keeps the indices of COO in one array": self._stacks,
            "JAX interleaves the indices of COO": parts.format == "coo" and source.STACKS_ALONG == 1,
        }
        self._why_copied = next((reason for reason, applies in reasons.items() if applies), None)

    def _index_dtype(self, parts: Parts) -> DType:
        backend, largest = self._origin.backend, max(*parts.shape, len(parts.values))
        is_narrow = all(np.can_cast(backend.dtype_of(each), _INT32) for each in parts.indices) and largest < 2**31
        if self._device.abilities().holds[_INT64]:
            return _INT32 if is_narrow and not (self._stacks and self._device.backend.name == "torch") else _INT64
        if largest >= 2**31:
            raise NarrowingError(
                f"JAX has x64 off, and the indices of a sparse array of shape {parts.shape} need int64"
            )
        return _INT32

    def foresee(self, copy: bool | None) -> Plan:
        self._survey()
        parts, index_dtype = self._parts, self._index_dtype(self._parts)
        plans = [] if self._why_copied is None else [copy_because(self._why_copied, copy)]
        for part, dtype in [(parts.values, self._cast), *((each, index_dtype) for each in parts.indices)]:
            plans.append(explain(part, self._target, dtype=dtype, copy=copy, order="C"))
        return worst_of(plans)

    def go(self, copy: bool | None, stream: Any) -> Any:
        self._survey()
        source, x, parts = self._source, self._x, self._parts
        if self._why_copied is not None:
            plan = copy_because(self._why_copied, copy)
            if plan.action == "refuse":
                raise plan._error(plan.reason)
            runtime.report("copy", sum(each.nbytes for each in parts.indices), f"a sparse array: {plan.reason}")
        if self._must_tidy:
            x = source.canonical(x)
            parts = source.take_apart(x)._replace(canonical=True)
        if self._must_convert:
            parts = source.take_apart(source.as_coo(x))._replace(canonical=False)
        indices, index_dtype = parts.indices, self._index_dtype(parts)
        if self._stacks:
            indices = (self._origin.backend.namespace.stack(indices, axis=self._library.STACKS_ALONG),)
        send = functools.partial(to, target=self._target, copy=copy, stream=stream, order="C")
        values = send(parts.values, dtype=self._cast)
        indices = tuple(send(each, dtype=index_dtype) for each in indices)
        return self._library.assemble(parts._replace(values=values, indices=indices))
