"""Arrays from Python numbers and nested lists."""

from typing import Any

import numpy as np

from unidev._array.array import UniArray
from unidev._array.wrapping import wrap
from unidev._backends.registry import host_place, resolve_place
from unidev._dtypes import DType, supported
from unidev._errors import ExchangeError
from unidev._exchange.transfer import hand_over


def from_python(obj: Any, dtype: DType | None, device: Any, copy: bool | None) -> UniArray:
    if copy is False:
        raise ExchangeError(f"copy=False, but a {type(obj).__name__} has no array memory to share")
    host = host_place()
    place = host if device is None else resolve_place(device)
    values = np.array(obj, dtype)
    supported(values.dtype)
    if place is host:
        return wrap(values, host)
    if dtype is None and values.dtype.kind in "fc" and not isinstance(obj, np.generic):
        dtype = place.backend.default_dtype("real floating" if values.dtype.kind == "f" else "complex floating")
    return wrap(*place.backend.admit(hand_over(values, host, place, dtype)))
