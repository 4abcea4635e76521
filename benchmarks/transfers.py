"""Uploads from ordinary NumPy memory, and downloads."""

import functools

import numpy as np

import unidev as ud
from benchmarks.harness import Row, compare, has_gpu
from benchmarks.natives import GPU, backend_of

LARGE = 512 * 2**20
SMALL = {"32 B": 32, "256 KiB": 2**18, "4 MiB": 2**22}


def random_values(nbytes):
    return np.random.default_rng(0).random(nbytes // 4, np.float32)


def large():
    import cupy

    host = random_values(LARGE)
    uploads = [lambda device=device: ud.to(host, device) for device in GPU]
    *ours, peer = compare(*uploads, lambda: cupy.asarray(host), number=1, repeats=4)
    for device, seconds in zip(GPU, ours, strict=True):
        what = f"upload 512 MiB to {backend_of(device)} ({LARGE / seconds / 1e9:.0f} GB/s)"
        yield Row(what, seconds, "`cupy.asarray`", peer, 1 / 3)
    arrays = [upload() for upload in uploads]
    *ours, peer = compare(*(lambda x=x: ud.to(x, "numpy") for x in arrays), arrays[0].get, number=1, repeats=4)
    for device, seconds in zip(GPU, ours, strict=True):
        what = f"download 512 MiB from {backend_of(device)} ({LARGE / seconds / 1e9:.0f} GB/s)"
        yield Row(what, seconds, "`cupy.ndarray.get`", peer, 1 / 8)


def small(device, size):
    import cupy
    import jax
    import torch

    host, name = random_values(SMALL[size]), backend_of(device)
    upload, download = {
        "cupy": (cupy.asarray, cupy.asnumpy),
        "torch": (lambda x: torch.from_numpy(x).cuda(), lambda x: x.cpu().numpy()),
        "jax": (functools.partial(jax.device_put, device=jax.devices()[0]), np.asarray),
    }[name]
    # JAX uploads on a thread of its own and keeps what it has downloaded, so: wait, and download a new array.
    done = jax.block_until_ready if name == "jax" else lambda x: x
    new = (lambda x: x + x) if name == "jax" else lambda x: x
    ours, peer = compare(lambda: done(ud.to(host, device)), lambda: done(upload(host)), number=40)
    yield Row(f"upload {size} to {name}", ours, f"{name}'s own", peer, 1.5)
    x = upload(host)
    ours, peer = compare(lambda: ud.to(new(x), "numpy"), lambda: download(new(x)), number=40)
    yield Row(f"download {size} from {name}", ours, f"{name}'s own", peer, 1.5)


def rows():
    if has_gpu():
        yield from large()
        for device in GPU:
            for size in SMALL:
                yield from small(device, size)
