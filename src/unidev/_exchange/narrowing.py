"""Checks that values survive a narrower dtype: one that `dtype=` names, or the one that JAX has with x64 off."""

from typing import Any

import numpy as np

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.indexing import indexing_of
from unidev._backends.registry import imported_backends
from unidev._core import runtime
from unidev._core.cuda.streams import HOST, is_capturing
from unidev._core.dtypes import DType, kind_rank
from unidev._core.errors import ExchangeError, NarrowingError
from unidev._core.layout import Layout
from unidev._core.plan import Plan, x64_remedy
from unidev._exchange.copies import host_values, read_now
from unidev._exchange.deferred import raise_later_if

_CAST_REMEDY = "choose a wider dtype=, or cast with the array's own framework to wrap it"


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


def require_integers_fit(native: Any, origin: BackendDevice, dtype: DType, will_cast: bool = True) -> None:
    """Before a cast that was asked for. A GPU's error comes later, and only if the caller `will_cast`."""
    backend = origin.backend
    own = backend.dtype_of(native)
    if kind_rank(own) != 1 or kind_rank(dtype) != 1 or np.can_cast(own, dtype):
        return
    for part, device in map(backend.admit, backend.local_parts(native)):
        if 0 in part.shape or not backend.has_memory(part) or hides_memory(part, device):
            continue
        if device.ordinal is None:
            fault = _first_loss(host_values(part, device, backend.layout(part, device)), dtype, False)
            if fault is not None:
                raise NarrowingError(f"{fault}; {_CAST_REMEDY}")
        elif will_cast:
            _check_on_gpu(part, device, own, dtype)


def hides_memory(native: Any, origin: BackendDevice) -> bool:
    """Whether it is a mutable framework's stand-in for other values, as under `torch.compile` and `torch.func`."""
    if not origin.backend.immutable:
        try:
            origin.backend.layout(native, origin)
        except ExchangeError:
            return True
    return False


def _check_on_gpu(native: Any, device: BackendDevice, own: DType, dtype: DType) -> None:
    # The target may be the one that captures, and any other framework's allocation would break that.
    if any(is_capturing(each.stream_in_use(device.ordinal or 0) or HOST) for each in imported_backends()):
        return
    indexing, has, holds = indexing_of[device.backend], np.iinfo(own), np.iinfo(dtype)
    low, high = max(has.min, holds.min), min(has.max, holds.max)
    flag = read_now(native, device, lambda: indexing.exceeds(device, native, low, high))
    if indexing.has_values(flag):
        raise_later_if(flag, device, NarrowingError, f"an integer does not fit {dtype}; {_CAST_REMEDY}")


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
