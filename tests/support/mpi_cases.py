"""What two MPI ranks run for `tests/interop/test_mpi.py`: each layout is sent and received as the manual shows."""

import jax
import numpy as np
import pytest
import torch
from mpi4py import MPI

import unidev as ud
from tests.support.pages import ROOT
from tests.support.simulated import simulation
from unidev._array import mpi

VALUES = np.arange(12, dtype="float32").reshape(3, 4)
PAGE = (ROOT / "docs" / "clusters.md").read_text(encoding="utf-8")
RECIPE = PAGE.partition("## MPI")[2].partition("```python\n")[2].partition("```")[0]
world = MPI.COMM_WORLD


def writable_layouts(values):
    """Arrays that hold `values`, which has shape (3, 4)."""
    for device in ("numpy", "torch:cpu", "jax:cpu"):
        wrapped = lambda values: ud.asarray(values.copy(), device=device, copy=True)  # noqa: B023, E731
        yield wrapped(values)
        yield wrapped(values.T).T
        yield wrapped(values[::-1])[::-1]
        yield wrapped(values.repeat(2, 1))[:, ::2]
    yield np.asfortranarray(values)
    yield torch.tensor(values.T.copy()).T
    yield values.astype(">f4")
    yield torch.tensor(-1j * values).conj().imag
    unaligned = np.ndarray(values.shape, values.dtype, bytearray(values.nbytes + 1), 1)
    unaligned[...] = values
    yield unaligned


def read_only_layouts(values):
    yield jax.numpy.asarray(values)
    yield ud.to(torch.tensor(values.T.copy()).T, "jax", copy=False)
    yield np.frombuffer(values.tobytes(), values.dtype).reshape(values.shape)


def exchange(recipe, x, y):
    exec(recipe, {"ud": ud, "world": world, "x": x, "y": y})
    if world.rank == 1:
        np.testing.assert_array_equal(ud.to(y, "numpy"), VALUES)


def gpu_memory_goes_only_to_an_mpi_that_may_take_it():
    with simulation() as sim, pytest.MonkeyPatch.context() as patch:
        x = ud.asarray(sim.cupy.array(VALUES))
        with pytest.raises(ud.ExchangeError, match="no support for CUDA"):
            world.Bcast(x)
        with ud.borrow(x, order="C") as buffer, pytest.raises(ud.ExchangeError, match="no support for CUDA"):
            world.Bcast(buffer)
        for query in (lambda: 1, None):  # One that is CUDA-aware, and one that cannot be asked.
            patch.setattr(mpi, "_cuda_query", lambda path, query=query: query)
            assert MPI.buffer.frombuffer(x).address == x.ptr


def autograd_hears_of_a_receive_and_not_of_a_send():
    def after(transfer, to):
        weight, saved = torch.ones(3, 4, requires_grad=True), torch.tensor(VALUES + world.rank)
        loss = (weight * saved).sum()
        transfer(ud.asarray(saved).to_device(to))
        loss.backward()
        np.testing.assert_array_equal(weight.grad, VALUES + world.rank)

    def receive(x):
        request = world.Isend(-VALUES, other)
        world.Recv(x, other)
        request.Wait()

    def send(x):
        request = world.Isend([x[:], MPI.FLOAT], dest=other)
        world.Recv(np.empty_like(VALUES), other)
        request.Wait()
        MPI.COMM_SELF.Send(
            x,
            dest=MPI.PROC_NULL,
        )

    def reduce_borrowed(x):
        with ud.borrow(x, order="C") as buffer:
            world.Allreduce(buffer, np.empty_like(VALUES))

    other = 1 - world.rank
    for to in ("torch", "numpy"):
        for write in (receive, lambda x: world.Allreduce(MPI.IN_PLACE, x), lambda x: world.Bcast(x[1])):
            with pytest.raises(RuntimeError, match="modified by an inplace"):
                after(write, to)
        after(send, to)
        after(reduce_borrowed, to)


def main():
    control = np.zeros_like(VALUES)
    world.Sendrecv(np.asfortranarray(VALUES), 1 - world.rank, recvbuf=control)
    assert not np.array_equal(control, VALUES)

    for recipe in (RECIPE, RECIPE.replace('"numpy", ', "")):
        for x in (*writable_layouts(VALUES), *read_only_layouts(VALUES)):
            exchange(recipe, x, np.zeros_like(VALUES))
        for y in writable_layouts(np.zeros_like(VALUES)):
            exchange(recipe, VALUES, y)
        before, wide = jax.numpy.zeros((3, 4)), np.zeros((3, 6), "float32")
        for y in (ud.asarray(before), wide[:, 1:5]):
            exchange(recipe, VALUES, y)
        assert not before.any()
        assert not wide[:, ::5].any()

    total = ud.asarray(torch.tensor(VALUES)).T
    with pytest.raises(ud.CopyNeededError, match="order='C'"):
        world.Allreduce(MPI.IN_PLACE, total)
    world.Allreduce(MPI.IN_PLACE, total.T)
    with ud.borrow(total, order="C", write=True) as buffer:
        world.Iallreduce(MPI.IN_PLACE, buffer).Wait()
    np.testing.assert_array_equal(total, 4 * VALUES.T)
    autograd_hears_of_a_receive_and_not_of_a_send()
    gpu_memory_goes_only_to_an_mpi_that_may_take_it()
    print(f"rank {world.rank} is done")


if __name__ == "__main__":
    main()
