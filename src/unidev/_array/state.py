"""What a `UniArray` knows of its memory's other users.

Its `_state` is one of these. An operation on stream `s` may skip all bookkeeping when the state is `s` itself, or
when the state's `_reads_freely` (for a write, `_writes_freely`) is `s`.

- A `Stream`: nothing else refers to the memory, or it is immutable, and its last write is on that stream.
- A `Record`: mutable memory that other arrays may use too.
- A `Shared`: an immutable array on memory that another framework may write.
- A `Derived`: a view that its backend cannot express, whose value is computed from another `UniArray`.
"""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, Any, TypeAlias

from unidev._cuda.streams import Stream
from unidev._memory.record import Record

if TYPE_CHECKING:
    from unidev._array.array import UniArray


class Shared:
    __slots__ = ("record",)
    _reads_freely = _writes_freely = None

    def __init__(self, record: Record) -> None:
        self.record = record


class Derived(ABC):
    __slots__ = ()
    _reads_freely = _writes_freely = None

    @abstractmethod
    def refresh(self, view: "UniArray") -> None:
        """Bring `view._native` up to date with the array that it is a view of."""

    @abstractmethod
    def commit(self, view: "UniArray", value: Any) -> None:
        """Write a native array of the view's shape, dtype and place through to that array."""


State: TypeAlias = Stream | Record | Shared | Derived
