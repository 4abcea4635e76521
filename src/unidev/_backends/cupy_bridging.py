"""CuPy's part in `runs_on`."""

import functools
from typing import Any

import cupy

from unidev._backends.base import Place
from unidev._backends.bridging import Bridging, Scope
from unidev._cuda.streams import Stream


class _OnStream:
    """Hot path."""

    __slots__ = ("_device", "_stream")

    def __init__(self, place: Place, stream: Stream) -> None:
        self._device, self._stream = cupy.cuda.Device(place.ordinal), _as_cupy_stream(stream)

    def __enter__(self) -> None:
        self._device.__enter__()
        self._stream.__enter__()

    def __exit__(self, *error: object) -> None:
        self._stream.__exit__(*error)
        self._device.__exit__(*error)


@functools.cache
def _as_cupy_stream(stream: Stream) -> Any:
    return cupy.cuda.Stream.from_external(stream)


class CuPyBridging(Bridging):
    def on_stream(self, place: Place, stream: Stream) -> Scope:
        return _OnStream(place, stream)


BRIDGING = CuPyBridging()
