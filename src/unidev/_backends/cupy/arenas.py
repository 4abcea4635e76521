"""Where CuPy reuses a block. Its pool has an arena for each stream, and no public way to find a block's."""

import ctypes
import gc
import weakref
from typing import Any

from cupy.cuda import memory as allocators

from unidev._backends.cupy.blocks import Block
from unidev._core.cuda.streams import LEGACY, PER_THREAD, Stream

# Memory that came from an allocator, goes back to it with its last array, and takes attributes.
ALLOCATED = (allocators.PooledMemory, Block)

_object_at: Any = ctypes.py_object.from_address


def _find_chunk_field() -> int | None:
    """Where a `PooledMemory` has its chunk, which knows the arena. No attribute shows it."""
    try:
        chunk = allocators._Chunk(allocators.BaseMemory(), 0, 0, None)
        probe, word = allocators.PooledMemory(chunk, None), ctypes.sizeof(ctypes.c_void_p)
        words = (ctypes.c_size_t * (type(probe).__basicsize__ // word)).from_address(id(probe))
        return list(words).index(id(chunk)) * word if hasattr(chunk, "arena") else None
    except (AttributeError, TypeError, ValueError):
        return None


_CHUNK_FIELD = _find_chunk_field()

# By the weak reference that a pool's blocks have to it: its arenas, by stream handle.
_arenas_of: dict[weakref.ref[Any], dict[int, Any]] = {}


def is_reused_on(memory: Any, stream: Stream) -> bool:
    """Whether `memory` was allocated on `stream`. Another library's allocator is taken to use the default one."""
    handle = stream._handle
    if type(memory) is Block:
        return memory.stream is stream
    if type(memory) is allocators.MemoryAsync:
        native = memory.stream_ref()
        return native is not None and (native.ptr or LEGACY) == handle != PER_THREAD
    if type(memory) is not allocators.PooledMemory:
        return handle == LEGACY
    arenas = _arenas_of.get(memory.pool) or _find_arenas(memory.pool)
    reference = arenas.get(0 if handle == LEGACY else handle)
    if reference is None or handle == PER_THREAD:
        return False
    # A block keeps its arena in the table, so the only one there is its own.
    return len(arenas) == 1 or (
        _CHUNK_FIELD is not None and reference() is _object_at(id(memory) + _CHUNK_FIELD).value.arena
    )


def _find_arenas(pool: weakref.ref[Any]) -> dict[int, Any]:
    tables = [each for each in gc.get_referents(pool()) if type(each) is dict]
    return _arenas_of.setdefault(pool, tables[0]) if len(tables) == 1 else {}
