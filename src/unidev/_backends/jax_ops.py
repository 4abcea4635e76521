"""Functions that stand in for those of the jax namespace, where it departs from the standard or is slow."""

from collections.abc import Callable
from typing import Any

MENDS: dict[str, Callable[..., Any]] = {"setitem": lambda x, key, value: x.at[key].set(value)}
