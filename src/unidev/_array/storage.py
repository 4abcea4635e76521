"""The stored form of an array. docs/storage.md describes the format."""

import math
import pickle
import sys
from typing import Any

import numpy as np

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.registry import host_device, resolve_device
from unidev._core.dtypes import NAMES, DType, as_dtype
from unidev._core.errors import warn
from unidev._exchange.to import moved
from unidev._exchange.wrapper import wrap

VERSION = 1


def dump(array: Any) -> tuple[dict[str, Any], np.ndarray[Any, Any]]:
    """A header of plain values, and the elements as bytes: for a dense host array, its own memory."""
    host = array.to("numpy")
    axes = sorted(range(host.ndim), key=lambda axis: -abs(host.strides[axis]))
    header = {
        "version": VERSION,
        "device": str(array.device),
        "dtype": host.dtype.name,
        "byteorder": sys.byteorder,
        "shape": host.shape,
        "axes": tuple(axes),
        "readonly": array.readonly,
    }
    return header, np.ascontiguousarray(host.transpose(axes)).reshape(-1).view(np.uint8)


def load(header: dict[str, Any], data: Any) -> Any:
    """Older pickles name this function by this path."""
    if header.get("version", VERSION) != VERSION:
        raise pickle.UnpicklingError(
            f"this array is stored in format {header['version']!r}, and this unidev reads format {VERSION}; "
            "upgrade unidev"
        )
    if not _is_whole(header):
        raise pickle.UnpicklingError(f"the header of a stored array is damaged: {header}")
    host = _elements(header, memoryview(data))
    device = _usable_device(header["device"], host.dtype)
    # An array that took assignments still does, even if its bytes arrive read-only. JAX's did, on read-only memory.
    was_writable = not header["readonly"] or (header["device"].startswith("jax") and not device.backend.immutable)
    keep_writable = was_writable and not host.flags.writeable
    return moved(wrap(host, host_device()), device.public, copy=keep_writable or None)


def _is_whole(header: dict[str, Any]) -> bool:
    try:
        shape, axes, order = header["shape"], header["axes"], header["byteorder"]
        is_shape = all(type(length) is int and length >= 0 for length in shape)
        has_fields = {"version", "readonly"} <= header.keys() and type(header["device"]) is str
        is_known = header["dtype"] in NAMES and order in ("little", "big")
        return has_fields and is_known and is_shape and sorted(axes) == list(range(len(shape)))
    except (KeyError, TypeError):
        return False


def _elements(header: dict[str, Any], data: memoryview) -> np.ndarray[Any, Any]:
    dtype, shape, axes = as_dtype(header["dtype"]), header["shape"], header["axes"]
    expected = math.prod(shape) * dtype.itemsize
    if data.nbytes != expected:
        raise pickle.UnpicklingError(
            f"a stored {dtype} array of shape {tuple(shape)} needs {expected} bytes, and was given {data.nbytes}; "
            "pass the buffers whole and in the order in which they were written"
        )
    elements = np.frombuffer(data, np.uint8).view(dtype)
    if header["byteorder"] != sys.byteorder:
        elements = elements.byteswap()
    return elements.reshape([shape[axis] for axis in axes]).transpose(np.argsort(axes))


def _usable_device(device: str, dtype: DType) -> BackendDevice:
    """The device that an array was stored from or else, with a warning, NumPy's: data is never locked away."""
    try:
        backend_device = resolve_device(device)
    except Exception as error:  # A broken framework or driver may raise anything.
        obstacle = str(error)
    else:
        abilities = backend_device.abilities()
        if abilities.holds[dtype]:
            return backend_device
        obstacle = f"{abilities.name} has no {dtype}" + (" while x64 is off" if dtype in abilities.narrower else "")
    warn(f"an array stored from {device} is loaded as NumPy's: {obstacle}")
    return host_device()
