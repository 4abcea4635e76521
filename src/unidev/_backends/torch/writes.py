"""Sees which tensors one of torch's functions writes, before it does. Its name need not say: `batch_norm` writes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


def _storage_of(item: Any) -> Any:
    """One object for all views of a tensor, and None for anything that has no storage."""
    try:
        return torch.func.debug_unwrap(item).untyped_storage() if isinstance(item, torch.Tensor) else None
    except RuntimeError:
        return None


def _written_by(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    schema = operator._schema
    given = {argument.name: value for argument, value in zip(schema.arguments, args, strict=False)} | kwargs
    # This knows the operators whose schema hides a write, and the flags that decide whether they make it.
    info = torch._C._SchemaInfo(schema)
    for argument in schema.arguments:
        value = given.get(argument.name, argument.default_value)
        if type(value) is bool:
            info.add_argument_value(argument.name, value)
    written = [value for name, value in given.items() if info.is_mutable(name)]
    if schema.name == "aten::batch_norm_update_stats":
        written += args[1:3]
    elif schema.name.endswith("_") and not schema.name.endswith("__"):  # The collectives declare nothing.
        written += args[:1]
    return tree_leaves(written)  # type: ignore[no-any-return]


class _Watch(TorchDispatchMode):
    _watched = staticmethod(_written_by)

    def __init__(self, views: Sequence[Any], before_write: Callable[[int], None]) -> None:
        super().__init__()
        self._storages, self._before_write = [_storage_of(view) for view in views], before_write

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first call imports the compiler, which takes seconds.

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for written in map(_storage_of, self._watched(operator, args, kwargs or {})):
            for at, storage in enumerate(self._storages):
                if written is not None and written is storage:
                    self._before_write(at)
        return operator(*args, **(kwargs or {}))


class UseWatch(_Watch):
    """Tells of reads too."""

    supports_higher_order_operators = True
    _watched = staticmethod(lambda operator, args, kwargs: tree_leaves((args, kwargs)))


def call_watching(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    views: Sequence[Any],
    before_write: Callable[[int], None],
) -> Any:
    """Call `function`, and `before_write(i)` before it writes the memory of `views[i]`."""
    with _Watch(views, before_write):
        return function(*args, **kwargs)


def apart_from(views: Sequence[Any], result: Any) -> Any:
    """`result`, with a copy for each tensor on the memory of one of `views`."""
    storages = [storage for storage in map(_storage_of, views) if storage is not None]

    def is_view(item: Any) -> bool:
        return any(_storage_of(item) is storage for storage in storages)

    return tree_map_only(is_view, torch.clone, result) if any(map(is_view, tree_leaves(result))) else result
