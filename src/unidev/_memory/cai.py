"""Reading and writing the CUDA Array Interface."""

import operator
from typing import Any

import numpy as np

from unidev import _dtypes
from unidev._cuda.driver import driver
from unidev._cuda.streams import LEGACY, Stream
from unidev._errors import ExchangeError
from unidev._memory.layout import Layout, row_major_strides, validated

_PROTOCOL = "__cuda_array_interface__"


def describe(layout: Layout, stream: Stream) -> dict[str, Any]:
    """Version 3 of the interface, for memory whose pending work is all on `stream`."""
    return {
        "version": 3,
        "shape": layout.shape,
        "typestr": layout.dtype.str,
        "descr": layout.dtype.descr,
        "strides": None if layout.is_row_major() else layout.strides,
        "data": (layout.ptr if layout.nbytes else 0, layout.readonly),
        "stream": stream.handle,
    }


def can_name(dtype: _dtypes.DType) -> bool:
    return dtype in _dtypes.STANDARD or dtype == _dtypes.FLOAT16


def read(interface: Any) -> tuple[Layout, int]:
    """The layout that an unknown producer describes, and the handle of the stream that its work is on."""
    try:
        version, (ptr, readonly) = operator.index(interface["version"]), interface["data"]
        ptr = operator.index(ptr or 0)
        shape = tuple(map(operator.index, interface["shape"]))
        dtype = np.dtype(str(interface["typestr"]))
        strides = interface.get("strides")
        strides = None if strides is None else tuple(map(operator.index, strides))
        # No stream should mean that nothing is pending, but Numba and version 2 say so for the default stream too.
        stream = operator.index(interface.get("stream") or LEGACY)
        masked = interface.get("mask") is not None
    except (AttributeError, KeyError, SyntaxError, TypeError, ValueError) as error:
        raise ExchangeError(f"the producer's {_PROTOCOL} description is invalid: {error!r}") from error
    if not 0 <= version <= 3:
        raise ExchangeError(f"the producer's {_PROTOCOL} is of version {version}, and unidev reads up to 3")
    if masked:
        raise ExchangeError("this array has a mask, which would be lost; fill the masked elements first")
    if not _dtypes.IS_SUPPORTED[dtype]:
        raise _dtypes.unsupported(dtype)
    if strides is None:
        strides = row_major_strides(shape, dtype.itemsize)
    layout = validated(Layout(ptr, shape, strides, dtype, 0, bool(readonly)), _PROTOCOL)
    if layout.nbytes:
        kind, layout.ordinal = driver().locate(ptr)
        if kind == "pageable":
            raise ExchangeError(f"the producer's {_PROTOCOL} description is invalid: {ptr:#x} is not CUDA memory")
    return layout, stream
