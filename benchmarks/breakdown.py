"""Where the time goes in the cases that come closest to their targets, or miss them. Each row is a part of its peer."""

import functools

import numpy as np

import unidev as ud
from benchmarks.harness import Row, compare, has_gpu
from benchmarks.natives import ones
from unidev._array.wrapping import wrap_private
from unidev._cuda.driver import driver
from unidev._cuda.streams import LEGACY


def parts(whole_name, whole, number, **named):
    """The time of an empty call is taken off each."""
    empty, total, *seconds = compare(lambda: None, whole, *named.values(), number=number, repeats=25)
    for name, each in zip(named, seconds, strict=True):
        yield Row(name.replace("_", " "), each - empty, whole_name, total - empty)


def addition():
    import torch

    a, add = ones("torch:cpu"), torch.add
    u = ud.asarray(a)
    place, stream = u._place, u._state
    yield from parts(
        "`u + u`, torch on the CPU",
        lambda: u + u,
        2000,
        the_native_addition=lambda: add(a, a),
        reading_two_dtypes=lambda: a.dtype is a.dtype,
        making_the_wrapper=lambda: wrap_private(a, place, stream),
    )


def transfers():
    import torch

    host, tensor, array, cuda = np.ones(8, np.float32), ones("torch:cuda"), ones("cupy:cuda"), driver()
    upload = functools.partial(cuda.copy, tensor.data_ptr(), host.ctypes.data, host.nbytes, LEGACY, 0)
    fetch = functools.partial(cuda.copy, host.ctypes.data, array.data.ptr, host.nbytes, LEGACY, 0)
    empty = functools.partial(torch.empty, 8, dtype=tensor.dtype, device=tensor.device)
    yield from parts("upload 32 B to torch", lambda: ud.to(host, "torch:cuda"), 40, allocating=empty, copying=upload)
    yield from parts(
        "download 32 B from cupy",
        lambda: ud.to(array, "numpy"),
        40,
        copying_and_waiting=lambda: (fetch(), cuda.synchronize(LEGACY, 0)),
    )


def rows():
    yield from addition()
    if has_gpu():
        yield from transfers()
