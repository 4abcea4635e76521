"""The `copy=` argument, which the rest of unidev compares by identity."""

from typing import Any

import numpy as np


def checked_copy(copy: Any) -> bool | None:
    if copy is None or copy is True or copy is False:
        return copy
    if isinstance(copy, int | np.integer | np.bool_) and copy in (0, 1):
        return bool(copy)
    raise TypeError(f"copy must be True, False or None, not {copy!r}")
