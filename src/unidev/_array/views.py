"""Operations whose result is a view in NumPy."""

from collections.abc import Callable
from typing import Any

from unidev._array import dispatch
from unidev._array.array import UniArray
from unidev._backends.base import Place


def view_of(x: Any, compute: Callable[[Place, Any], Any], mirror: Callable[[Any], Any]) -> UniArray:
    """`compute(place, native)`, as a view of `x` wherever `mirror`, the same operation on a NumPy array, gives one."""
    return dispatch.run(compute, (x,), views=True)  # type: ignore[no-any-return]
