"""Each framework's own way to make and import an array."""

import importlib

import numpy as np

from benchmarks.harness import has_gpu

HOST = ["numpy", "torch:cpu", "jax:cpu"]
GPU = ["cupy:cuda", "torch:cuda", "jax:cuda"]


def devices():
    return HOST + GPU if has_gpu() else HOST


def backend_of(device):
    return device.partition(":")[0]


def module_of(device):
    return importlib.import_module(backend_of(device).replace("jax", "jax.numpy"))


def ones(device, size=8):
    """A float32 array in memory of its own."""
    backend, _, kind = device.partition(":")
    if backend == "jax":
        import jax

        return jax.numpy.ones(size, np.float32, device=jax.devices(kind)[0]).block_until_ready()
    module = module_of(device)
    return module.ones(size, dtype=module.float32, **({"device": kind} if backend == "torch" else {}))
