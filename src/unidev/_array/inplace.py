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
        backend, dtype = place.backend, place.backend.dtype_of(native)
        if getattr(native, "weak_type", False):  # It would yield to a narrower operand; a copy holds to its dtype.
            native = backend.copy(native, dtype, place)
        result = place.ops[name](native, operand)
        computed = backend.dtype_of(result)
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
        backend, before = place.backend, native
        traced_twice = operand is native and backend.is_traced(native)
        if not traced_twice and backend.update_in_place(name, native, operand, place):
            return
        if backend.is_traced(native) or (isinstance(operand, place.array_type) and backend.is_traced(operand)):
            before = backend.copy(native, backend.dtype_of(native), place)  # The gradient needs the old values.
        place.ops["setitem"](native, ..., rebuild(place, before, before if operand is native else operand))

    dispatch.write(array, (other,), mutate, rebuild)
