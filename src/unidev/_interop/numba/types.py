"""Numba's types for unidev's arrays. Importing this module lets `numba.njit` take a `UniArray`."""

import importlib
from typing import Any

import numpy as np
from numba import extending, types
from numba.core import boxing, cgutils
from numba.core.errors import NumbaNotImplementedError
from numba.extending import NativeValue, typeof_impl, unbox
from numba.np.numpy_support import from_dtype

from unidev._array.array import UniArray
from unidev._array.views import memory_layout
from unidev._core.errors import UnsupportedTypeError
from unidev._core.layout import Layout, row_major_strides
from unidev._exchange.borrow import borrow
from unidev._interop.ragged import Ragged


class WrappedArray(types.Array):
    """An ordinary array in compiled code, which the caller may pass as a `UniArray`."""

    name: str

    def __init__(self, dtype: Any, ndim: int, layout: str, readonly: bool = False, **options: Any) -> None:
        super().__init__(dtype, ndim, layout, readonly, **options)
        self.name = f"wrapped {self.name}"


def orders_of(shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> str:
    """Which of Numba's layouts "C", "F" and "A" describe an array, the most specific first."""

    def is_packed(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
        expected = row_major_strides(shape, itemsize)
        return 0 in shape or all(n == 1 or a == b for n, a, b in zip(shape, strides, expected, strict=True))

    return "C" * is_packed(shape, strides) + "F" * is_packed(shape[::-1], strides[::-1]) + "A"


def array_type(array: UniArray, cls: Any = types.Array) -> Any:
    layout = memory_layout(array)
    order, readonly = orders_of(layout.shape, layout.strides, layout.dtype.itemsize)[0], array.readonly
    if layout.nbytes and any(n > 1 and not step for n, step in zip(layout.shape, layout.strides, strict=True)):
        readonly = True  # A broadcast, which only NumPy marks so.
    if array._view is not None or not layout.literal:
        # It arrives as a copy, which only a kernel launch can commit.
        order, readonly = "A", readonly or layout.ordinal is None
    return cls(_element_type(layout), array.ndim, order, readonly)


def _element_type(layout: Layout) -> Any:
    if layout.ordinal is not None and layout.dtype.name == "bfloat16":
        return importlib.import_module("numba.cuda.types").bfloat16
    try:
        if layout.dtype.kind != "V" and layout.dtype.isbuiltin != 2:
            return from_dtype(layout.dtype)
    except (NotImplementedError, NumbaNotImplementedError):
        pass
    raise UnsupportedTypeError(f"Numba has no dtype {layout.dtype}; cast the array with asarray(x, dtype=...)")


def ragged_type(ragged: Ragged) -> Any:
    """Awkward's type depends on no data, so an empty array on the host gives it."""
    importlib.import_module("numba.np.arrayobj")  # Awkward uses it for `numpy.asarray` in a kernel, unimported.
    values = np.empty((0, *ragged.values.shape[1:]), ragged.values.dtype)
    values.flags.writeable = not ragged.values.readonly
    offsets = [np.zeros(1, level.dtype) for level in ragged.offsets]
    return importlib.import_module("unidev._interop.awkward").assemble(values, offsets).numba_type


@typeof_impl.register(UniArray)
def _typeof(array: UniArray, context: Any) -> Any:
    return array_type(array, WrappedArray)


def teach_target(register_model: Any, array_model: Any, lower_cast: Any) -> None:
    """Tell one of Numba's targets that a `WrappedArray` is laid out like any other array."""
    register_model(WrappedArray)(array_model)
    for source, destination in [(WrappedArray, types.Array), (types.Array, WrappedArray), (WrappedArray, WrappedArray)]:
        lower_cast(source, destination)(lambda context, builder, source, destination, value: value)


teach_target(extending.register_model, extending.models.ArrayModel, extending.lower_cast)


def _as_ndarray(array: Any, mutable: bool) -> Any:
    if type(array) is not UniArray:
        return array
    if array._device.ordinal is not None:
        raise TypeError(f"this array is on {array.device}, and numba.njit works on the host; use to(x, 'numpy')")
    # On the host a borrow does all its work on entry, and the view stays valid.
    with borrow(array, "numpy", write=mutable) as view:
        return view


@unbox(WrappedArray)
def _unbox(kind: Any, obj: Any, c: Any) -> Any:
    convert = c.pyapi.unserialize(c.pyapi.serialize_object(_as_ndarray))
    mutable = c.pyapi.bool_from_bool(cgutils.true_bit if kind.mutable else cgutils.false_bit)
    ndarray = c.pyapi.call_function_objargs(convert, (obj, mutable))
    c.pyapi.decref(convert)
    c.pyapi.decref(mutable)
    value = cgutils.alloca_once(c.builder, c.context.get_value_type(kind), zfill=True)
    failed = cgutils.alloca_once_value(c.builder, cgutils.true_bit)
    with c.builder.if_then(cgutils.is_not_null(c.builder, ndarray), likely=True):
        native = boxing.unbox_array(kind, ndarray, c)
        c.builder.store(native.value, value)
        c.builder.store(native.is_error, failed)
    return NativeValue(c.builder.load(value), c.builder.load(failed), cleanup=lambda: c.pyapi.decref(ndarray))
