"""NumPy arrays over given addresses, which is how pure Python makes a view of any memory."""

from typing import Any

import numpy as np

from unidev._core.dtypes import EXTENDED_NAMES, DType, LazyTable
from unidev._core.layout import Layout

# Stands in for the null pointer of an empty array, and is never read.
_NOWHERE = 256
# NumPy's protocols name none of ml_dtypes, so those travel as integers.
_TYPE_STRINGS: LazyTable[DType, str] = LazyTable(
    lambda dtype: f"u{dtype.itemsize}" if dtype.name in EXTENDED_NAMES else dtype.str
)


class Carrier:
    """The base of an array that `carry` made. It keeps `keeper` alive."""

    __slots__ = ("__array_interface__", "keeper")
    __array_interface__: dict[str, Any]
    keeper: object


def carry(layout: Layout, keeper: object, readonly: bool = False) -> np.ndarray[Any, Any]:
    """An array of just the bytes of `layout`. They may be a GPU's, and must not be read then. Hot path."""
    carrier = Carrier()
    carrier.keeper = keeper
    carrier.__array_interface__ = {
        "data": (layout.ptr or _NOWHERE, readonly),
        "shape": layout.shape,
        "strides": layout.strides,
        "typestr": _TYPE_STRINGS[layout.dtype],
    }
    return np.asarray(carrier)


def host_view(layout: Layout, keeper: object) -> np.ndarray[Any, Any]:
    """An ordinary NumPy array on host memory. `keeper` lives until the last view of it has gone."""
    array = carry(layout, keeper, layout.readonly)
    return array if array.dtype == layout.dtype else array.view(layout.dtype)
