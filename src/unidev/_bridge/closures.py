"""Notices when an array or a number that a function closes over changes between the forward and the backward pass."""

import contextlib
import functools
import gc
import itertools
import sys
import threading
import weakref
from collections import defaultdict, deque
from collections.abc import Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MappingProxyType, MethodType, ModuleType
from typing import Any, TypeAlias

import numpy as np

from unidev._backends.protocol.backend import Backend
from unidev._backends.protocol.transforms import Memo, transforms_of
from unidev._backends.registry import backend_of_type
from unidev._core.trees import ATOMS, slots_of
from unidev._exchange.wrapper import Wrapper, inspected_native

# A fingerprint of each array and number, by the names that lead to it.
Marks: TypeAlias = dict[tuple[Any, ...], Any]
# Whether each module is in `train()`. BatchNorm writes its statistics then, and otherwise depends on them.
Modes: TypeAlias = tuple[bool, ...]

_NUMBERS = frozenset((bool, int, float, complex, *(np.dtype(code).type for code in "?bhilqBHILQefdFD")))
_MOST_STATES = 64
_MOST_OBJECTS = 200_000
# Plain data is passed over in a container with more items than the first, or the second once the walk is crowded.
_MANY_ITEMS, _FEW_ITEMS = 2_000, 16
_CROWD = 20_000
_PLAIN_DEPTH = 16
_MAPPINGS = (dict, MappingProxyType)
_CONTAINERS = (*_MAPPINGS, list, tuple, deque, set, frozenset)


class History:
    """The states, in each forward pass of one call, of the arrays that `roots` lead to.

    `scratch` has the arrays that each rule, and the body in each of its `Modes`, write themselves, which may change.
    See `fingerprints` for `may_wait`.
    """

    def __init__(self, name: str, roots: Mapping[Any, Any], scratch: dict[Any, set[Any]], may_wait: bool) -> None:
        self._name, self._roots, self._scratch, self._may_wait = name, roots, scratch, may_wait
        self._states: dict[int, tuple[Modes, Marks]] = {}
        self._latest, self._lock = 0, threading.Lock()

    def _marks(self, modes: Modes | None) -> Marks:
        return {path: mark for marks in self._marks_by_backend(modes, True).values() for path, mark in marks.items()}

    def _marks_by_backend(self, modes: Modes | None, with_numbers: bool) -> dict[Backend | None, Marks]:
        scratch = self._scratch_in(modes)
        arrays: defaultdict[Backend, dict[tuple[Any, ...], Any]] = defaultdict(dict)
        numbers: Marks = {}
        names = {"training"}  # torch's own code is not looked into.
        tables = []
        for count, (path, item) in enumerate(objects_under(self._roots)):
            if count == _MOST_OBJECTS:
                raise RuntimeError(
                    f"{self._name} closes over more than {_MOST_OBJECTS:,} objects{_named(path)}, too many to check "
                    "for changes between the forward and the backward pass; let it close over only what it uses"
                )
            native = inspected_native(item) if isinstance(item, Wrapper) else item
            if (backend := backend_of_type[type(native)]) is not None:
                if path not in scratch:
                    arrays[backend][path] = native
            elif type(item) in _NUMBERS:
                numbers[path] = item
            elif type(item) is FunctionType:
                names |= _names_in(item.__code__)
            elif isinstance(item, _MAPPINGS) and len(item) > _FEW_ITEMS:
                tables.append((path, item))
        marks: dict[Backend | None, Marks] = {}
        for backend, found in arrays.items():
            fingerprints = transforms_of(backend).fingerprints(list(found.values()), self._may_wait)
            marks[backend] = dict(zip(found, fingerprints, strict=True))
        if with_numbers:  # A trainer's other attributes, such as its latest loss, may change.
            for path, table in tables:
                numbers |= {(*path, key): table[key] for key in table.keys() & names if type(table[key]) in _NUMBERS}
            named = [at for at in numbers if _last_name(at) in names and at not in scratch]
            marks[None] = {at: repr(numbers[at]) for at in named}
        return marks

    def _scratch_in(self, modes: Modes | None) -> set[Any]:
        learned = self._scratch.copy().items()
        return set().union(*(paths for (_, its_modes), paths in learned if its_modes in (None, modes)))

    @contextlib.contextmanager
    def learning(self, role: str, modes: Modes | None = None) -> Iterator[None]:
        """Around a run of the body or a rule. The first shows what that one writes."""
        before = None if (role, modes) in self._scratch else self._marks(modes)
        yield
        if before is not None:
            self._scratch[role, modes] = {path for path, mark in self._marks(modes).items() if before.get(path) != mark}

    @contextlib.contextmanager
    def forward_pass(self, memo: Memo) -> Iterator[None]:
        """Gives `memo` a number for the state after it. 0 stands for one with nothing to check."""
        objects = itertools.islice(objects_under(self._roots), _MOST_OBJECTS)
        modes = tuple([item for path, item in objects if type(item) is bool and path[-1] == "training"])
        with self.learning("body", modes):
            yield
        state = modes, self._marks(modes)
        with self._lock:
            if state != self._states.get(self._latest, ((), {})):
                self._latest += 1
                self._states[self._latest] = state
                self._states.pop(self._latest - _MOST_STATES, None)
            memo.stamp = self._latest

    def check(self, memo: Memo, guarded: Backend | None = None) -> list[tuple[Any, Any]]:
        """Raises unless the state is the one that the forward pass of `memo` saw.

        With `guarded`, the body does not run again. So no number matters, and that framework's arrays only if its
        record has saved them: of those that have changed, it returns the old and the new fingerprint.
        """
        stamp = memo.stamp if memo.read_stamp is None else self._latest if self._latest < 2 else memo.read_stamp()
        if not stamp:
            return []
        modes, before = self._states.get(stamp, (None, None))
        by_backend = self._marks_by_backend(modes, guarded is None)
        own = {} if guarded is None else by_backend.pop(guarded, {})
        now = {path: mark for marks in by_backend.values() for path, mark in marks.items()}
        changed = [path for path, mark in (before or {}).items() if now.get(path, mark) != mark]
        if changed or (before is None and (guarded is None or now)):
            which = _named(changed[0]) if changed else ""
            raise RuntimeError(
                f"a value that {self._name} closes over{which} has changed "
                "since the forward pass, so the gradient would be wrong; change it after the backward pass, "
                "or pass it as an argument"
            )
        return [(mark, own[path]) for path, mark in (before or {}).items() if own.get(path, mark) != mark]


def _last_name(path: tuple[Any, ...]) -> str | None:
    """An item of a list goes by the list's name."""
    return next((key for key in reversed(path) if type(key) is str), None)


def _named(path: tuple[Any, ...]) -> str:
    names = [key for key in path[1:] if isinstance(key, str) and key[:1] != "_"]
    return f" ({'.'.join(names)})" if names else ""


def arrays_under(roots: Mapping[Any, Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    for path, item in objects_under(roots):
        native = inspected_native(item) if isinstance(item, Wrapper) else item
        if backend_of_type[type(native)] is not None:
            yield path, native


def objects_under(roots: Mapping[Any, Any]) -> Iterator[tuple[tuple[Any, ...], Any]]:
    """Of the user's modules, classes and long attributes, it follows only what some function on the way names."""
    queue: deque[tuple[tuple[Any, ...], Any]] = deque(((key,), root) for key, root in roots.items())
    seen: dict[int, Any] = {}
    names: set[str] = set()
    # The path to each of those, and its members that have not been followed.
    scopes: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
    while queue:
        path, item = queue.popleft()
        if type(item) in weakref.ProxyTypes and not _is_alive(item):
            item = None
        if type(item) in _NUMBERS:
            yield path, item
        elif type(item) not in ATOMS and id(item) not in seen:
            seen[id(item)] = item
            yield path, item
            if isinstance(item, ModuleType | type):
                scopes += [(path, dict(vars(each))) for each in _own_scopes(item)]
            elif backend_of_type[type(item)] is None and not isinstance(item, Wrapper):
                if type(item) is FunctionType:
                    names |= _names_in(item.__code__)
                if long := _long_attributes(item):
                    scopes.append((path, long))
                queue.extend(
                    ((*path, key), part)
                    for key, part in _parts(item, seen, len(seen) + len(queue) > _CROWD)
                    if (type(part) not in ATOMS or type(part) in _NUMBERS) and not (long and long.get(key) is part)
                )
        if not queue:
            queue.extend(((*at, key), left.pop(key)) for at, left in scopes for key in sorted(left.keys() & names))


def _long_attributes(item: Any) -> dict[str, Any]:
    """Those of an object of the user's that may be a dataset. torch's own code names a module's tables."""
    if type(item) is FunctionType or _is_library(type(item).__module__):
        return {}
    return {
        name: part
        for name, part in getattr(item, "__dict__", {}).items()
        if type(part) in _CONTAINERS and len(part) > _MANY_ITEMS and name not in ("_modules", "_parameters", "_buffers")
    }


def _is_alive(proxy: Any) -> bool:
    try:
        return hasattr(proxy, "__class__")
    except ReferenceError:
        return False


def _own_scopes(item: Any) -> list[Any]:
    """A module, or a class and its bases, unless a library has defined them."""
    if isinstance(item, ModuleType):
        return [] if _is_library(vars(item).get("__name__")) else [item]
    return [cls for cls in item.__mro__ if not _is_library(cls.__module__)]


@functools.lru_cache(1024)
def _is_library(module: Any) -> bool:
    file = getattr(sys.modules.get(module), "__dict__", {}).get("__file__") or ""
    package = str(module).partition(".")[0]
    return package in sys.stdlib_module_names or "-packages" in file or f"{package}.".startswith(_FRAMEWORKS)


def _items(container: Collection[Any], seen: Mapping[int, Any], is_crowded: bool) -> Iterator[tuple[Any, Any]]:
    """With their keys, but for long runs of plain data."""
    is_mapping = isinstance(container, Mapping)
    values = list(container.values() if isinstance(container, Mapping) else container)
    if len(values) <= (_FEW_ITEMS if is_crowded else _MANY_ITEMS):
        yield from zip(list(container) if is_mapping else itertools.count(), values, strict=False)
        return
    keys: Any = None if is_mapping else range(len(values))
    for start in range(0, len(values), _MANY_ITEMS):
        run = slice(start, start + _MANY_ITEMS)
        if not _is_plain(values[run], seen):
            keys = keys or list(container)
            yield from zip(keys[run], values[run], strict=False)


def _is_plain(level: list[Any], seen: Mapping[int, Any]) -> bool:
    """Whether these lead to no array and no code, but through what is `seen`. It runs no Python for each object."""
    for _ in range(_PLAIN_DEPTH):
        kinds = {kind for kind in set(map(type, level)) - ATOMS if not issubclass(kind, type)}
        if not kinds:
            return True
        inner = list(itertools.compress(level, map(kinds.__contains__, map(type, level))))
        by_id = dict(zip(map(id, inner), inner, strict=True))
        for key in by_id.keys() & seen.keys():
            del by_id[key]
        if any(map(_may_hold_weights, set(map(type, by_id.values())))):
            return False
        level = gc.get_referents(*by_id.values())
    return False


def _may_hold_weights(kind: type) -> bool:
    is_code = issubclass(kind, ModuleType) or any("__call__" in vars(cls) for cls in kind.__mro__)
    return is_code or hasattr(kind, "forward") or issubclass(kind, Wrapper) or backend_of_type[kind] is not None


def _parts(item: Any, seen: Mapping[int, Any], is_crowded: bool) -> Iterable[tuple[Any, Any]]:
    if isinstance(item, _CONTAINERS):
        items = _items(item, seen, is_crowded) if item else ()
        is_standard = type(item).__module__ in ("builtins", "collections")
        return items if is_standard else itertools.chain(items, _members(item))
    if isinstance(item, FunctionType):
        return _named_by(item)
    if isinstance(item, MethodType):
        return ("self", item.__self__), ("_function", item.__func__)
    if isinstance(item, functools.partial):
        return ("_function", item.func), *enumerate(item.args), *item.keywords.items()
    if isinstance(item, property | staticmethod | classmethod):
        return [("_function", item.fget if isinstance(item, property) else item.__func__)]
    if type(item).__module__.startswith(_NO_WEIGHTS):
        return [("_wrapped", getattr(item, "__dict__", {}).get("__wrapped__"))]
    return _members(item)


def _members(item: Any) -> list[tuple[Any, Any]]:
    methods = [(name, getattr(type(item), name, None)) for name in ("__call__", "forward")]
    return [
        *getattr(item, "__dict__", {}).items(),
        *((name, getattr(item, name, None)) for name in slots_of(type(item))),
        *(pair for pair in methods if isinstance(pair[1], FunctionType)),
        ("_class", None if _is_library(type(item).__module__) else type(item)),
    ]


# Packages whose own objects and functions lead far, and to nobody's weights.
_NO_WEIGHTS = ("unidev.", "numba.", "warp.", "triton.", "jax.", "jaxlib.", "logging", "threading", "_pytest.")
_FRAMEWORKS = (*_NO_WEIGHTS, "torch.", "numpy.", "cupy.", "scipy.")


def _named_by(function: FunctionType) -> Iterator[tuple[Any, Any]]:
    yield "_wrapped", getattr(function, "__wrapped__", None)
    if function.__globals__.get("__name__", "").startswith(_FRAMEWORKS):
        return
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # The cell is empty.
            yield name, cell.cell_contents
    yield "_defaults", function.__defaults__
    yield "_keyword_defaults", function.__kwdefaults__
    for name in _global_names(function.__code__):
        yield name, function.__globals__.get(name)


@functools.lru_cache(1024)
def _names_in(code: CodeType) -> frozenset[str]:
    """Of the variables, attributes and keys that it may read."""
    inner = [_names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    keys = [each for each in code.co_consts if isinstance(each, str)]
    return frozenset((*code.co_names, *code.co_freevars, *keys)).union(*inner)


@functools.lru_cache(1024)
def _global_names(code: CodeType) -> list[str]:
    import dis

    own = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
    return own + [name for inner in code.co_consts if isinstance(inner, CodeType) for name in _global_names(inner)]
