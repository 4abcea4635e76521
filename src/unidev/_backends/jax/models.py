"""What `as_jax` and `as_torch` need of JAX."""

import contextlib
import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from unidev._core.dtypes import DType

stop_gradient = jax.lax.stop_gradient


def has_x64() -> bool:
    return bool(jax.enable_x64.value)


def held_dtype(dtype: DType) -> DType:
    held: DType = jax.dtypes.canonicalize_dtype(dtype)
    return held


def rebuilt(tree: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf, tree)


def key_words(key: Any) -> Any:
    """The integers of one random key, typed or raw."""
    try:
        words = jax.random.key_data(key)
    except TypeError:
        words = None
    if words is None or words.ndim != 1:
        raise TypeError("key= is one JAX random key, such as jax.random.key(0)")
    return jax.lax.bitcast_convert_type(jnp.asarray(words), jnp.int32)


def make_returnable(container: Any) -> None:
    """Let `jit` return a dict-like or a dataclass that JAX does not know, such as a transformers model's output."""
    cls: Any = type(container)
    is_dict = isinstance(container, dict)
    if not (is_dict or dataclasses.is_dataclass(cls)) or not jax.tree_util.all_leaves([container]):
        return

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        items = node if is_dict else {field.name: getattr(node, field.name) for field in dataclasses.fields(node)}
        return [(jax.tree_util.DictKey(key), value) for key, value in items.items()], tuple(items)

    def unflatten(keys: tuple[Any, ...], values: Any) -> Any:
        node = cls.__new__(cls)  # JAX puts all sorts of objects in a tree, which `__init__` might refuse.
        for key, value in zip(keys, values, strict=True):
            (cls.__setitem__ if is_dict else object.__setattr__)(node, key, value)
        return node

    with contextlib.suppress(ValueError):  # Another thread has just done it.
        jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
