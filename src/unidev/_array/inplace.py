"""In-place operators. They keep the left array's backend, dtype and shape."""

from typing import Any

import numpy as np

from unidev._array import dispatch
from unidev._array.array import UniArray
from unidev._backends.base import Place
from unidev._dtypes import kind_rank


def update(name: str, array: UniArray, other: Any) -> None:
    """`array = name(array, other)`, in place."""

    def rebuild(place: Place, native: Any, operand: Any) -> Any:
        backend, result = place.backend, place.ops[name](native, operand)
        dtype, computed = backend.dtype_of(native), backend.dtype_of(result)
        if tuple(result.shape) != tuple(native.shape):
            raise ValueError(
                f"an in-place {name} cannot change the shape {tuple(native.shape)} to {tuple(result.shape)}"
            )
        if computed == dtype:
            return result
        if kind_rank(computed) > kind_rank(dtype):
            raise TypeError(f"an in-place {name} cannot store its {computed} result in an array of {dtype}")
        return backend.copy(np.asarray(result) if isinstance(result, np.generic) else result, dtype, place)

    def mutate(place: Place, native: Any, operand: Any) -> None:
        if not place.backend.update_in_place(name, native, operand, place):
            place.ops["setitem"](native, ..., rebuild(place, native, operand))

    dispatch.write(array, (other,), mutate, rebuild)
