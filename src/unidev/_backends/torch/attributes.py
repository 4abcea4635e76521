"""What an `nn.Module` or its arguments hold beside parameters and buffers, and how a run's changes to it are undone."""

import contextlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

from unidev._core.device import BACKEND_NAMES
from unidev._core.trees import slots_of

# Containers, and the items of each.
Snapshot: TypeAlias = tuple[list[Any], list[Any]]

# A longer container is data, such as a vocabulary, and no cache.
_MOST_ITEMS = 2_000
# A larger tensor is not copied in case it is written, which could use up the memory.
_MOST_SPARE_ELEMENTS = 2**26
_LIBRARIES = frozenset((*sys.stdlib_module_names, *BACKEND_NAMES, "jaxlib", "numba", "unidev", "warp"))
_ABSENT = object()


class _Slots:
    """The slots of an object, as much like a dict as `restore` needs."""

    def __init__(self, owner: object) -> None:
        self._owner, self._names = owner, slots_of(type(owner))

    def keys(self) -> set[str]:
        return {name for name in self._names if hasattr(self._owner, name)}

    def get(self, name: str, default: Any = None) -> Any:
        return getattr(self._owner, name, default)

    __getitem__ = get

    def __setitem__(self, name: str, value: Any) -> None:
        object.__setattr__(self._owner, name, value)

    def __delitem__(self, name: str) -> None:
        object.__delattr__(self._owner, name)


_TABLES = dict, _Slots


def _may_hold_a_cache(item: Any) -> bool:
    """Not code, whose caches hold what it has compiled, nor a lock, a logger or an array."""
    is_plain = not callable(item) and type(item).__module__.partition(".")[0] not in _LIBRARIES
    return is_plain or isinstance(item, torch.nn.Module | SimpleNamespace)


class Attributes:
    """The containers, tensors and generators that `roots` lead to, other than by way of the `known` tensors."""

    def __init__(self, roots: Iterable[Any], known: Iterable[Any] = ()) -> None:
        self._containers: list[Any] = []
        self._tensors: list[Any] = []
        self.generators: list[Any] = []
        seen, left = set(map(id, known)), list(roots)
        while left:
            if id(item := left.pop()) not in seen:
                seen.add(id(item))
                left += self._take(item)

    def _take(self, item: Any) -> Iterable[Any]:
        """Returns what the item holds."""
        if isinstance(item, torch.Tensor):
            self._tensors += [] if item.is_inference() else [item]
        elif isinstance(item, torch.Generator):
            self.generators.append(item)
        elif isinstance(item, dict | list | set | deque | tuple):
            if len(item) <= _MOST_ITEMS:
                self._containers += [] if isinstance(item, tuple) else [item]
                return item.values() if isinstance(item, dict) else item
        elif _may_hold_a_cache(item):
            slots = _Slots(item)
            self._containers += [slots] if slots.keys() else []
            return [getattr(item, "__dict__", None), *dict(slots).values()]
        return ()

    def snapshot(self) -> Snapshot:
        """Hot path."""
        return self._containers, [_items_of(each) if each else () for each in self._containers]

    @contextlib.contextmanager
    def refusing_changes(self, message: str) -> Iterator[None]:
        """They are undone first. A write to a tensor cannot simply be undone after each run: autograd may save it."""
        before, versions = self.snapshot(), [each._version for each in self._tensors]
        spares = [each.detach().clone() if each.numel() <= _MOST_SPARE_ELEMENTS else None for each in self._tensors]
        try:
            yield
        finally:
            has_changed = restore(before)
            for tensor, version, spare in zip(self._tensors, versions, spares, strict=True):
                has_changed |= tensor._version != version
                if tensor._version != version and spare is not None:
                    tensor.detach().copy_(spare)
        if has_changed:
            raise TypeError(message)


def _items_of(container: Any) -> Any:
    return dict(container) if isinstance(container, _TABLES) else list(container)


def restore(snapshot: Snapshot) -> bool:
    """Returns whether anything had changed. A dict keeps its keys meanwhile, as a thread may read it. Hot path."""
    has_changed = False
    for container, items in zip(*snapshot, strict=True):
        if not (container or items):
            continue
        if type(items) is dict:
            for key in container.keys() - items.keys():
                del container[key]
                has_changed = True
            for key, value in items.items():
                if container.get(key, _ABSENT) is not value:
                    container[key], has_changed = value, True
        elif list(map(id, container)) != list(map(id, items)):
            container.clear()
            (container.update if isinstance(container, set | dict) else container.extend)(items)
            has_changed = True
    return has_changed
