"""Functions that stand in for those of the numpy namespace, where it departs from the standard or is slow."""

from collections.abc import Callable
from typing import Any

MENDS: dict[str, Callable[..., Any]] = {}
