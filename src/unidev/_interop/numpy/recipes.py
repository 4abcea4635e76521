"""Functions that not every backend has: NumPy's runs NumPy's own, and the others a recipe in the standard's terms."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator
from typing import Annotated, Any, TypeVar

import numpy as np

from unidev._array.array import UniArray
from unidev._array.checks import can_check
from unidev._array.conversion import asarray
from unidev._array.operands import choose_device
from unidev._core.dtypes import IS_SUPPORTED, kind_rank
from unidev._core.layout import MAX_DIMENSIONS
from unidev._exchange.wrapper import public_native
from unidev._functions.arguments import with_64_bits
from unidev._interop.numpy.arguments import IMPLEMENTATIONS, cast, deliver, placed, setting

_Function = TypeVar("_Function", bound=Callable[..., Any])

Setting = Annotated[UniArray, "It may come from the host wherever the data is."]
# How an argument reaches a recipe, by its parameter's annotation. Any other is passed as it is.
_READERS = {UniArray: placed, UniArray | None: placed, Setting: setting, Setting | None: setting}
# The functions that have a recipe, and for which NumPy's own result can simply be wrapped.
NUMPYS_OWN: set[Callable[..., Any]] = set()


def recipe(*numpy_functions: Callable[..., Any], on_numpy_too: bool = False) -> Callable[[_Function], _Function]:
    """Registers a function that gets its arrays on one device, which has 64 bits meanwhile. `out=` is seen to here.

    `on_numpy_too` is for one that may write or give a view, which unidev must know of.
    """

    def register(function: _Function) -> _Function:
        for numpy_function in numpy_functions:
            IMPLEMENTATIONS[numpy_function] = functools.partial(follow, function)
            if not on_numpy_too:
                NUMPYS_OWN.add(numpy_function)
        return function

    return register


_signature = functools.cache(inspect.signature)


def follow(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    signature, like = _signature(function), leader(args, kwargs)
    bound = bind(signature, args, kwargs)
    out = bound.arguments.pop("out", None)
    with _widening(like, args, kwargs), np.errstate(all="ignore"):
        for name, value in bound.arguments.items():
            parameter = signature.parameters[name]
            if (read := _READERS.get(parameter.annotation)) is not None and value is not None:
                is_many = parameter.kind is parameter.VAR_POSITIONAL
                bound.arguments[name] = tuple(read(item, like) for item in value) if is_many else read(value, like)
        result = function(*bound.args, **bound.kwargs)
    return deliver(mapped(lambda x: cast(x, x.dtype), result), out)  # JAX may lack the dtype again.


def _widening(like: UniArray, args: Any, kwargs: dict[str, Any]) -> contextlib.AbstractContextManager[Any]:
    # JAX runs a backward pass later, and so outside the scope.
    is_differentiable = any(kind_rank(x.dtype) > 1 and is_traced(x) for x in wrapped_in((args, *kwargs.values())))
    return contextlib.nullcontext() if is_differentiable else with_64_bits(like._device)


def as_wide_as_asked(function: _Function) -> _Function:
    """`dtype=` or a NumPy scalar may ask for 64 bits that the device lacks. Then each value must fit 32."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        given, dtype = (*args, *kwargs.values()), kwargs.get("dtype")
        asked = [x.dtype for x in given if isinstance(x, np.generic)] if dtype is None else [np.dtype(dtype)]
        arrays = list(wrapped_in(given)) if asked else []
        like = next((x for x in arrays if x._device.abilities().narrower.keys() & asked), None)
        if like is None or not all(map(can_check, arrays)):
            return function(*args, **kwargs)
        with _widening(like, args, kwargs):
            result = function(*args, **kwargs)
        return mapped(lambda x: cast(x, x.dtype), result)

    return call  # type: ignore[return-value]


def is_traced(x: UniArray) -> bool:
    return x._device.backend.is_traced(x._native)


class ArgumentsError(TypeError):
    """The arguments do not fit the function that serves NumPy's."""


def bind(signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> inspect.BoundArguments:
    try:
        return signature.bind(*args, **kwargs)
    except TypeError as error:
        raise ArgumentsError(str(error)) from None


def wrapped_in(item: Any, depth: int = 0) -> Iterator[UniArray]:
    if type(item) is UniArray:
        yield item
    elif isinstance(item, list | tuple) and depth < MAX_DIMENSIONS:
        for part in item:
            yield from wrapped_in(part, depth + 1)


def leader(args: Any, kwargs: dict[str, Any]) -> UniArray:
    """The `UniArray` among the arguments on whose device the call runs."""
    given = list(wrapped_in((args, *kwargs.values())))
    if not given:
        raise TypeError("several arrays must be given as a list or a tuple")
    device = choose_device(given)
    return next(x for x in given if x._device is device)


def mapped(function: Callable[[Any], Any], item: Any, kinds: Any = UniArray) -> Any:
    """`item`, with `function` applied to each array in its lists and tuples."""
    if isinstance(item, list | tuple):
        parts = [mapped(function, part, kinds) for part in item]
        return type(item)(*parts) if hasattr(item, "_fields") else type(item)(parts)
    return function(item) if isinstance(item, kinds) else item


def call_numpys_own(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """For arrays of NumPy's backend. They go in read-only, since unidev would not hear of a write."""
    given, options = list(args), dict(kwargs)
    out = options.pop("out", None)
    options.pop("overwrite_input", None)
    for at, name in enumerate(_positional_names(function)[: len(given)]):
        if name in ("out", "overwrite_input"):
            out, given[at] = given[at] if name == "out" else out, None
    result = function(*mapped(read_only, given), **{name: mapped(read_only, value) for name, value in options.items()})
    return deliver(mapped(_wrapped, result, np.ndarray | np.generic), out)


@functools.cache
def _positional_names(function: Callable[..., Any]) -> tuple[str, ...]:
    code = getattr(inspect.unwrap(function), "__code__", None)
    return () if code is None else code.co_varnames[: code.co_argcount]


def read_only(x: UniArray) -> Any:
    view = public_native(x).view()
    view.flags.writeable = False
    return view


def _wrapped(result: Any) -> Any:
    return asarray(result) if IS_SUPPORTED[result.dtype] else result
