"""Making and reading native arrays without unidev."""

import functools
import importlib.util

import jax
import ml_dtypes  # noqa: F401  (It gives NumPy the names of its dtypes.)
import numpy as np
import pytest
import torch

from unidev._tools import fixtures
from unidev.testing import assert_equal

HOST_NAMES = list(fixtures.HOST_DEVICES)
GPU_NAMES = list(fixtures.GPU_DEVICES)


def param(*devices):
    """A parameter set of devices, marked `gpu` if any of them is one."""
    marks = [pytest.mark.gpu] if any("cuda" in device for device in devices) else []
    return pytest.param(*devices, marks=marks, id="-".join(map(fixtures.device_id, devices)))


HOST_DEVICES = [param(name) for name in HOST_NAMES]
GPU_DEVICES = [param(name) for name in GPU_NAMES]
DEVICES = HOST_DEVICES + GPU_DEVICES


@functools.cache
def has_gpu():
    return bool(importlib.util.find_spec("cupy") and torch.cuda.is_available() and jax.default_backend() == "gpu")


def backend_of(device):
    return device.partition(":")[0]


def make(values, device, dtype=None):
    """A new native array on `device`, complete when this returns."""
    values = np.array(values, dtype, order="C")
    backend, _, place = device.partition(":")
    if backend == "numpy":
        return values
    if backend == "jax":
        return jax.device_put(values, jax.devices(place.partition(":")[0])[0]).block_until_ready()
    if backend == "torch":
        result = torch.empty(values.shape, dtype=getattr(torch, values.dtype.name), device=place)
        result.view(-1).view(torch.uint8).copy_(torch.from_numpy(values.reshape(-1).view(np.uint8)))
        return result
    import cupy

    result = cupy.asarray(values)
    cupy.cuda.get_current_stream().synchronize()
    return result


def read(native):
    """A NumPy copy of a native array, fetched on its framework's current stream."""
    if isinstance(native, torch.Tensor):
        # A download that changes the strides would lose a pending conjugation or negation.
        host = torch.empty(native.shape, dtype=native.dtype).copy_(native.detach().resolve_conj().resolve_neg())
        dtype = np.dtype(str(native.dtype).removeprefix("torch."))
        return host.view(-1).view(torch.uint8).numpy().view(dtype).reshape(native.shape)
    return native.get() if hasattr(native, "get") else np.array(native)


def device_of(native):
    """The name of a native array's device."""
    if isinstance(native, torch.Tensor):
        return f"torch:{native.device}"
    if isinstance(native, jax.Array):
        return "jax:cpu" if native.device.platform == "cpu" else "jax:cuda:0"
    return {"numpy": "numpy", "cupy": "cupy:cuda:0"}[type(native).__module__]


def pointer(native):
    if isinstance(native, torch.Tensor):
        return native.data_ptr()
    if isinstance(native, jax.Array):
        return native.unsafe_buffer_pointer()
    return native.ctypes.data if isinstance(native, np.ndarray) else native.data.ptr


def assert_same(native, expected):
    """Shape, dtype and every value."""
    actual, expected = read(native), np.asarray(expected)
    assert_equal(actual, expected)
    assert actual.dtype.isnative == expected.dtype.isnative
