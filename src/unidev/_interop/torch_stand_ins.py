"""What `torch.compile` traces in place of unidev's operations.

Its tracer reads Python bytecode, and knows neither NumPy dtypes as keys nor buffers and streams. So each operation
enters the graph as one call, `_perform`, which the compiler's next stage runs on its own stand-ins for tensors and
thereby resolves into torch operations. A compiled function counts as native work on torch's current stream.

Arguments go in as a "recipe" of plain values beside a list of tensors, and results come back the same way.
"""

import functools
import sys
import threading
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from unidev._array import conversion, export, indexing, inplace, native_operators, operands, operators, views
from unidev._array.array import UniArray, namespace_of
from unidev._array.numpy_methods import NumPyMethods
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.registry import resolve_device
from unidev._backends.torch.compiler import Uncompiled, follow_all_operators, leave_uncompiled, trace_instead
from unidev._backends.torch.indexing import owner_of
from unidev._backends.torch.memory import BACKEND, FROM_TORCH, TO_TORCH
from unidev._bridge.agnostic import call_agnostic
from unidev._core.device import BACKEND_NAMES, Device
from unidev._core.dtypes import NAMES, as_dtype, named
from unidev._core.errors import ReadOnlyError
from unidev._exchange.to import explain, memory_of, moved, to
from unidev._exchange.wrapper import UNTRACKED, new_wrapper, public_native
from unidev._functions import EXTENSIONS, FUNCTIONS
from unidev._functions import namespace as _namespace
from unidev._functions.arguments import result_type_at

_operations: list[Callable[..., Any]] = []
# Results that are no arrays, such as a device or a dtype, by a label under which traced code can read them.
_objects = SimpleNamespace()
_latest = threading.local()

_PLAIN = (bool, int, float, complex, str, type(None), type(...), torch.dtype, torch.device)
# The modules through which calls reach real memory and other frameworks.
_ON_MEMORY = (
    "unidev._core.",
    "unidev._exchange.",
    "unidev._backends.protocol.backend",
    *(f"unidev._backends.{name}.memory" for name in BACKEND_NAMES),
    *(f"unidev._array.{name}" for name in ("conversion", "dispatch", "export")),
    *(f"unidev._interop.{name}" for name in ("prefetch", "processes.")),
)


# Traced by the compiler


def _stand_in(operation: Callable[..., Any], written: int | None = None) -> Callable[..., Any]:
    """`written` is the position of the argument that the operation changes."""
    number = len(_operations)
    _operations.append(operation)

    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if written is not None and views.unreversed(args[written])[0]._buffer.immutable:
            raise ReadOnlyError("this array is a view of JAX memory; write to a copy instead")
        tensors: list[Any] = []
        owners: list[Any] = []
        recipe = _packed((args, tuple(kwargs.values())), tensors, owners)
        results = _perform(number, tuple(kwargs), recipe, *tensors)
        return _rebuilt(_latest_recipe(), results, owners)

    return stand_in


def _packed(item: Any, tensors: list[Any], owners: list[Any]) -> Any:
    if isinstance(item, _PLAIN):
        return "plain", item
    if type(item) is UniArray:
        if item._device.backend is not BACKEND:
            raise TypeError("under torch.compile every UniArray must be torch's; move this one with to_device first")
        forward, axes = views.unreversed(item)
        tensors.append(forward._native)
        owners.append(forward)
        return "array", len(tensors) - 1, axes
    if isinstance(item, (torch.Tensor, np.ndarray)):
        tensors.append(item if isinstance(item, torch.Tensor) else torch.as_tensor(item))
        owners.append(None)
        return "tensor", len(tensors) - 1
    if isinstance(item, (tuple, list)):
        return ("list" if isinstance(item, list) else "tuple", *[_packed(part, tensors, owners) for part in item])
    if isinstance(item, dict):
        return ("dict", *[_packed(part, tensors, owners) for part in item.items()])
    if isinstance(item, slice):
        return ("slice", *[_packed(part, tensors, owners) for part in (item.start, item.stop, item.step)])
    if isinstance(item, Device):
        return "device", item._text
    if isinstance(item, BackendDevice):
        return "backend device", item.public._text
    if isinstance(item, (np.dtype, type)):
        return "dtype", item.name if isinstance(item, np.dtype) else np.dtype(item).name
    raise TypeError("under torch.compile, unidev takes arrays, Python numbers, dtypes, devices and sequences of those")


def _rebuilt(recipe: Any, results: Any, owners: list[Any]) -> Any:
    kind = recipe[0]
    if kind == "plain":
        return recipe[1]
    if kind == "object":
        return getattr(_objects, recipe[1])
    if kind == "dict":
        return {key: _rebuilt(part, results, owners) for key, part in recipe[1:]}
    if kind == "sequence":
        items = [_rebuilt(part, results, owners) for part in recipe[2:]]
        cls = getattr(_objects, recipe[1])
        return cls(items) if cls is tuple or cls is list else cls(*items)
    at, source = recipe[1], None if recipe[2] is None else owners[recipe[2]]
    if source is not None and source._private_on is not None:
        source._private_on = None  # It is no longer the only array on its memory.
    if kind == "tensor":
        return results[at]
    buffer = UNTRACKED if source is None else source._buffer
    return views.reversed_view(new_wrapper(results[at], getattr(_objects, recipe[3]), None, buffer), recipe[4])


def _stays_in_torch(item: Any) -> bool:
    if type(item) in (dict, list, tuple):
        return all([_stays_in_torch(part) for part in (item.values() if type(item) is dict else item)])  # noqa: C419
    return item._device.backend is BACKEND if type(item) is UniArray else isinstance(item, (torch.Tensor, *_PLAIN))


def _to(x: Any, target: Any, **options: Any) -> Any:
    """Any other framework is met outside the graph."""
    name = target._text if isinstance(target, Device) else target
    is_torch = isinstance(name, str) and name.lower().startswith("torch")
    if is_torch and _stays_in_torch(x) and options.get("out") is None and options.get("stream") is None:
        return _to_in_graph(x, target, **options)
    return _TO_OUTSIDE.call(x, target, **options)


_to_in_graph, _TO_OUTSIDE = _stand_in(to), Uncompiled(functools.partial(to))


def _call_agnostic(body: Callable[..., Any], fuser: Any, args: Any, kwargs: Any) -> Any:
    """torch's compiler fuses the body with the code around it."""
    if not _stays_in_torch((args, kwargs)):
        return _AGNOSTIC_OUTSIDE.call(body, fuser, args, kwargs)
    is_wrapped = any([type(leaf) is UniArray for leaf in pytree.tree_leaves((args, kwargs))])  # noqa: C419
    args, kwargs = pytree.tree_map_only(torch.Tensor, conversion.asarray, (args, kwargs))
    results = body(*args, **kwargs)
    return results if is_wrapped or isinstance(results, _PLAIN) else to(results, "torch")


_AGNOSTIC_OUTSIDE = Uncompiled(functools.partial(call_agnostic))


def _is_operand(obj: Any) -> bool:
    return isinstance(obj, (UniArray, torch.Tensor, np.ndarray, int, float, complex))


# Run by the compiler


@torch.compiler.assume_constant_result
def _latest_recipe() -> Any:
    return _latest.recipe


@torch.compiler.allow_in_graph
def _perform(number: int, keywords: tuple[str, ...], recipe: Any, *tensors: Any) -> tuple[Any, ...]:
    args, values = _unpacked(recipe, tensors)
    result = _operations[number](*args, **dict(zip(keywords, values, strict=True)))
    results: list[Any] = []
    _latest.recipe = _described(result, results, tensors)
    return tuple(results)


def _unpacked(recipe: Any, tensors: tuple[Any, ...]) -> Any:
    kind, *parts = recipe
    if kind == "array":
        return views.reversed_view(operands.wrap_operand(tensors[parts[0]]), parts[1])
    if kind == "tensor":
        return tensors[parts[0]]
    if kind == "dict":
        return dict(_unpacked(part, tensors) for part in parts)
    if kind in ("tuple", "list", "slice"):
        items = [_unpacked(part, tensors) for part in parts]
        return slice(*items) if kind == "slice" else items if kind == "list" else tuple(items)
    if kind == "plain":
        # A number that varies between calls becomes part of what the graph is compiled for.
        return {torch.SymInt: int, torch.SymFloat: float}.get(type(parts[0]), lambda same: same)(parts[0])
    return {"device": Device, "backend device": resolve_device, "dtype": named}[kind](parts[0])  # type: ignore[operator]


def _described(result: Any, results: list[Any], given: tuple[Any, ...]) -> Any:
    if type(result) is UniArray or isinstance(result, torch.Tensor):
        forward, axes = views.unreversed(result) if type(result) is UniArray else (None, ())
        tensor = result if forward is None else forward._native
        if not isinstance(tensor, torch.Tensor):
            raise TypeError("under torch.compile a new array must be torch's; pass device=, or use its namespace")
        results.append(tensor)
        source = next((at for at, other in enumerate(given) if owner_of(other) is owner_of(tensor)), None)
        if forward is None:
            return "tensor", len(results) - 1, source
        return "array", len(results) - 1, source, _label(forward._device), axes
    if isinstance(result, dict):
        return ("dict", *[(key, _described(item, results, given)) for key, item in result.items()])
    if isinstance(result, (tuple, list)):
        return ("sequence", _label(type(result)), *[_described(item, results, given) for item in result])
    return ("plain", result) if type(result) in _PLAIN else ("object", _label(result))


def _label(found: Any) -> str:
    label = f"object_{id(found)}"
    setattr(_objects, label, found)
    return label


# These would otherwise pass through NumPy's memory, or look at where memory lies.


def _as_tensor(item: Any, device: BackendDevice, dtype: Any = None) -> Any:
    if isinstance(item, (list, bool)) or (dtype is not None and isinstance(item, tuple)):
        return torch.tensor(item, dtype=dtype, device=device.native_device)
    return item


def _key(key: Any, device: BackendDevice) -> Any:
    return tuple(_as_tensor(part, device) for part in key) if isinstance(key, tuple) else _as_tensor(key, device)


def _apart(value: Any) -> Any:
    """An operand of a write may overlap the array. The compiler drops this copy where it does not."""
    if type(value) is UniArray:
        value = public_native(value)
    return value.clone() if isinstance(value, torch.Tensor) else value


def _get_item(array: UniArray, key: Any) -> UniArray:
    return indexing.get_item(array, _key(key, array._device))


def _set_item(array: UniArray, key: Any, value: Any) -> None:
    device = array._device
    indexing.set_item(array, _key(key, device), _apart(_as_tensor(value, device, array._native.dtype)))


def _update(name: str, array: UniArray, other: Any) -> None:
    inplace.update(name, array, _apart(other))


def _asarray(obj: Any, /, *, dtype: Any = None, device: Any = None, **options: Any) -> Any:
    if device is None or type(obj) is UniArray or isinstance(obj, torch.Tensor):
        return conversion.asarray(obj, dtype=dtype, device=device, **options)
    dtype = None if dtype is None else TO_TORCH[as_dtype(dtype)]
    return operands.wrap_operand(torch.tensor(obj, dtype=dtype, device=resolve_device(device).native_device))


def install() -> None:
    follow_all_operators(UniArray)
    extended = [getattr(module, name) for module in EXTENSIONS.values() for name in module.__all__]
    opaque = [*FUNCTIONS.values(), *extended, operators.unary, operators.binary, views.permuted, resolve_device]
    opaque += [result_type_at, memory_of, moved, conversion.to_device, _namespace.namespace, namespace_of]
    stand_ins: dict[Any, Any] = {function: _stand_in(function) for function in opaque}
    methods = [getattr(member, "fget", member) for name, member in vars(NumPyMethods).items() if name[0] != "_"]
    stand_ins |= {method: _stand_in(method) for method in methods}
    stand_ins |= {each: torch.compiler.disable(functools.partial(each)) for each in (explain, export.to_capsule)}
    stand_ins |= {
        to: _to,
        call_agnostic: _call_agnostic,
        conversion.asarray: _stand_in(_asarray),
        indexing.get_item: _stand_in(_get_item),
        indexing.set_item: _stand_in(_set_item, written=0),
        inplace.update: _stand_in(_update, written=1),
        operands.is_operand: _is_operand,
        native_operators.needs_watching: lambda *arguments: False,  # A compiled function counts as native work.
    }
    for original, stand_in in stand_ins.items():
        trace_instead(original, stand_in)
    operators.watch(trace_instead)
    for name, module in sys.modules.copy().items():
        if name.startswith(_ON_MEMORY):
            leave_uncompiled(module)
    # A table that grew later would invalidate what has been compiled.
    for name in NAMES.intersection(vars(torch)):
        FROM_TORCH[getattr(torch, name)]
