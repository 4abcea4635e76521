"""Trees in which slots stand for arrays, so that a trace can keep them."""

from collections.abc import Callable, Sequence
from typing import Any

from unidev._backends.registry import backend_of_type
from unidev._core.trees import ATOMS, Path, Tree
from unidev._exchange.request import is_forwarding_pytree


class Slot:
    """Stands in a template for the array at one index of a flat list."""

    __slots__ = ("index",)

    def __init__(self, index: int) -> None:
        self.index = index


def _is_leaf(item: Any) -> bool:
    """A named tuple or a dataclass may itself describe an array, unless it has other fields too."""
    if type(item) is Slot:
        return True
    fields = getattr(item, "_fields", None) or getattr(item, "__dataclass_fields__", ())
    return hasattr(item, "shape") and hasattr(item, "dtype") and len(fields) <= 2 and not is_forwarding_pytree(item)


def _tree(tree: Any) -> Tree:
    return Tree(tree, _is_leaf)


def leaves(tree: Any) -> dict[Path, Any]:
    """Everything in `tree`, by its path. So dicts match by key, and a list matches a tuple."""
    found = _tree(tree)
    return dict(zip(found.paths, found.leaves, strict=True))


def without_none(found: dict[Path, Any]) -> dict[Path, Any]:
    return {path: leaf for path, leaf in found.items() if leaf is not None}


def cut_out(tree: Any, take: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
    """A template of `tree` with a slot for each leaf of which `take` makes something, and the list of those things."""
    taken: list[Any] = []
    return _cut(tree, take, taken), taken


def cut_out_of_arguments(args: Any, kwargs: Any, take: Callable[[Any], Any]) -> tuple[Any, list[Any]]:
    """`cut_out` for `(args, kwargs)`, with no walk for those that are arrays themselves. Hot path."""
    taken: list[Any] = []
    args = tuple([_cut(each, take, taken) for each in args])
    return (args, {name: _cut(each, take, taken) for name, each in kwargs.items()} if kwargs else {}), taken


def _cut(tree: Any, take: Callable[[Any], Any], taken: list[Any]) -> Any:
    if type(tree) in ATOMS or backend_of_type[type(tree)] is not None:
        return _slot_for(tree, take, taken)
    found = _tree(tree)
    return found.rebuilt([_slot_for(leaf, take, taken) for leaf in found.leaves])


def _slot_for(leaf: Any, take: Callable[[Any], Any], taken: list[Any]) -> Any:
    value = None if leaf is None else take(leaf)
    if value is None:
        return leaf
    taken.append(value)
    return Slot(len(taken) - 1)


def fill(template: Any, values: Sequence[Any]) -> Any:
    """Hot path."""
    if type(template) is Slot:
        return values[template.index]
    if type(template) in ATOMS:
        return template
    found = _tree(template)
    return found.rebuilt([values[leaf.index] if type(leaf) is Slot else leaf for leaf in found.leaves])


def detached(template: Any) -> Any:
    """`template` in containers of its own, which later changes to the caller's do not reach."""
    if type(template) is Slot:
        return template
    found = _tree(template)
    return found.rebuilt(found.leaves, fresh=True)


def slots(template: Any) -> dict[Path, int]:
    return {path: leaf.index for path, leaf in leaves(template).items() if type(leaf) is Slot}


def structure(template: Any) -> tuple[Any, ...]:
    """Equal for templates that are alike. It has a hash if their leaves do."""
    classes: list[type] = []

    def is_leaf(item: Any) -> bool:
        classes.append(type(item))
        return type(item) is Slot

    found = Tree(template, is_leaf)
    return *classes, *found.paths, *map(_as_key, found.leaves)


def structure_of_arguments(args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """`structure`, with no walk if all are positional arrays. Hot path."""
    return (len(args),) if not kwargs and set(map(type, args)) == {Slot} else structure((args, kwargs))


def _as_key(leaf: Any) -> tuple[type, Any]:
    """-0.0 is not 0.0, and one NaN is like another."""
    return type(leaf), None if type(leaf) is Slot else repr(leaf) if isinstance(leaf, float | complex) else leaf
