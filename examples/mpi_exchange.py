"""Sends an array from one framework and receives it into another.

mpiexec -n 2 python -m mpi4py examples/mpi_exchange.py                       # from JAX to torch, on the host
mpiexec -n 2 python -m mpi4py examples/mpi_exchange.py cupy torch:cuda       # between GPUs, through the host
mpiexec -n 2 python -m mpi4py examples/mpi_exchange.py cupy torch:cuda --cuda-aware
"""

import argparse
import contextlib
import math
import os
import sys

import numpy as np

import unidev as ud


@contextlib.contextmanager
def for_mpi(x, *, write=False, cuda_aware=False):
    """`x` as a buffer for MPI calls that complete inside the block."""
    with ud.borrow(x, None if cuda_aware else "numpy", write=write) as borrowed:
        view = ud.asarray(borrowed)
        # MPI moves bytes in memory order, so it would scramble a transposed array.
        row_major = tuple(view.itemsize * math.prod(view.shape[axis + 1 :]) for axis in range(view.ndim))
        buffer = view if view.strides == row_major else ud.asarray(view, copy=True)
        buffer.synchronize()  # MPI knows no streams.
        yield buffer
        if write and buffer is not view:
            view[...] = buffer


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", type=ud.Device, default="jax:cpu", help="rank 0's device")
    parser.add_argument("target", nargs="?", type=ud.Device, default="torch:cpu", help="rank 1's device")
    parser.add_argument("--cuda-aware", action="store_true", help="this MPI takes GPU pointers")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # The ranks may share one GPU.

    from mpi4py import MPI

    world = MPI.COMM_WORLD
    if world.size != 2:
        sys.exit("this example needs two ranks: start it with mpiexec -n 2")
    values = np.arange(12, dtype="float32").reshape(3, 4)
    if world.rank == 0:
        x = ud.asarray(values, device=options.source) * 2
        with for_mpi(x, cuda_aware=options.cuda_aware) as buffer:
            world.Send(buffer, dest=1)
    else:
        y = ud.asarray(np.zeros_like(values), device=options.target)
        with for_mpi(y, write=True, cuda_aware=options.cuda_aware) as buffer:
            world.Recv(buffer, source=0)
        np.testing.assert_array_equal(ud.to(y, "numpy"), values * 2)
        print(f"rank 1 received {y.size} values from {options.source} into {y.device}")


if __name__ == "__main__":
    main()
