"""How a backend indexes and assigns."""

import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._backends.protocol.keys import Key
from unidev._backends.protocol.windows import Window
from unidev._core.dtypes import LazyTable


class Indexing:
    """NumPy's way. A `value` fits the elements that it is for, or is one from `scalar`."""

    # Whether a slice with a negative step is a view.
    negative_steps = True
    # Whether an index array on the host that is out of bounds raises.
    checks_bounds = True
    # `scatter(native, placement, indices, values)` gives a new array.
    scatter: Callable[..., Any]

    def scalar(self, value: np.ndarray[Any, Any]) -> Any:
        """A 0-dimensional array of the right dtype, in the form that is assigned fastest."""
        return value[()]

    def from_numpy(self, values: np.ndarray[Any, Any], device: BackendDevice) -> Any:
        """A row-major array that nothing else refers to, as an index or a value at `device`."""
        return values if device.ordinal is None else device.backend.upload(values, device)

    def has_values(self, native: Any) -> bool:
        """False for what a transform or a compiler has put in an array's stead."""
        return True

    def clipped(self, index: Any, low: int, high: int) -> tuple[Any, Any]:
        """An index array brought within bounds that its dtype holds, and whether that changed it. No host wait."""
        inside = index.clip(low, high)
        return inside, (inside != index).any()

    def exceeds(self, device: BackendDevice, native: Any, low: int, high: int) -> Any:
        """Whether any integer is outside bounds that its dtype holds. No host wait, and no large temporary."""
        ops = device.ops
        least, most = (ops[name](native, axis=None, keepdims=False) for name in ("min", "max"))
        return self.either(device, ops["less"](least, low), ops["greater"](most, high))

    def either(self, device: BackendDevice, first: Any, second: Any) -> Any:
        """Of two flags that have values. The result has one too, even within a trace."""
        return device.ops["logical_or"](first, second)

    def take(self, device: BackendDevice, native: Any, key: Key, indices: Sequence[Any]) -> Any:
        """A copy of the elements that a key with arrays picks."""
        return device.ops["getitem"](key.expanded(native), key.filled(indices))

    def put(self, device: BackendDevice, native: Any, key: Key, indices: Sequence[Any], value: Any) -> None:
        device.ops["setitem"](key.expanded(native), key.filled(indices), value)

    def fill(self, device: BackendDevice, native: Any, value: Any) -> None:
        device.ops["setitem"](native, ..., value)

    def fill_many(self, device: BackendDevice, natives: Sequence[Any], values: Sequence[Any]) -> None:
        for native, value in zip(natives, values, strict=True):
            self.fill(device, native, value)

    def strides(self, native: Any) -> tuple[int, ...]:
        """In any unit."""
        return native.strides  # type: ignore[no-any-return]

    def is_view_of(self, result: Any, native: Any) -> bool:
        """Whether the framework knows them to be views of one array, even if they have no memory to show it."""
        return False

    # For mutable backends without negative steps

    def flip(self, native: Any, axes: Sequence[int]) -> Any:
        """A copy."""
        raise NotImplementedError

    def restride(self, native: Any, window: Window, likely: Callable[[], Any]) -> Any:
        """A view with no negative stride, offset from `native` in the unit of `strides`. It may be `likely()`."""
        raise NotImplementedError

    # For immutable backends. With `reuse`, nothing else can reach `native`, whose memory the result may take over.

    def gather(self, native: Any, window: Window) -> Any:
        """The elements in a window on `native`, taken as row-major, in new memory."""
        raise NotImplementedError

    def with_window(self, device: BackendDevice, native: Any, window: Window, value: Any, reuse: bool) -> Any:
        raise NotImplementedError

    def with_picks(
        self, device: BackendDevice, native: Any, key: Key, indices: Sequence[Any], value: Any, reuse: bool
    ) -> Any:
        raise NotImplementedError

    def is_gone(self, native: Any) -> bool:
        """Whether the user has had the array's memory freed."""
        raise NotImplementedError

    def together(self, device: BackendDevice, natives: list[Any]) -> list[Any]:
        """The operands of one operation at `device`, of which some are on other devices that share its memory."""
        return natives


def _load(backend: Backend) -> Indexing:
    return importlib.import_module(f"unidev._backends.{backend.name}.indexing").INDEXING  # type: ignore[no-any-return]


indexing_of = LazyTable(_load)
