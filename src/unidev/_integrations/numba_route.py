"""`to`, `explain` and `borrow` for the target "numba": NumPy's arrays on the host, and Numba's own on a GPU."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from unidev._array import handover
from unidev._array.wrapping import unwrap
from unidev._backends.base import Place
from unidev._backends.registry import gpu_adopters, host_place
from unidev._borrow import borrow
from unidev._cuda.streams import LEGACY, Stream, resolve_stream
from unidev._exchange.plan import Plan


class NumbaRoute:
    """GPU memory goes by way of a backend's array, which the device array keeps. The stream is by default Numba's."""

    def to(self, x: Any, target: Any, dtype: Any, copy: bool | None, stream: Any) -> Any:
        place, on = _way(x, stream)
        return _for_numba(handover.to(x, place.device, dtype=dtype, copy=copy, stream=on), on, False)

    def explain(self, x: Any, target: Any, dtype: Any, copy: bool | None) -> Plan:
        return handover.explain(x, _way(x, None)[0].device, dtype=dtype, copy=copy)

    @contextlib.contextmanager
    def borrow(self, x: Any, target: Any, write: bool, stream: Any) -> Iterator[Any]:
        place, on = _way(x, stream)
        # Where JAX is the only framework, a borrow with no target still gives memory to write.
        with borrow(x, None if place.backend.immutable else place.device, write=write, stream=on) as view:
            yield _for_numba(view, on, write)


def _way(x: Any, stream: Any) -> tuple[Place, Stream | None]:
    ordinal = unwrap(x)[1].ordinal
    if ordinal is None:
        return host_place(), None
    return next(gpu_adopters()).place("cuda", ordinal), resolve_stream(LEGACY if stream is None else stream, ordinal)


def _for_numba(array: Any, stream: Stream | None, write: bool) -> Any:
    if stream is None:
        return array
    return importlib.import_module(f"{__package__}.numba_device_arrays").device_array(*unwrap(array), stream, write)
