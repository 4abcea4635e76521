"""Runs a special function on its operands' backend."""

from typing import Any, TypeAlias

from unidev._array import dispatch
from unidev._array.array import UniArray
from unidev._backends.base import Place
from unidev._functions._common import AnyArray

Value: TypeAlias = AnyArray | float


def evaluate(name: str, *operands: Value) -> UniArray:
    def compute(place: Place, *natives: Any) -> Any:
        if not place.ops["has_special"](name):
            raise NotImplementedError(
                f"{place.backend.name} has no special function {name}; "
                "move the operands to a backend that has it, such as NumPy, with to_device"
            )
        return place.ops["special"](name, *natives)

    result: UniArray = dispatch.run(compute, operands)
    return result
