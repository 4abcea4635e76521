"""Tools for tests that really race on a GPU. It needs CuPy, so import it inside a test marked `gpu`.

A race needs a kernel that spins ahead of the contested access, on a non-blocking stream. Every kernel must have run
once before, since loading one waits for the device; and the device must be drained between tries.
"""

import contextlib
import functools
import gc

import cupy
import jax
import numpy as np
import torch

import unidev as ud
from tests.support.spinning import spin

SPIN_MS = 40

# torch knows a foreign stream only by its handle, which must therefore stay valid.
_streams = []


class Lane:
    """Where one framework queues its work: a new non-blocking stream for CuPy and torch, and XLA's own for JAX."""

    def __init__(self, device):
        self.backend = device.partition(":")[0]
        if self.backend == "jax":
            self.stream = cupy.cuda.Stream.from_external(xla_stream())
        else:
            self.stream = cupy.cuda.Stream(non_blocking=True)
            _streams.append(self.stream)

    def current(self):
        """A scope in which this is the framework's current stream."""
        if self.backend == "torch":
            handle = self.stream.ptr
            return torch.cuda.stream(
                torch.cuda.get_stream_from_external(handle, 0) if handle else torch.cuda.default_stream()
            )
        return self.stream if self.backend == "cupy" else contextlib.nullcontext()

    def stall(self, milliseconds=SPIN_MS):
        stall(self.stream, milliseconds)

    @property
    def busy(self):
        return not self.stream.done


def stall(stream, milliseconds=SPIN_MS):
    """Keep a CuPy stream busy."""
    with stream:
        spin((1,), (1,), (np.int64(milliseconds * 1e6),))


@functools.cache
def xla_stream():
    return ud.asarray(jax.numpy.zeros(1)).stream


def drain():
    cupy.cuda.Device().synchronize()


def outcomes(attempt, tries=3):
    """The results of `attempt()`, after one run that only loads its kernels."""
    results = []
    gc.collect()
    for _ in range(1 + tries):
        drain()
        results.append(attempt())
    drain()
    return results[1:]
