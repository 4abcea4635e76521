"""Two simulated GPUs, with stand-ins for CuPy, torch and JAX, on which unidev's own code runs unchanged.

    with simulation() as sim:                # a fixture is `with simulation() as sim: yield sim`
        side = sim.driver.new_stream()
        with sim.cupy.using(side):
            x = ud.asarray(sim.cupy.array([1, 2]))
        ud.to(x, "torch").get()

Leaving the block asserts that no access raced and nothing was freed early. Work runs only at `driver.finish()` or
when the host waits. `driver.calls`, `driver.fail` and `driver.memory.capacity` count and break calls.
"""

import contextlib
import gc
import weakref

import numpy as np
import pytest

import unidev as ud
from tests.support.simulated.driver import SimulatedDriver
from tests.support.simulated.immutable import ImmutableFramework
from tests.support.simulated.mutable import CuPyArray, MutableFramework, TorchArray
from unidev._backends import registry
from unidev._backends.jax import memory as jax_backend
from unidev._backends.jax import pool as jax_pool
from unidev._backends.protocol.indexing import indexing_of
from unidev._backends.protocol.transforms import Transforms
from unidev._bridge import call, dispatch, eager
from unidev._core import runtime
from unidev._core.cuda import transfers
from unidev._core.loan import StreamLoan
from unidev._functions.namespace import _namespaces


class Simulation:
    def __init__(self):
        self.driver = SimulatedDriver()
        self.cupy = MutableFramework("cupy", self.driver, CuPyArray, negative_strides=True)
        self.torch = MutableFramework("torch", self.driver, TorchArray, negative_strides=False)
        self.jax = ImmutableFramework(self.driver)
        self.frameworks = {"cupy": self.cupy, "torch": self.torch, "jax": self.jax}
        self.loans = weakref.WeakSet()
        self._pinned = []

    def pinned(self, values):
        """A NumPy array in pinned memory."""
        array = np.array(values, np.float32)
        self._pinned.append(array)
        self.driver.pin(array.ctypes.data, array.nbytes, 0)
        return array

    def take_faults(self):
        """The faults so far, for a control that must have some."""
        faults, self.driver.faults[:] = self.driver.faults[:], []
        return faults

    def check(self):
        assert not self.driver.faults, "\n".join(self.driver.faults)

    def check_all_released(self):
        """With every array dropped: once the work has run, one hand-over must release all memory."""
        self.driver.finish()
        ud.to(np.zeros(1), "numpy")
        assert not runtime.current.leaked, "an owner was leaked"
        assert self.driver.memory.nbytes_in_use == 0, "memory is still held after its work has run"


@contextlib.contextmanager
def _emptied(container):
    saved = container.copy()
    container.clear()
    try:
        yield
    finally:
        container.clear()
        container.update(saved)


@contextlib.contextmanager
def simulation(public_routes=False):
    """With `public_routes`, JAX imports go through its public `from_dlpack`."""
    if "driver" in vars(runtime.current):
        gc.collect()  # A real loan must not end on the simulated driver.
    sim = Simulation()
    with pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        simulated = runtime.Runtime(sim.driver)
        simulated.observers = runtime.current.observers
        patch.setattr(runtime, "current", simulated)
        patch.setattr(jax_pool, "_started_gpus", list)  # Those of the real JAX.
        for module, name, value in sim.jax.patches(public_routes):
            patch.setattr(module, name, value)
        for state in (registry.backend_of_type, registry.host_device().targets, indexing_of, _namespaces):
            stack.enter_context(_emptied(state))
        for name, framework in sim.frameworks.items():
            patch.setitem(registry._backends, name, framework)
            registry.backend_of_type[framework.array_type] = framework
            indexing_of[framework] = framework.indexing
        for module in (call, dispatch, eager):
            patch.setattr(module, "transforms_of", lambda backend: Transforms())
        _track_loans(patch, sim.loans)
        try:
            yield sim
            sim.check()
        finally:
            for loan in list(sim.loans):
                loan._stream = None  # Nor may a simulated loan end on the real one.


def treat_transfers_as_large(patch, threads=1):
    """Send arrays of a few elements the way of those with many megabytes: in chunks, through pinned memory."""
    for module in (transfers, jax_backend):
        for name in vars(module).keys() & {"SMALL_UPLOAD", "STAGED_UPLOAD_FROM", "PINNED_DOWNLOAD_FROM"}:
            patch.setattr(module, name, 0)
    patch.setattr(transfers, "CHUNK", 8)
    patch.setattr(transfers, "_MOST_THREADS", threads)


def _track_loans(patch, loans):
    initialise = StreamLoan.__init__

    def tracked(loan, *args, **kwargs):
        loans.add(loan)
        initialise(loan, *args, **kwargs)

    patch.setattr(StreamLoan, "__init__", tracked)
