"""The one walker of trees: lists, tuples, mappings, dataclasses, and what frameworks have registered as pytrees."""

import copy
import dataclasses
import functools
import operator
from collections import OrderedDict, UserDict, defaultdict, deque
from collections.abc import Callable, Iterable, Mapping, MutableMapping, Sequence
from types import MemberDescriptorType
from typing import Any, TypeAlias

MOST_NESTING = 64
MOST_ITEMS = 2_000_000

Path: TypeAlias = tuple[Any, ...]
# A container's keys and children, and how to make another like it from new children.
Node: TypeAlias = tuple[Iterable[Any], Sequence[Any], Callable[[list[Any]], Any]]

# Each gives the `Node` of an object whose type a framework has registered, or else None.
registries: list[Callable[[Any], Node | None]] = []

ATOMS = frozenset((bool, int, float, complex, str, bytes, type(None)))
_PLAIN = frozenset((dict, list, tuple))


class Leaf:
    """The base of classes that are never looked into, even though JAX has them as pytrees."""

    __slots__ = ()


class Tree:
    """A tree taken apart into its `leaves` and their `paths`. `is_leaf` is asked of all but Python's own types."""

    __slots__ = ("_items", "_root", "leaves", "paths")

    def __init__(self, tree: Any, is_leaf: Callable[[Any], bool]) -> None:
        self.leaves: list[Any] = []
        self.paths: list[Path] = []
        self._items = 0
        self._root = self._walk(tree, (), is_leaf)

    def _walk(self, item: Any, path: Path, is_leaf: Callable[[Any], bool]) -> Any:
        """The index of a leaf, or a container with its parts and how to rebuild it."""
        cls = type(item)
        stops = cls in ATOMS or (cls not in _PLAIN and (isinstance(item, Leaf) or is_leaf(item)))
        node = None if stops else _split(item)
        if node is None:
            self.leaves.append(item)
            self.paths.append(path)
            return len(self.leaves) - 1
        keys, children, rebuild = node
        self._items += len(children)
        if len(path) == MOST_NESTING:
            raise ValueError(
                f"this container holds itself, or is nested deeper than the limit of {MOST_NESTING} levels"
            )
        if self._items > MOST_ITEMS:
            raise ValueError(f"this container holds more than the limit of {MOST_ITEMS:,} items")
        parts = [self._walk(child, (*path, key), is_leaf) for key, child in zip(keys, children, strict=True)]
        return item, children, parts, rebuild

    def rebuilt(self, leaves: Sequence[Any], fresh: bool = False) -> Any:
        """The tree with other leaves. A container in which nothing changes is kept, unless `fresh` and mutable."""
        return _built(self._root, leaves, fresh, {})


def _built(part: Any, leaves: Sequence[Any], fresh: bool, made: dict[int, tuple[list[Any], Any]]) -> Any:
    """`made` has the children and the result for each container so far: one that stands in two places stays one."""
    if type(part) is int:
        return leaves[part]
    item, children, parts, rebuild = part
    new = [leaves[each] if type(each) is int else _built(each, leaves, fresh, made) for each in parts]
    if all(map(operator.is_, new, children)) and not (fresh and _is_mutable(item)):
        return item
    if id(item) not in made or not all(map(operator.is_, new, made[id(item)][0])):
        made[id(item)] = new, rebuild(new)
    return made[id(item)][1]


def _is_mutable(container: Any) -> bool:
    return isinstance(container, dict | list | UserDict | deque) or dataclasses.is_dataclass(container)


def _split(item: Any) -> Node | None:
    cls = type(item)
    if cls is list or cls is tuple:
        return range(len(item)), item[:], cls
    is_named_tuple = isinstance(item, tuple) and hasattr(cls, "_fields")
    if cls not in (dict, OrderedDict, defaultdict) and not is_named_tuple:
        for registry in registries:
            if (node := registry(item)) is not None:
                return node
    if isinstance(item, Mapping):
        keys = list(item)
        return keys, [item[key] for key in keys], functools.partial(_mapping_like, item, keys)
    if isinstance(item, list | tuple):
        return range(len(item)), list(item), functools.partial(_sequence_like, item)
    if dataclasses.is_dataclass(cls):
        names = [field.name for field in dataclasses.fields(item) if hasattr(item, field.name)]
        return names, [getattr(item, name) for name in names], functools.partial(_dataclass_like, item, names)
    return None


def _sequence_like(original: Any, children: list[Any]) -> Any:
    """The constructor is passed by, since it may take other arguments, or check or convert the items."""
    cls = type(original)
    if isinstance(original, list):
        result: Any = copy.copy(original)
        list.__setitem__(result, slice(None), children)
        return result
    try:
        result = tuple.__new__(cls, children)
    except TypeError:  # A class written in C.
        return cls(children)
    if hasattr(original, "__dict__"):
        vars(result).update(vars(original))
    return result


def _mapping_like(original: Any, keys: list[Any], values: list[Any]) -> Any:
    cls, items = type(original), dict(zip(keys, values, strict=True))
    if cls is dict:
        return items
    # A copy keeps attributes. That of another mapping would share the original's items, unless its class sees to it.
    copies = isinstance(original, dict) or (isinstance(original, MutableMapping) and hasattr(cls, "__copy__"))
    ways = [_copy_with, _construct, _construct_by_keyword] if copies else [_construct, _construct_by_keyword]
    for way in ways:
        try:
            result = way(original, items)
        except (AttributeError, NotImplementedError, TypeError, ValueError):
            continue
        if len(result) == len(items) and all(key in result for key in items):
            return result
    raise TypeError(
        f"a {cls.__name__} cannot be made from a dict of its items; pass dict(x), or register it as a pytree"
    )


def _copy_with(original: Any, items: dict[Any, Any]) -> Any:
    result = copy.copy(original)
    if result is original:
        raise TypeError("it is immutable")
    if getattr(original, "__dict__", None) is original:  # Its items are its attributes.
        result.__dict__ = result
    for key, value in items.items():
        result[key] = value
    return result


def _construct(original: Any, items: dict[Any, Any]) -> Any:
    return _with_attributes(type(original)(items), original)


def _construct_by_keyword(original: Any, items: dict[Any, Any]) -> Any:
    return _with_attributes(type(original)(**items), original)


def _with_attributes(result: Any, original: Any) -> Any:
    """Those that hold no items, which the constructor was not given."""
    held = set(map(id, original.values()))
    for name, value in getattr(original, "__dict__", {}).items():
        if type(value) in ATOMS and id(value) not in held and "hash" not in name:
            vars(result)[name] = value
    return result


def _dataclass_like(original: Any, names: list[str], values: list[Any]) -> Any:
    result = copy.copy(original)
    for name, value in zip(names, values, strict=True):
        object.__setattr__(result, name, value)  # It may be frozen.
    for name in getattr(original, "__dict__", {}).keys() - names:
        if isinstance(getattr(type(original), name, None), functools.cached_property):
            del vars(result)[name]  # It was computed from the old values.
    return result


def slots_of(kind: type) -> list[str]:
    """With those of its bases, and under their mangled names."""
    members = [vars(cls) for cls in kind.__mro__ if "__slots__" in vars(cls)]
    return [name for each in members for name, member in each.items() if type(member) is MemberDescriptorType]


def spelled(root: str, path: Path) -> str:
    return root + "".join(f"[{key!r}]" for key in path)


def name_path(error: Exception, root: str, path: Path) -> None:
    """Make an error about a leaf say which one."""
    if path and len(error.args) == 1 and type(error.args[0]) is str:
        error.args = (f"{spelled(root, path)}: {error.args[0]}",)
    elif path:
        error.add_note(f"This came from {spelled(root, path)}.")
