"""DLPack into and out of JAX: by its private entry points, which are much the quicker, or else by its public ones."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import jax
from jaxlib import _jax

from unidev._backends.jax.shares import drop_references
from unidev._backends.protocol.backend import BackendDevice
from unidev._core import dlpack
from unidev._core.cuda.streams import Stream, order, stream_at
from unidev._core.dtypes import DType
from unidev._core.layout import Layout, in_bytes, row_major_strides
from unidev._core.loan import Loan


class _Offer:
    """A capsule in the form that `jax.dlpack.from_dlpack` takes."""

    def __init__(self, capsule: Any, device: BackendDevice) -> None:
        self._capsule, self._device = capsule, device

    def __dlpack_device__(self) -> tuple[int, int]:
        if self._device.ordinal is None:
            return dlpack.CPU, self._device.native_device.local_hardware_id
        return dlpack.CUDA, self._device.ordinal

    def __dlpack__(self, stream: int | None = None, **_: Any) -> Any:
        entry = self._device.entry_stream
        if stream is not None and entry is not None:
            order(stream_at(stream, entry._ordinal), entry)
        return self._capsule


def _public_import(capsule: Any, device: BackendDevice, entry: Stream | None) -> Any:
    return jax.dlpack.from_dlpack(_Offer(capsule, device))


def _private_import(capsule: Any, device: BackendDevice, entry: Stream | None) -> Any:
    """The array is defined by the work queued on `entry`, or at once."""
    handle = None if entry is None else entry._handle
    return _jax.dlpack_managed_tensor_to_buffer(capsule, device.native_device, stream=handle, copy=False)


def _public_export(array: Any, stream: int | None) -> Any:
    return array.__dlpack__(stream=stream)


_import_capsule = _private_import if hasattr(_jax, "dlpack_managed_tensor_to_buffer") else _public_import
_FROM_DLPACK = inspect.unwrap(jax.dlpack.from_dlpack).__code__
export = getattr(_jax, "buffer_to_dlpack_managed_tensor", _public_export)


def imported(layout: Layout, loan: Loan, device: BackendDevice, entry: Stream | None) -> Any:
    """Hot path."""
    if 1 in layout.shape and layout.is_row_major():
        # The stride of an axis of length 1 is arbitrary, but XLA would take it for a layout of its own.
        layout.strides = row_major_strides(layout.shape, layout.dtype.itemsize)
    return _import_capsule(dlpack.make_capsule(layout, loan), device, entry)


def unowned_importer(shape: tuple[int, ...], dtype: DType, device: BackendDevice) -> Callable[[int], Any]:
    """Gives the array at an address for one computation, which the caller orders and keeps the memory for."""
    capsules = dlpack.UnownedCapsules(shape, dtype, device.ordinal)
    return lambda ptr: _import_capsule(capsules.at(ptr), device, None)


def inspected(native: Any, device: BackendDevice) -> Layout:
    """An export raises for an array whose allocation has failed, where `unsafe_buffer_pointer` would crash."""
    stream = None if device.ordinal is None else device.current_stream()._handle
    layout = described(export(native, stream), native.aval, device)
    drop_references()  # JAX would keep the export's until its next call, and an assignment would then copy.
    return layout


def described(capsule: Any, aval: Any, device: BackendDevice) -> Layout:
    """Hot path."""
    shape, dtype = aval.shape, aval.dtype
    if len(shape) == 1:
        return Layout(dlpack.data_of(capsule), shape, (dtype.itemsize,), dtype, device.ordinal, True, True, True)
    ptr, steps = dlpack.data_and_steps_of(capsule)
    strides, plain = in_bytes(shape, steps, dtype.itemsize)
    return Layout(ptr, shape, strides, dtype, device.ordinal, True, True, plain)


def is_in_from_dlpack() -> bool:
    frame: Any = sys._getframe(1)
    while frame is not None and frame.f_code is not _FROM_DLPACK:
        frame = frame.f_back
    return frame is not None
