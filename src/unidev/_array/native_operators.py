"""What happens when a native array on the left meets a `UniArray`, or a framework's function is given one."""

from collections.abc import Callable
from typing import Any

from unidev._array import dispatch, handover, inplace
from unidev._array.array import UniArray
from unidev._array.operands import is_operand, wrap_operand
from unidev._backends.registry import backend_named, resolve_place
from unidev._memory.layout import MAX_DIMENSIONS


def apply_operator(name: str, left: Any, right: Any, in_place: bool) -> Any:
    """An operator under the rule for mixed operands. In place, it changes the native array and returns that."""
    if not in_place:
        return dispatch.binary(name, left, right)
    inplace.update(name, left if type(left) is UniArray else wrap_operand(left), right)
    return left


def call_natively(
    backend_name: str, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """One of a framework's functions, given `UniArray`s: an operator follows unidev's rule, any other gets views."""
    operator = backend_named(backend_name).operator_of(function, args, kwargs)
    if operator is not None and is_operand(args[0]) and is_operand(args[1]):
        return apply_operator(operator[0], args[0], args[1], operator[1])

    def native(item: Any, depth: int = 0) -> Any:
        if type(item) is UniArray:
            if resolve_place(backend_name, item._place).ordinal != item._place.ordinal:
                raise ValueError(f"{backend_name} cannot work on {item.device}; move the array with to_device")
            return handover.to(item, backend_name)
        if type(item) in (tuple, list) and depth < MAX_DIMENSIONS:
            return type(item)(native(part, depth + 1) for part in item)
        return item

    out = kwargs.get("out")
    if type(out) is UniArray:  # A native write would miss its views, and could reach memory that must not change.
        out[...] = call_natively(backend_name, function, args, {key: kwargs[key] for key in kwargs.keys() - {"out"}})
        return out
    return function(*native(args), **{key: native(value) for key, value in kwargs.items()})
