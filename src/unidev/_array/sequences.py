"""Arrays from Python numbers and nested lists, which may hold arrays."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from unidev._array import checks, dispatch
from unidev._array.dtype_rules import held_dtype, new_dtype, result_dtype
from unidev._array.operands import PYTHON_SCALARS, choose_device, is_scalar, wrap_operand
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.scalars import scalar_rank
from unidev._backends.registry import host_device, resolve_device
from unidev._core.dtypes import NARROWER, DType, kind_rank, supported
from unidev._core.errors import CopyNeededError, NarrowingError
from unidev._core.layout import MAX_DIMENSIONS
from unidev._core.plan import x64_remedy
from unidev._exchange.foreign import is_array
from unidev._exchange.handover import hand_over
from unidev._exchange.shortage import with_room
from unidev._exchange.wrapper import (
    W,
    Wrapper,
    new_wrapper,
    unwrap,
    wrap,
    wrap_result,
)


def from_python(obj: Any, dtype: DType | None, device: Any, copy: bool | None) -> Any:
    if copy is False:
        raise CopyNeededError(f"copy=False, but a {type(obj).__name__} has no array memory to share")
    if type(obj) in PYTHON_SCALARS:
        return filled((), obj, dtype, host_device() if device is None else resolve_device(device))
    items = other_items(obj)
    arrays = [item if isinstance(item, Wrapper) else wrap_operand(item) for item in items if _is_array(item)]
    if not arrays:
        backend_device = host_device() if device is None else resolve_device(device)
        return _from_numbers(obj, dtype, backend_device, has_dtype=bool(items))
    backend_device = choose_device(arrays) if device is None else resolve_device(device, arrays[0]._device)
    if dtype is None:
        dtype = result_dtype({array.dtype for array in arrays}, _numbers(obj), backend_device)
        # Asking for the dtype that it stands in for has every value checked.
        dtype = {narrow: wide for wide, narrow in backend_device.abilities().narrower.items()}.get(dtype, dtype)
    return _stacked(obj, dtype, backend_device)


def filled(shape: tuple[int, ...], value: complex, dtype: Any, device: BackendDevice) -> Any:
    """A new array with a Python scalar in every element."""
    rank = scalar_rank(value)
    dtype = new_dtype(dtype, rank, device, value)
    if rank == 3 and kind_rank(dtype) in (1, 2):
        raise TypeError(f"the complex number {value} cannot be stored as {dtype}; pass its real part or its magnitude")
    if rank != kind_rank(dtype):
        value = (bool, int, float, complex)[kind_rank(dtype)](value)  # type: ignore[arg-type, call-overload]
    return create("full", device, dtype, shape, value)


def create(name: str, device: BackendDevice, dtype: DType, *arguments: Any, **options: Any) -> Any:
    """The standard's creation function `name`."""
    native_dtype = device.backend.native_dtype(dtype)
    native = with_room(lambda: device.ops[name](*arguments, dtype=native_dtype, device=device.native_device, **options))
    is_plain = type(native) is device.array_type and device.constant_buffer is None
    return (new_wrapper if is_plain else wrap_result)(native, device, device.current_stream())


def other_items(obj: Any, depth: int = 0) -> list[Any]:
    """Whatever nested lists hold besides Python's numbers."""
    if not isinstance(obj, list | tuple):
        return [] if type(obj) in PYTHON_SCALARS or type(obj) is range else [obj]
    if depth == MAX_DIMENSIONS:
        raise ValueError(f"this list holds itself, or is nested deeper than the limit of {MAX_DIMENSIONS} dimensions")
    if PYTHON_SCALARS.issuperset(map(type, obj)):
        return []
    return [item for part in obj for item in other_items(part, depth + 1)]


def _is_array(item: Any) -> bool:
    return isinstance(item, Wrapper) or (not isinstance(item, np.generic | bytes) and is_array(item))


def _numbers(obj: Any) -> list[Any]:
    if isinstance(obj, list | tuple | range):
        return [number for part in obj for number in _numbers(part)]
    return [obj.item() if isinstance(obj, np.generic) else obj] if is_scalar(obj) else []


def _from_numbers(obj: Any, dtype: DType | None, device: BackendDevice, has_dtype: bool) -> Any:
    host, values = host_device(), np.array(obj, dtype)
    supported(values.dtype)
    if device is host:
        return wrap(values, host)
    if dtype is None and values.dtype.kind in "fc" and not has_dtype:
        parts = values.reshape(-1).view(values.real.dtype)
        largest = np.abs(parts).max(initial=0, where=np.isfinite(parts))
        dtype = new_dtype(None, kind_rank(values.dtype), device, float(largest))
    elif dtype is not None and held_dtype(dtype, device) != dtype:
        dtype = None  # A hand-over checks that every value fits.
    return wrap(*device.backend.admit(hand_over(values, host, device, dtype, rounds=True)))


def _stacked(obj: Any, dtype: DType, device: BackendDevice) -> Any:
    if _is_array(obj):
        return converted(obj if isinstance(obj, Wrapper) else wrap_operand(obj), dtype, device)
    if not any(map(_is_array, other_items(obj))):
        return from_python(obj, dtype, device.public, None)
    return stacked([_stacked(part, dtype, device) for part in obj], 0)


def converted(array: W, dtype: DType, device: BackendDevice) -> W:
    """The array on `device`, in `dtype` or the narrower one that stands in for it there. It may share memory."""
    held = held_dtype(dtype, device)
    if held != dtype and (not np.can_cast(array.dtype, held) if kind_rank(held) == 1 else array.dtype in NARROWER):
        with array._device.ops["with_64_bits"]():
            array = narrowed(array if array.dtype == dtype else cast(array, dtype), held)
    if array._device is not device:
        moved: W = wrap(*device.backend.admit(hand_over(*unwrap(array), device, held)))
        return moved
    return array if array.dtype == held else cast(array, held)


def narrowed(wide: W, dtype: DType) -> W:
    """A copy in the 32-bit dtype that JAX has for this array's. Floats are rounded; any other change is an error."""

    def is_lost(device: BackendDevice, before: Any, after: Any) -> Any:
        if kind_rank(dtype) > 1:
            before, after = device.ops["isinf"](before), device.ops["isinf"](after)
        return device.ops["not_equal"](before, after).any()

    with np.errstate(over="ignore"):
        result = cast(wide, dtype)
    message = f"JAX has x64 off, and a value does not fit {dtype}; {x64_remedy(dtype)}"
    checks.raise_if(dispatch.run(is_lost, (wide, result)), NarrowingError, message)
    return result


def stacked(arrays: Sequence[W], axis: int) -> W:
    shapes = {array.shape for array in arrays}
    if len(shapes) > 1:
        raise ValueError(f"arrays to be stacked must have one shape, and these have {sorted(shapes)}")
    array: W = dispatch.run(lambda device, *natives: device.ops["stack"](natives, axis=axis), arrays)
    return array


def cast(array: W, dtype: DType) -> W:
    """A copy on the array's own device."""
    if array.dtype.kind == "c" and kind_rank(dtype) in (1, 2):
        raise TypeError(
            f"a cast from {array.dtype} to {dtype} would drop the imaginary part; take real(x) or abs(x) first"
        )
    result: W = dispatch.run(lambda device, native: device.backend.copy(native, dtype, device), (array,))
    return result
