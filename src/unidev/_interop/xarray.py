"""Has xarray index a `UniArray` as it does NumPy's arrays.

Its way for an array with a namespace refuses to pick points, and assigns to points where it is given rows and columns.
"""

import sys
from typing import Any

import numpy as np

from unidev._array.array import UniArray


def _unwrapped(value: Any) -> Any:
    """xarray makes a NumPy array of a number, and that would not mix with a GPU's."""
    return value.flat[0] if type(value) is np.ndarray and value.size == 1 else value


def install() -> None:
    indexing: Any = sys.modules["xarray.core.indexing"]
    general, numpys = indexing.ArrayApiIndexingAdapter, indexing.NumpyIndexingAdapter

    class UniArrayAdapter(general):  # type: ignore[misc, valid-type]
        __slots__ = ()
        _vindex_get = numpys._vindex_get

        def __setitem__(self, indexer: Any, value: Any) -> None:
            super().__setitem__(indexer, _unwrapped(value))

        def _oindex_set(self, indexer: Any, value: Any) -> None:
            numpys._oindex_set(self, indexer, _unwrapped(value))

        def _vindex_set(self, indexer: Any, value: Any) -> None:
            if (number := _unwrapped(value)) is value:
                numpys._vindex_set(self, indexer, value)
            else:  # It has no axes to move.
                self.array[indexer.tuple] = number

        def _safe_setitem(self, array: Any, key: Any, value: Any) -> None:
            array[key] = value  # xarray's own explains an error by NumPy's `flags`.

    general.__new__ = lambda cls, array=None: object.__new__(UniArrayAdapter if type(array) is UniArray else cls)
