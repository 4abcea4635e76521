"""Checks that values survive the 32-bit dtype that JAX, with x64 off, has in place of their own."""

from typing import Any

import numpy as np

from unidev._backends.protocol.backend import BackendDevice
from unidev._core import runtime
from unidev._core.dtypes import DType, kind_rank
from unidev._core.errors import NarrowingError
from unidev._core.layout import Layout
from unidev._core.plan import Plan, x64_remedy
from unidev._exchange.copies import host_values, read_now


def checked_against_values(decision: Plan, native: Any, origin: BackendDevice, layout: Layout, rounds: bool) -> Plan:
    """A plan that narrows, or its refusal. With `rounds`, floats need only stay finite."""
    dtype = decision._dtype
    if dtype is None or not decision._narrows or not layout.nbytes:
        return decision
    if origin.ordinal is None:
        fault = _first_loss(host_values(native, origin, layout), dtype, rounds)
    else:
        fault = f"a value is too large for {dtype}" if _overflows_on_gpu(native, origin, dtype) else None
    if fault is None:
        return decision
    remedy = x64_remedy(dtype if kind_rank(dtype) > 1 else None)
    return Plan("refuse", f"JAX has x64 off, and {fault}; {remedy}", _error=NarrowingError)


def require_integers_fit(native: Any, origin: BackendDevice, dtype: DType) -> None:
    """Before a cast that was asked for. Only on the host can integers be checked without a wait."""
    backend = origin.backend
    own = backend.dtype_of(native)
    if kind_rank(own) != 1 or kind_rank(dtype) != 1 or np.can_cast(own, dtype) or 0 in native.shape:
        return
    if origin.ordinal is None and backend.has_memory(native):
        fault = _first_loss(host_values(native, origin, backend.layout(native, origin)), dtype, False)
        if fault is not None:
            raise NarrowingError(f"{fault}; choose a wider dtype=, or cast with the array's own framework to wrap it")


def _first_loss(values: np.ndarray[Any, Any], dtype: DType, rounds: bool) -> str | None:
    if kind_rank(dtype) == 1:
        limits, extremes = np.iinfo(dtype), (int(values.min()), int(values.max()))
        return next((f"{each} does not fit {dtype}" for each in extremes if not limits.min <= each <= limits.max), None)
    for part in (values.real, values.imag) if dtype.kind == "c" else (values,):
        with np.errstate(all="ignore"):
            narrow = part.astype(np.float32)
        lost = np.isinf(narrow) != np.isinf(part) if rounds else (narrow != part) & (part == part)
        if lost.any():
            return f"{part[lost][0]} {'is too large for' if rounds else 'cannot be held exactly by'} {dtype}"
    return None


def _overflows_on_gpu(native: Any, origin: BackendDevice, dtype: DType) -> bool:
    def overflows() -> bool:
        narrow, ops = origin.backend.copy(native, dtype, origin), origin.ops
        return bool((ops["isinf"](narrow) != ops["isinf"](native)).any())

    runtime.report("host wait", 1, f"values on {origin.public} are checked to stay finite as {dtype}")
    return bool(read_now(native, origin, overflows))
