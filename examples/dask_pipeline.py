"""A Dask pipeline whose stages use JAX and torch, on chunks that stay on one device.

python examples/dask_pipeline.py                          # two workers on this machine
python examples/dask_pipeline.py tcp://HOST:8786          # a cluster whose workers have unidev, JAX and torch
python examples/dask_pipeline.py --device cupy            # chunks on each worker's GPU
"""

import argparse
import contextlib
import os

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster

import unidev as ud


@ud.runs_on("jax")
def compress(block):
    import jax.numpy as jnp

    return jnp.tanh(block)


@ud.runs_on("torch")
def normalize(block):
    return block.softmax(dim=1)


def pipeline(signals, device):
    """`signals` is a Dask array of NumPy chunks that hold whole rows. Each is wrapped on the worker that has it."""
    meta = ud.asarray(np.empty((0, 0), signals.dtype))
    chunks = signals.map_blocks(ud.asarray, device=device, meta=meta)
    return chunks.map_blocks(compress, meta=meta).map_blocks(normalize, meta=meta)


def in_numpy(signals):
    weights = np.exp(np.tanh(signals))
    return weights / weights.sum(axis=1, keepdims=True)


def local_cluster():
    """Two worker processes, reachable only from this machine."""
    no_dashboard = {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    return LocalCluster(
        n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None, scheduler_kwargs=no_dashboard
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("scheduler", nargs="?", help="a scheduler's address (default: start a local cluster)")
    parser.add_argument("--device", type=ud.Device, default="numpy", help="where the chunks live (default: numpy)")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Local workers share one GPU.

    signals = da.random.default_rng(0).standard_normal((4096, 64), dtype="float32", chunks=(512, 64))
    cluster = contextlib.nullcontext(options.scheduler) if options.scheduler else local_cluster()
    with cluster as address, Client(address):
        spread = pipeline(signals, options.device).std(axis=0).compute()
        expected = in_numpy(signals.compute()).std(axis=0)
    np.testing.assert_allclose(ud.to(spread, "numpy"), expected, rtol=1e-4)
    print(
        f"{signals.npartitions} chunks went through JAX and torch; the result is on {spread.device} and equals NumPy's"
    )


if __name__ == "__main__":
    main()
