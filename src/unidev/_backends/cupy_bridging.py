"""CuPy's part in `runs_on`."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import cupy
from cupy.cuda.runtime import getDevice

from unidev._backends.base import Place
from unidev._backends.bridging import Bridging, Scope
from unidev._cuda.streams import Stream

_as_cupy_stream = functools.cache(cupy.cuda.Stream.from_external)


@contextlib.contextmanager
def _on_another_gpu(place: Place, stream: Any) -> Iterator[None]:
    with cupy.cuda.Device(place.ordinal), stream:
        yield


class CuPyBridging(Bridging):
    def on_stream(self, place: Place, stream: Stream) -> Scope:
        """Hot path."""
        native: Scope = _as_cupy_stream(stream)
        return native if getDevice() == place.ordinal else _on_another_gpu(place, native)


BRIDGING = CuPyBridging()
