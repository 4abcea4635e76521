"""The template that makes operators and elementwise functions. Their results must be new memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from unidev._array import checks, dispatch
from unidev._array.operands import as_operand
from unidev._backends.protocol.backend import BackendDevice
from unidev._core.cuda.streams import HOST
from unidev._core.dtypes import LazyTable
from unidev._core.errors import NarrowingError
from unidev._core.plan import x64_remedy
from unidev._exchange.shortage import retried
from unidev._exchange.wrapper import UNTRACKED, new_wrapper, wrap_result

_Function = Callable[..., Any]
_Watcher = Callable[[_Function, _Function], None]
_made: list[tuple[_Function, _Function]] = []
_watchers: list[_Watcher] = []
# `UniArray`, which is defined later, with operators from here; and the quickest way to one whose slots are not set.
_class: Any = None
_blank: Any = None


def work_on(cls: type) -> None:
    global _class, _blank
    _class, _blank = cls, type.__call__.__get__(cls)


def elementwise(name: str, general: _Function, *, unary: bool = False) -> _Function:
    """What `general` does, with no call but the backend's own when the operands are on one device and in order."""
    known: dict[BackendDevice, Any] = {}

    def of_two(x1: Any, x2: Any, /) -> Any:
        """Hot path."""
        if type(x1) is _class:
            device = x1._device
            stream = HOST if device.ordinal is None else device.current_stream()
            if x1._private_on is stream or x1._buffer.free_on is stream:
                try:
                    compute, direct, dtypes = known[device]
                except KeyError:
                    compute, direct, dtypes = known[device] = device.binary_op(name)
                left = x1._native
                if type(x2) is _class:
                    if x2._device is not device or not (x2._private_on is stream or x2._buffer.free_on is stream):
                        return general(x1, x2)
                    x2 = x2._native
                    if direct is not None and (dtype := left.dtype) is x2.dtype and dtype in dtypes:
                        compute = direct
                elif type(x2) is not float and type(x2) is not int:
                    return general(x1, x2)
                try:
                    native = compute(left, x2)
                except Exception as error:
                    native = retried(error, compute, left, x2)
                if type(native) is not device.array_type:
                    return wrap_result(native, device, stream)
                result = _blank()
                result._native = native
                result._device = device
                result._private_on = stream
                result._buffer = UNTRACKED
                result._view = None
                return result
        return general(x1, x2)

    def of_one(x: Any, /) -> Any:
        """Hot path."""
        if type(x) is _class:
            device = x._device
            stream = HOST if device.ordinal is None else device.current_stream()
            if x._private_on is stream or x._buffer.free_on is stream:
                try:
                    native = device.ops[name](x._native)
                except Exception as error:
                    native = retried(error, device.ops[name], x._native)
                return (new_wrapper if type(native) is device.array_type else wrap_result)(native, device, stream)
        return general(x)

    function = of_one if unary else of_two
    _made.append((function, general))
    for watcher in _watchers:
        watcher(function, general)
    return function


def watch(watcher: _Watcher) -> None:
    """Call `watcher(function, general)` for all that `elementwise` makes: a tracer must follow the latter."""
    _watchers.append(watcher)
    for function, general in _made:
        watcher(function, general)


def _exact(name: str, x1: Any, x2: Any) -> Any:
    """A 64-bit operand promotes the result to 64 bits. On a device that lacks those, each value must fit 32."""
    result = dispatch.call(name, (x1, x2))
    device = result._device
    narrower = device.abilities().narrower
    if result.dtype not in narrower.values() or not checks.can_check(result) or _scales_down(name, x1, x2):
        return result
    dtypes = [as_operand(x).dtype for x in (x1, x2) if hasattr(x, "dtype")]
    if any(dtype in narrower and (dtype.kind in "iu") == (result.dtype.kind in "iu") for dtype in dtypes):
        with device.ops["with_64_bits"]():
            overflowed = functools.partial(device.ops["overflowed"], device.ops[name])
            flag = dispatch.run(lambda device, *natives: overflowed(*natives), (result, x1, x2), at=device)
        message = f"JAX has x64 off, and a result does not fit {result.dtype}; {x64_remedy(None)}"
        checks.raise_if(flag, NarrowingError, message)
    return result


def _scales_down(name: str, x1: Any, x2: Any) -> bool:
    """As `x / np.sqrt(d)` does, which is too common to pay for a check."""
    if name == "multiply":
        return any(type(x) is np.float64 and abs(x) <= 1 for x in (x1, x2))
    return name == "divide" and type(x2) is np.float64 and bool(abs(x2) >= 1)


# Their results may be larger than either operand.
_GROWING = frozenset("add subtract multiply divide floor_divide pow hypot bitwise_left_shift".split())

_UNARY: LazyTable[str, _Function] = LazyTable(
    lambda name: elementwise(name, lambda x: dispatch.call(name, (x,)), unary=True)
)
_BINARY: LazyTable[str, _Function] = LazyTable(
    lambda name: elementwise(
        name, lambda x1, x2: _exact(name, x1, x2) if name in _GROWING else dispatch.call(name, (x1, x2))
    )
)


def unary(name: str, x: Any) -> Any:
    """The standard's function `name` of one array."""
    return _UNARY[name](x)


def binary(name: str, x1: Any, x2: Any) -> Any:
    """The standard's function `name` of two arrays or scalars."""
    return _BINARY[name](x1, x2)
