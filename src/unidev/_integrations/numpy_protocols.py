"""NumPy's `__array_ufunc__`, through which a NumPy array on the left of an operator meets a `UniArray`."""

from typing import Any

from unidev._array.array import UniArray
from unidev._array.native_operators import apply_operator
from unidev._array.operands import is_operand
from unidev._backends.numpy import BACKEND as NUMPY


def array_ufunc(self: UniArray, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
    operator = NUMPY.operator_of(ufunc, inputs, kwargs) if method == "__call__" else None
    if operator is None or not all(map(is_operand, inputs)):
        return NotImplemented
    return apply_operator(operator[0], inputs[0], inputs[1], operator[1])
