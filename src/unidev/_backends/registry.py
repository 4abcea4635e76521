"""Finds the backend of an array and the device that a target names."""

import importlib
import importlib.util
import operator
import sys
from collections.abc import Iterator
from typing import Any

from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._core import trees
from unidev._core.device import BACKEND_NAMES, Device, Target, parse_target
from unidev._core.dtypes import LazyTable
from unidev._core.errors import ExchangeError

# Each framework's array classes. They are looked up only in a framework that is already imported.
_ARRAY_CLASSES = {"numpy": ["ndarray"], "torch": ["Tensor"], "cupy": ["ndarray"], "jax": ["Array", "core.Tracer"]}
# Who takes GPU memory that no known framework owns.
_GPU_ADOPTERS = ("cupy", "torch", "jax")

_backends: dict[str, Backend] = {}


def backend_named(name: str) -> Backend:
    """Imports the framework if need be."""
    backend = _backends.get(name)
    if backend is None:
        if not is_installed(name):
            extra = "`cuda12` or `cuda13`" if name == "cupy" else f"`{name}`"
            raise ModuleNotFoundError(f"{name} is not installed; unidev's {extra} extra brings it", name=name)
        importlib.import_module(name)  # First, since a hook that follows its import may need the backend whole.
        backend = _backends[name] = importlib.import_module(f"{__package__}.{name}.memory").BACKEND
    return backend


def loaded_backends() -> list[Backend]:
    return list(_backends.values())


def imported_backends() -> list[Backend]:
    """Those whose framework the user has imported."""
    return [backend_named(name) for name in BACKEND_NAMES if name in _backends or sys.modules.get(name)]


def _split_registered(node: Any) -> trees.Node | None:
    return next(filter(None, (backend.split_tree(node) for backend in imported_backends())), None)


trees.registries.append(_split_registered)


def is_installed(name: str) -> bool:
    return name in _backends or importlib.util.find_spec(name) is not None


def _detect(cls: type) -> Backend | None:
    for name, paths in _ARRAY_CLASSES.items():
        module = sys.modules.get(name)
        if module and any(operator.attrgetter(path)(module) in cls.__mro__ for path in paths):
            return backend_named(name)
    return None


# `backend_of_type[type(x)]` is the backend of `x`, or None.
backend_of_type = LazyTable(_detect)


def gpu_adopters() -> Iterator[Backend]:
    """The installed backends that can use a GPU, in order of preference. Each is imported as it is reached."""
    for name in _GPU_ADOPTERS:
        if is_installed(name) and backend_named(name).count("cuda"):
            yield backend_named(name)


def host_device() -> BackendDevice:
    return backend_named("numpy").default_device()


def gpu_adopter() -> Backend:
    for backend in gpu_adopters():
        return backend
    raise ExchangeError("no installed framework sees a CUDA GPU; unidev's `cuda12` or `cuda13` extra brings CuPy")


def general_device(ordinal: int | None) -> BackendDevice:
    """The device that holds the most kinds of memory on the host or a GPU: NumPy's, or usually CuPy's."""
    return host_device() if ordinal is None else gpu_adopter().device("cuda", ordinal)


def as_target(device: Any) -> Target:
    """What a string, a `Device` or a framework's own device object names."""
    if isinstance(device, str):
        return parse_target(device)
    if isinstance(device, Device):
        return device._target
    for backend in imported_backends():
        if target := backend.target_of(device):
            return target
    raise TypeError(f"a device is a string such as 'cupy' or 'torch:cuda:0', or a Device, not {device!r}")


def resolve_device(device: Any, origin: BackendDevice | None = None) -> BackendDevice:
    """The backend device that `device` names for an array now at `origin`, or for a new one. Hot path."""
    if origin is None or type(device) is not str:
        return _resolve(as_target(device), origin)
    backend_device = origin.targets.get(device)
    if backend_device is None:
        target = parse_target(device)
        backend_device = _resolve(target, origin)
        is_upload = backend_device.ordinal is not None and origin.ordinal is None
        # An upload that names none of several GPUs goes to the one that is current then.
        if not (is_upload and target.number is None and backend_device.backend.count("cuda") > 1):
            origin.targets[device] = backend_device
    return backend_device


def _resolve(target: Target, origin: BackendDevice | None) -> BackendDevice:
    name, kind, number = target
    backend = backend_named(name) if name else _backend_for(str(kind), origin)
    if origin is None:
        if kind is None:
            return backend.default_device()
    elif backend is origin.backend and number is None and kind in (None, origin.public.kind):
        return origin
    elif origin.sharded and backend is not origin.backend and number is None and kind != "cpu":
        raise ExchangeError(
            f"this array is sharded over several devices, and {backend.name} holds an array on one; "
            "name the device to gather it on, as in 'torch:cuda:0', 'torch:cpu' or 'numpy'"
        )
    elif kind is None:
        here, elsewhere = ("cpu", "cuda") if origin.ordinal is None else ("cuda", "cpu")
        kind = here if backend.count(here) else elsewhere
    if number is None and kind == "cuda" and backend.count(kind):
        number = backend.current_gpu() if origin is None or origin.ordinal is None else origin.ordinal
    return backend.device(kind, number or 0)


def _backend_for(kind: str, origin: BackendDevice | None) -> Backend:
    """A device with no backend keeps the array's own, if that can work there."""
    if origin is not None and origin.backend.count(kind):
        return origin.backend
    return backend_named("numpy") if kind == "cpu" else gpu_adopter()
