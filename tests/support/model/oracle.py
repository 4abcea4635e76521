"""What a program knows of its arrays: the values that NumPy would give, and which native uses the promises cover."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


class Use(NamedTuple):
    """An access by native code, which unidev cannot see."""

    time: int
    array: "Array"
    writes: bool


@dataclass(eq=False)
class Buffer:
    """One piece of mutable memory, or one JAX value, with all its views."""

    uses: list[Use] = field(default_factory=list)
    # How often it has been written through unidev, and whether JAX has shared it since.
    writes: int = 0
    shared_with_jax: bool = False
    # For a JAX value: the mutable array whose memory it took, and that one's `writes` then.
    backing: "tuple[Array, int] | None" = None
    # The user's own array, if native work on it has not been shown to unidev yet.
    unseen: "Array | None" = None
    known: bool = False
    # Whether the stream of the user's own array follows every access so far.
    quiet: bool = True
    # Whether anything that outlives a borrow has been given the memory.
    aliased: bool = False
    borrows: int = 0
    # For a JAX value: how often it has been replaced.
    replaced: int = 0


@dataclass(eq=False)
class Array:
    """`kind` is "wrapped", or for a native array "own", "lent" (from `to`), "exported" (by DLPack) or "borrowed"."""

    name: str
    value: Any
    kind: str
    framework: str
    gpu: int
    expected: np.ndarray
    buffer: Buffer = field(default_factory=Buffer)
    writable: bool = True
    is_view: bool = False
    # For a native array: the number of the stream that it may be used on, and since when.
    stream: int | None = None
    since: int = 0
    has_moved: bool = False
    # For a borrow with no target: the `UniArray` whose pointer `value` is on.
    wrapper: Any = None

    @property
    def is_jax(self):
        return self.framework == "jax"

    def backing(self):
        """The mutable array whose memory this one is on, if any."""
        if not self.is_jax:
            return self
        if self.buffer.backing is None or self.is_view:
            return None
        array, writes = self.buffer.backing
        return array if array.buffer.writes == writes else None

    def memory(self):
        return (self.backing() or self).buffer

    def may_use_natively(self, writes):
        """The limit of the promises: two native users of one memory are ordered only by a hand-over between them."""
        memory = self.memory()
        if writes and (self.is_jax or not self.writable or memory.shared_with_jax):
            return False
        if self.kind == "own":
            return self.is_jax or (memory.quiet and not memory.borrows)
        return not any(
            (writes or use.writes) and use.time >= self.since and use.array.stream != self.stream for use in memory.uses
        )
