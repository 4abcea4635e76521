"""Like `processes`, for what only a real GPU shows. Children import no more than CuPy and what they are sent."""

import multiprocessing as mp
import threading
import time

import cupy
import numpy as np
import pytest

import unidev as ud
from tests.support.processes import keep, kept, serving, through_pools, through_queues, values_of
from tests.support.spinning import spin
from unidev._core.cuda import sharing

SPAWN = mp.get_context("spawn")


def _late(device, value, seconds):
    """A shared array whose copy is queued behind a spinning kernel, and the stream of both."""
    source = ud.to(np.full(1024, value, np.float32), device)
    cupy.cuda.Device().synchronize()
    ud.asarray(source).synchronize()  # Earlier arrays are unmapped now, which may wait for the GPU.
    stream = cupy.cuda.Stream.from_external(ud.asarray(source).stream)
    with stream:
        spin((1,), (1,), (np.int64(seconds * 1e9),))
    return ud.to_shared(source), stream


def _kept_values():
    return values_of(kept())


def _stop_waiting():
    sharing.await_count = lambda *args: None


def race(device):
    process, ask = serving(SPAWN)

    def attempt(value):
        x, stream = _late(device, value, 0.5)
        ask(keep, x)
        was_busy = not stream.done
        return was_busy, bool((ask(_kept_values) == value).all())

    attempt(1)  # This starts CUDA there, and loads the kernels.
    assert [attempt(value) for value in (2, 3)] == [(True, True)] * 2
    ask(_stop_waiting)
    assert not all(attempt(value)[1] for value in (4, 5)), "the control has not lost the race"
    process.kill()


def _late_array(value, seconds):
    return _late("cupy", value, seconds)[0]


def _free():
    ud.asarray(cupy.zeros(1)).synchronize()
    return cupy.cuda.runtime.memGetInfo()[0]


def _taken_and_returned(source):
    """By how many times its size the free memory falls as a child gets a shared copy, and rises as that is killed."""
    process, ask = serving(SPAWN)
    ask(keep, ud.to_shared(source[:8]))  # This starts CUDA there.
    before = _free()
    ask(keep, ud.to_shared(source))
    held = _free()
    process.kill()
    process.join()
    deadline = time.monotonic() + 2
    while (after := _free()) < held + source.nbytes and time.monotonic() < deadline:
        time.sleep(0.05)
    return (before - held) / source.nbytes, (after - held) / source.nbytes


def kills():
    # The free memory is the whole GPU's. So the array is far larger than a context, and other programs may spoil a try.
    source, tries = cupy.ones(2**30, np.float32), []
    while not tries or min(tries[-1]) < 0.75:
        assert len(tries) < 4, tries
        tries.append(_taken_and_returned(source))

    process, ask = serving(SPAWN)
    finished = ask(_late_array, 1, 0)
    finished.synchronize()
    unfinished = ask(_late_array, 2, 60)
    process.kill()
    process.join()
    start = time.monotonic()
    with pytest.raises(ud.ExchangeError, match="its values are lost"):
        unfinished.native.get()
    assert (finished.native.get() == 1).all()
    assert time.monotonic() - start < 20


def _fault_later():
    fault = cupy.RawKernel('extern "C" __global__ void fault() { __trap(); }', "fault")
    fault.compile()
    x, stream = _late("cupy", 0, 5)
    with stream:
        fault((1,), (1,), ())
    return x


def read_in_flight(ending):
    """The read is under way when its sender is killed or has a fault."""
    cupy.zeros(1).get()
    process, ask = serving(SPAWN)
    ask(_late_array, 0, 0).synchronize()  # This loads the sender's kernels, which would wait for its spinning one.
    native = (ask(_late_array, 1, 60) if ending == "kill" else ask(_fault_later)).native
    if ending == "kill":
        threading.Timer(1, process.kill).start()
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError, match="cudaErrorAssert"):
        native.get()
    process.kill()


def queues_and_pools():
    through_queues("spawn", "cupy")
    through_pools("forkserver", "cupy")
