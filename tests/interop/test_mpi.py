import os
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, make, param
from tests.support.pages import ROOT
from tests.support.simulated import simulation

VALUES = np.arange(12, dtype="float32").reshape(3, 4)


def two_ranks(*arguments):
    """MPICH's forking launcher and shared memory: no port is opened, and the launcher ends the ranks if they hang."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    launcher = shutil.which("mpiexec.gforker", path=path)
    assert launcher, "unidev's test extra installs MPICH"
    environ = os.environ | {"UCX_TLS": "self,sm", "MPIEXEC_TIMEOUT": "240"}
    command = [launcher, "-n", "2", sys.executable, "-m", "mpi4py", *arguments]
    done = subprocess.run(
        command, cwd=ROOT, env=environ, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("source", "target"),
    [param("jax:cpu", "torch:cpu"), param("cupy:cuda:0", "jax:cuda:0"), param("jax:cuda:0", "torch:cuda:0")],
)
def test_the_example_sends_from_one_framework_into_another(source, target):
    assert f"12 values from {source} into {target}" in two_ranks("examples/mpi_exchange.py", source, target)


def test_every_layout_arrives_right_and_a_jax_array_never_changes():
    assert two_ranks("-m", "tests.support.mpi_cases").count("is done") == 2


@pytest.fixture
def mpi_buffer(monkeypatch):
    """What mpi4py makes of each call's argument. It needs no ranks, so MPI is not started."""
    import mpi4py

    monkeypatch.setattr(mpi4py.rc, "initialize", False)
    from mpi4py import MPI

    return lambda x, write=False: MPI.buffer.frombuffer(x, readonly=not write)


def test_a_row_major_array_is_sent_without_a_copy(mpi_buffer, device):
    x = ud.asarray(make(VALUES, device))
    with ud.trace() as trace, ud.borrow(x, order="C") as buffer:
        assert mpi_buffer(buffer).address == mpi_buffer(x).address == x.ptr
    assert "copy" not in {event.kind for event in trace.events}


@pytest.mark.parametrize("source", [param("numpy"), param("torch:cpu"), param("cupy:cuda:0"), param("torch:cuda:0")])
def test_other_layouts_are_refused_to_mpi_alone(mpi_buffer, source):
    x = ud.asarray(make(VALUES, source))
    for view in (x.T, x[::-1], x[:, ::2], ud.broadcast_to(x, (2, 3, 4))):
        with pytest.raises(ud.CopyNeededError, match=r"borrow\(x, order='C'\)"):
            mpi_buffer(view)
    assert [mpi_buffer(view).nbytes for view in (x[:1].T, x[:0].T, x[1, 2, ...])] == [16, 0, 4]
    try:
        mpi_buffer(None)
    except TypeError:  # Even while one of mpi4py's errors is handled.
        assert_same(ud.from_dlpack(x.T.__dlpack__(max_version=(1, 0), copy=False)).native, VALUES.T)


def test_a_receive_into_memory_that_must_not_change_is_refused(mpi_buffer):
    for native in (make(VALUES, "jax:cpu"), np.frombuffer(VALUES.tobytes(), "float32")):
        with pytest.raises(BufferError, match="not writable"):
            mpi_buffer(ud.asarray(native), write=True)


@pytest.mark.parametrize("way", ["unseen", "wrapped", "borrowed", "sliced"])
@pytest.mark.parametrize(("name", "write"), [("cupy", False), ("cupy", True), ("torch", True), ("jax", False)])
def test_mpi_follows_the_work_on_simulated_streams(mpi_buffer, name, write, way):
    def transfer(buffer):
        taken = mpi_buffer(buffer, write)
        memory = [(taken.address, taken.address + taken.nbytes)]
        sim.driver.memory.touch(mpi, "MPI", *(((), memory) if write else (memory, ())))
        sim.driver.synchronize(mpi.handle, 0)

    with simulation() as sim:
        mpi, framework = sim.driver.new_stream(), sim.frameworks[name]
        for each in (sim.cupy, sim.torch):
            each.use(sim.driver.new_stream())
        native = framework.array(VALUES) + 1
        x = ud.asarray(native)
        with sim.torch.using(sim.driver.new_stream()), sim.cupy.using(sim.driver.new_stream()):
            ud.to(x, "torch", copy=False) + 1  # A read, which a receive must follow.
        if way == "unseen":
            from mpi4py import MPI

            transfer(MPI.buffer.fromaddress(native.ptr, VALUES.nbytes))
            assert sim.take_faults()
        elif way == "wrapped":
            transfer(x)
        else:
            with ud.borrow(x[:, ::2] if way == "sliced" else x, order="C", write=write) as buffer:
                transfer(buffer)


@pytest.mark.gpu
@pytest.mark.parametrize("write", [False, True])
def test_a_cuda_aware_mpi_may_touch_the_memory_at_once(mpi_buffer, write):
    """Like such an MPI, this gets the pointer from mpi4py, and copies on a stream of its own."""
    import cupy

    from tests.support.races import Lane, outcomes

    lane, mpi = Lane("cupy"), cupy.cuda.Stream(non_blocking=True)
    message = make(np.full(12, 7), "cupy", "float32")

    def transfer(buffer):
        taken = mpi_buffer(buffer, write)
        ends = (taken.address, message.data.ptr) if write else (message.data.ptr, taken.address)
        cupy.cuda.runtime.memcpyAsync(*ends, 48, cupy.cuda.runtime.memcpyDeviceToDevice, mpi.ptr)
        mpi.synchronize()

    def attempt(way):
        native = make(np.zeros(12), "cupy", "float32")
        with lane.current():
            lane.stall()
            native.fill(1)
            if way == "borrowed":
                with ud.borrow(native, order="C", write=write) as buffer:
                    transfer(buffer)
            else:
                transfer(native if way == "bare" else ud.asarray(native))
        lane.stream.synchronize()
        return float((native if write else message)[0])

    right, wrong = (7, 1) if write else (1, 0)
    assert outcomes(lambda: attempt("bare")) == [wrong] * 3
    assert outcomes(lambda: attempt("wrapped")) == [right] * 3
    assert outcomes(lambda: attempt("borrowed")) == [right] * 3


def test_a_receive_changes_no_jax_array_that_shared_the_memory(mpi_buffer):
    x = ud.asarray(make(VALUES, "torch:cpu"))
    in_jax = x.to_device("jax:cpu")
    np.frombuffer(mpi_buffer(x, write=True), "float32")[...] = 7
    assert_same(x.native, np.full_like(VALUES, 7))
    assert_same(in_jax.native, VALUES)


@pytest.mark.parametrize("device", [param("torch:cpu"), param("torch:cuda:0")])
def test_autograd_hears_of_a_receive_alone(mpi_buffer, device):
    from mpi4py import MPI

    comm, saved = SimpleNamespace(Send=MPI.buffer.frombuffer, Recv=MPI.buffer.frombuffer), make(VALUES, device)
    x, weight = ud.asarray(saved), torch.ones_like(saved, requires_grad=True)
    loss = (weight * saved).sum()
    comm.Send(x, readonly=True)
    with pytest.raises(BufferError, match="not writable"):
        comm.Send(x, readonly=False)  # A receive that is taken for a send.
    with ud.borrow(x, order="C") as buffer:
        mpi_buffer(buffer)
        with pytest.raises(BufferError, match="not writable"):
            mpi_buffer(buffer, write=True)
    loss.backward(retain_graph=True)
    assert_same(weight.grad, VALUES)
    comm.Recv(x, readonly=False)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()
