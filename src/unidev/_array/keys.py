"""Reads an index as NumPy does, and brings its arrays to the indexed array's backend."""

import operator
from typing import Any

import numpy as np

from unidev._array import checks, dispatch, sequences
from unidev._array.operands import Ready, cast_beside, is_operand, require_together, wrap_operand
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.indexing import indexing_of
from unidev._backends.protocol.keys import Key, Pick, Span, check_bounds
from unidev._backends.protocol.scalars import INTEGER_RANGES
from unidev._backends.registry import host_device
from unidev._core.dtypes import BOOL, SIGNED, UNSIGNED
from unidev._exchange.foreign import is_array
from unidev._exchange.handover import hand_over
from unidev._exchange.wrapper import (
    Wrapper,
    public_native,
)

_INT32, _INT64 = SIGNED[2:]
_UINT64 = UNSIGNED[3]
_KINDS = "an index is an integer, a slice, an ellipsis, None, or an array or list of integers or booleans"


def resolve(key: Any, array: Wrapper) -> tuple[Key, list[Any], list[Wrapper]]:
    """The key for `array`, its index arrays as operands, and their flags from `index_for`. Raises where NumPy does."""
    shape = array.shape
    given = [_read_part(part, array) for part in (key if isinstance(key, tuple) else (key,))]
    spare = len(shape) - sum(_axes_taken(part) for part in given)
    ellipses = sum(part is ... for part in given)
    if spare < 0:
        raise IndexError(f"too many indices: the array has {len(shape)} dimensions, and {len(shape) - spare} are named")
    if ellipses > 1:
        raise IndexError("an index can have only one ellipsis")

    parts: list[Any] = []
    indices: list[Any] = []
    flags: list[Wrapper] = []
    new_axes: list[int] = []
    blocks: list[tuple[Any, ...]] = []
    axis = 0
    for part in given if ellipses or not spare else [*given, ...]:
        if part is ...:
            parts += [Span(0, length, 1) for length in shape[axis : axis + spare]] or [...]
        elif part is None:
            parts.append(None)
        elif type(part) is slice:
            parts.append(_span(part, shape[axis]))
        elif type(part) is int:
            check_bounds(part, shape[axis], axis)
            parts.append(part % shape[axis])
        else:
            is_mask = part.dtype == BOOL
            if is_mask and part.shape != shape[axis : axis + part.ndim]:
                raise IndexError(f"a mask of shape {part.shape} does not match the shape {shape} from axis {axis} on")
            parts.append(Pick(max(part.ndim, 1) if is_mask else 1, is_mask))
            blocks.append((None,) if is_mask else part.shape)
            indices.append(index_for(array, part[None] if is_mask and not part.ndim else part, axis, flags))
            if is_mask and not part.ndim:
                new_axes.append(axis + len(new_axes))
        axis += spare if part is ... else _axes_taken(part)

    kept = [1 if part is None else part.length for part in parts if part is None or type(part) is Span]
    if not indices:
        return Key(tuple(parts), tuple(kept)), indices, flags
    # The axes that the arrays make stand where the arrays do if those are side by side, and otherwise in front.
    picking = [at for at, part in enumerate(parts) if type(part) is int or type(part) is Pick]
    adjacent = picking[-1] - picking[0] < len(picking)
    start = sum(part is not ... for part in parts[: picking[0]]) if adjacent else 0
    block = _broadcast(blocks)
    resolved = Key(tuple(parts), (*kept[:start], *block, *kept[start:]), start, len(block), tuple(new_axes))
    return resolved, indices, flags


def _read_part(part: Any, array: Wrapper) -> Any:
    """A Python integer, a slice, None, an ellipsis, or a `UniArray` of integers or booleans."""
    if type(part) is int or type(part) is slice or part is None or part is ...:
        return part
    if isinstance(part, Wrapper):
        index = part
    elif isinstance(part, (bool, np.bool_, list, tuple, range)):
        index = _listed_index(part)
    elif not isinstance(part, (np.generic, bytes)) and is_array(part):
        index = wrap_operand(part)
    elif hasattr(part, "__index__"):
        return int(operator.index(part))
    else:
        raise IndexError(f"{_KINDS}, not {type(part).__name__}")
    if index.dtype.kind not in "biu":
        raise IndexError(f"{_KINDS}, not of {index.dtype}")
    return index


def holds_arrays(items: Any) -> bool:
    """Whether a list has arrays among its numbers, which NumPy cannot read if they are traced or on a GPU."""
    return any(not isinstance(item, np.generic) and is_operand(item) for item in sequences.other_items(items))


def _listed_index(items: Any) -> Any:
    if holds_arrays(items):
        return sequences.from_python(items, None, None, None)
    values = np.array(items)
    if values.size and values.dtype.kind not in "biu":
        raise IndexError(f"{_KINDS}, not of {values.dtype}")
    return wrap_operand(values if values.size else values.astype(_INT64))


def _axes_taken(part: Any) -> int:
    if isinstance(part, Wrapper) and part.dtype == BOOL:
        return part.ndim
    return 0 if part is None or part is ... else 1


def _span(part: slice, size: int) -> Span:
    start, stop, step = part.indices(size)
    length = max(0, -((start - stop) // step))
    return Span(start if length else 0, length, step if length > 1 else 1)


def _broadcast(shapes: list[tuple[Any, ...]]) -> list[Any]:
    """Like `numpy.broadcast_shapes`, where None is a length that is not known yet."""
    result: list[Any] = [1] * max(len(shape) for shape in shapes)
    for shape in shapes:
        for at, length in enumerate(shape, len(result) - len(shape)):
            if result[at] == 1 or (result[at] is None and length != 1):
                result[at] = length
            elif length is not None and length != 1 and length != result[at]:
                raise IndexError(f"index arrays of shapes {', '.join(map(str, shapes))} do not broadcast together")
    return result


def index_for(array: Wrapper, index: Wrapper, axis: int, flags: list[Wrapper]) -> Any:
    """An index array as an operand on the device of `array`. One on the host is checked at once, and may go to a GPU.

    One on a GPU is checked later. `flags` then gains an array that says whether it is out of bounds.
    """
    device, origin = array._device, index._device
    is_mask, own = index.dtype == BOOL, origin.backend is device.backend
    if origin.ordinal is not None or origin.backend.is_traced(index._native):
        require_together((array, index))
        if not is_mask:
            index = within_bounds(index, axis, array.shape[axis], flags)
        dtype = BOOL if is_mask else _INT64 if device.abilities().holds[_INT64] else _INT32
        return index if own else cast_beside(index, device, dtype)
    if own and device.ordinal is None and (is_mask or indexing_of[device.backend].checks_bounds):
        # The backend would take a huge uint64 for a negative index.
        return within_bounds(index, axis, array.shape[axis], []) if index.dtype == _UINT64 else index
    if own:
        values = np.asarray(public_native(index))
    else:
        values = hand_over(public_native(index), origin, host_device(), writable=False)
    if values.size and not is_mask:
        for extreme in (values.min(), values.max()):
            check_bounds(int(extreme), array.shape[axis], axis)
    return from_host(values.astype(BOOL if is_mask else _INT64, order="C"), device)


def within_bounds(index: Wrapper, axis: int, length: int, flags: list[Wrapper]) -> Wrapper:
    """Left to themselves, CuPy wraps an index around, JAX clamps it, and torch ruins the CUDA context."""
    if index._device.backend.is_traced(index._native) and not checks.can_check(index):
        return index
    lowest, highest = INTEGER_RANGES[index.dtype]
    if not index.size or (-length <= lowest and highest < length):
        return index
    if not length:
        raise IndexError(f"every index is out of bounds for axis {axis} with size 0")
    indexing, bounds = indexing_of[index._device.backend], (max(lowest, -length), min(highest, length - 1))
    inside, flag = dispatch.run(lambda device, native: indexing.clipped(native, *bounds), (index,))
    checks.raise_if(flag, IndexError, "an index array was out of bounds")
    if not indexing.has_values(flag._native):
        return index
    flags.append(flag)
    return inside  # type: ignore[no-any-return]


def from_host(values: np.ndarray[Any, Any], device: BackendDevice) -> Ready:
    """A row-major NumPy array that nothing else refers to, as an operand on `device`."""
    return Ready(indexing_of[device.backend].from_numpy(values, device))
