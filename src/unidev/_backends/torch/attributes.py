"""What an `nn.Module` holds beside its parameters and buffers, and how a run's changes to that are undone."""

import contextlib
from collections import deque
from collections.abc import Container, Iterator
from typing import Any, TypeAlias

import torch

# Each container, with a copy of it.
Snapshot: TypeAlias = list[tuple[Any, Any]]

_HOOK_TABLES = frozenset(name for name in vars(torch.nn.Module()) if "hook" in name)
# A longer container is data, such as a vocabulary, and no cache.
_MOST_ITEMS = 2_000


class Attributes:
    """Other objects than modules are looked into only if they are `private`, by their id."""

    def __init__(self, module: Any, private: Container[int]) -> None:
        self._containers: list[Any] = []
        self._tensors: list[Any] = []
        self.generators: list[Any] = []
        seen, left = set(map(id, (*module.parameters(), *module.buffers()))), [module]
        while left:
            if id(item := left.pop()) in seen:
                continue
            seen.add(id(item))
            if isinstance(item, torch.Tensor):
                self._tensors += [] if item.is_inference() else [item]
            elif isinstance(item, torch.Generator):
                self.generators.append(item)
            elif isinstance(item, dict | list | set | deque | tuple):
                if len(item) <= _MOST_ITEMS:
                    self._containers += [] if isinstance(item, tuple) else [item]
                    left += item.values() if isinstance(item, dict) else item
            elif isinstance(item, torch.nn.Module) or (id(item) in private and hasattr(item, "__dict__")):
                self._containers.append(vars(item))
                left += [value for name, value in vars(item).items() if name not in _HOOK_TABLES]

    def snapshot(self) -> Snapshot:
        return [(each, dict(each) if isinstance(each, dict) else list(each)) for each in self._containers]

    @contextlib.contextmanager
    def refusing_writes(self) -> Iterator[None]:
        """A write to a plain tensor cannot be undone after each run, since autograd may have saved the tensor."""
        before = [(tensor, tensor._version, tensor.detach().clone()) for tensor in self._tensors]
        try:
            yield
        finally:
            written = [(tensor, values) for tensor, version, values in before if tensor._version != version]
            for tensor, values in written:
                tensor.detach().copy_(values)
        if written:
            raise TypeError(
                "this module writes to a tensor that is a plain attribute; give that to register_buffer, "
                "so that it becomes part of the state"
            )


def restore(snapshot: Snapshot) -> None:
    """A dict is never empty meanwhile, as another thread may be reading a module's own."""
    for container, contents in snapshot:
        if type(contents) is dict:
            for key in container.keys() - contents.keys():
                del container[key]
            for key, value in contents.items():
                if key not in container or container[key] is not value:
                    container[key] = value
        elif list(map(id, container)) != list(map(id, contents)):
            container.clear()
            (container.update if isinstance(container, set) else container.extend)(contents)
