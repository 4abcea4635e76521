"""`agnostic`: a function written against `UniArray`, whose callers see only their own arrays."""

import functools
from collections.abc import Callable
from typing import Any, overload

from unidev._array.array import UniArray
from unidev._array.conversion import asarray
from unidev._array.operands import as_operand, choose_device
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.registry import backend_of_type
from unidev._bridge import templates
from unidev._bridge.call import as_array
from unidev._bridge.eager import caller_among
from unidev._bridge.fusion import Fuser
from unidev._bridge.targets import converter_to_kind_of
from unidev._exchange.to import to


@overload
def agnostic(function: Callable[..., Any], *, jit: bool = False) -> Callable[..., Any]: ...
@overload
def agnostic(*, jit: bool = False) -> Callable[[Callable[..., Any]], Callable[..., Any]]: ...
def agnostic(function: Callable[..., Any] | None = None, *, jit: bool = False) -> Callable[..., Any]:
    """Let a function that is written for `UniArray`s take any framework's arrays, and give back the same kind.

    Arrays may sit in any tree, and gradients pass through. Arguments of several kinds give the kind that a mixed
    operation would.

    With `jit=True`, XLA fuses the body and runs it on the caller's memory, with the dtypes of the caller's framework.
    As with `jax.jit`, it is traced once for each signature: what it closes over is fixed then, arguments that are no
    arrays are part of the signature, and it cannot branch on values. Where JAX is missing, it runs unfused.
    """
    if not isinstance(jit, bool):
        raise TypeError(f"jit= is True or False, not {jit!r}")
    if function is None:
        return functools.partial(agnostic, jit=jit)
    if not callable(function):
        raise TypeError(f"agnostic takes a function, not a {type(function).__name__}; jit= is a keyword")
    fuser = Fuser(function) if jit else None

    @functools.wraps(function)
    def agnostic_function(*args: Any, **kwargs: Any) -> Any:
        return call_agnostic(function, fuser, args, kwargs)

    return agnostic_function


def call_agnostic(body: Callable[..., Any], fuser: Fuser | None, args: Any, kwargs: Any) -> Any:
    arguments, passed = templates.cut_out_of_arguments(args, kwargs, _if_array)
    arrays = list(map(as_operand, passed))
    home = _home_of(arrays)
    fused = None if fuser is None or home is None else fuser.run(arguments, arrays, home)
    if fused is None:
        args, kwargs = templates.fill(arguments, arrays)
        template, results = templates.cut_out(body(*args, **kwargs), _if_array)
    else:
        template, results = fused
    if UniArray in map(type, passed):
        return templates.fill(template, list(map(asarray, results)))
    if fused is None or home is None or set(map(type, results)) != {home.array_type}:
        results = [_in_backend_of(home, result) for result in results]
    return templates.fill(template, list(map(converter_to_kind_of(passed), results)))


def _if_array(leaf: Any) -> Any:
    return None if as_array(leaf, backend_of_type[type(leaf)]) is None else leaf


def _home_of(arrays: list[UniArray]) -> BackendDevice | None:
    """As for mixed operands, of which those on a GPU come first."""
    if len(devices := {array._device for array in arrays}) == 1:
        return devices.pop()
    first = caller_among([(array._native, array._device) for array in arrays])
    if first is None:
        return None
    return choose_device([array for array in arrays if array._device.ordinal == first.ordinal])


def _in_backend_of(home: BackendDevice | None, result: Any) -> Any:
    """A body that has moved a result to another device of the caller's framework has done so on purpose."""
    backend = backend_of_type[type(result)] or asarray(result)._device.backend
    return to(result, backend.name if home is None or backend is home.backend else home.public)
