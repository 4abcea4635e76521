"""Makes it safe to delete a JAX array whose memory is exported.

`delete()` destroys the object that counts the exports. XLA then aborts on the CPU; on a GPU it frees the memory under
the export, and crashes when that ends. An export keeps its array, so the array is given an alias that keeps the count.
"""

from typing import Any

from jaxlib import _jax

from unidev._core import hooks


def alias_of(array: Any, committed: bool) -> Any:
    """Another array on the same buffer."""
    return _jax.ArrayImpl(array.aval, array.sharding, [array], committed, True)


def _install() -> None:
    original = _jax.ArrayImpl.delete

    def delete(array: Any) -> None:
        """Delete the array's buffers."""
        if array.is_deleted() and len(array.sharding.device_set) == 1:
            return  # It went with an alias, and can get none now.
        for shard in array._arrays or ():
            if not shard.is_deleted():
                shard._unidev_alias = alias_of(shard, True)
        original(array)

    _jax.ArrayImpl.delete = delete


def install() -> None:
    hooks.guarded("delete() under a view", _install)
