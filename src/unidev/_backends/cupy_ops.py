"""Functions that stand in for those of the cupy namespace, where it departs from the standard or is slow."""

from collections.abc import Callable
from typing import Any

MENDS: dict[str, Callable[..., Any]] = {}
