"""Stand-ins for CUDA graphs, on which unidev's own capturing and replaying run unchanged.

Like real ones, they run no work while they record, no Python of the body when they are launched, and always use the
same memory. `taped` serves the real torch on the CPU, for values. `simulated` serves the simulated GPUs, for order.
"""

import contextlib
import ctypes
import types

import pytest
import torch

from unidev._backends.protocol.graphs import Graph, Graphs
from unidev._backends.protocol.transforms import Transforms
from unidev._bridge import capture, replay
from unidev._core import runtime
from unidev._core.cuda import graphs
from unidev._core.cuda.streams import HOST, stream_at


class _StandIn(Graphs):
    def __init__(self, patch, backend_name):
        self.addresses, self.captures, self.launches = [], 0, 0
        for module in (capture, replay):
            patch.setattr(module, "graphs_of", lambda device: self if device.backend.name == backend_name else None)
        patch.setattr(graphs, "addresses_in", lambda handle, ordinal: self.addresses[handle])

    def graph(self, addresses, launch):
        def counted():
            self.launches += 1
            launch()

        self.captures += 1
        self.addresses.append(set(addresses))
        return Graph(len(self.addresses) - 1, counted)


def _tensors(tree):
    return [leaf for leaf in torch.utils._pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _record(work):
    """The operators that `work` calls. Their effects are undone."""
    tape, originals, random_state = [], {}, torch.get_rng_state()

    class Recorder(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags):
                raise RuntimeError("operation not permitted when stream is capturing")
            for tensor in _tensors((args, kwargs)):
                storage = tensor.untyped_storage()
                originals.setdefault(storage.data_ptr(), (storage, storage.clone()))
            result = operator(*args, **kwargs or {})
            if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
                # `data` is an alias that keeps today's memory and shape, and has a version counter of its own.
                tape.append(
                    torch.utils._pytree.tree_map_only(
                        torch.Tensor, lambda each: each.data, (operator, args, kwargs or {}, result)
                    )
                )
            return result

    try:
        with Recorder():
            work()
    finally:
        torch.set_rng_state(random_state)
        for storage, values in originals.values():
            storage.copy_(values)
    return tape


class _Tapes(_StandIn):
    @property
    def host_generators(self):
        from unidev._backends.torch.graphs import TorchGraphs  # `simulated` needs no torch.

        return TorchGraphs.host_generators

    def settings(self):
        return torch.is_grad_enabled()

    def draws(self, device):
        return torch.get_rng_state().numpy().tobytes()

    def taking_part(self, device, stream, kept):
        return contextlib.nullcontext()

    def capture(self, device, stream, work):
        tape = _record(work)

        def launch():
            with torch.no_grad():
                for operator, args, kwargs, result in tape:
                    for fixed, value in zip(_tensors(result), _tensors(operator(*args, **kwargs)), strict=True):
                        fixed.copy_(value)

        return self.graph([tensor.data_ptr() for tensor in _tensors(tape)], launch)


@contextlib.contextmanager
def taped():
    from unidev._backends.torch.transforms import TRANSFORMS

    driver = types.SimpleNamespace(
        copy=lambda destination, source, nbytes, *_: ctypes.memmove(destination, source, nbytes),
        is_idle=lambda *_: True,
        is_capturing=lambda *_: False,
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(runtime, "current", runtime.Runtime(driver))
        patch.setattr(graphs, "take_stream", lambda ordinal: HOST)
        patch.setitem(vars(TRANSFORMS), "on_stream", lambda device, stream: contextlib.nullcontext())
        patch.setitem(vars(TRANSFORMS), "baked_in", lambda native: torch.Tensor.data_ptr)
        yield _Tapes(patch, "torch")


class _SimulatedGraphs(_StandIn):
    """A launch touches the memory that the kernels would, and computes no values."""

    def __init__(self, patch, sim):
        super().__init__(patch, "cupy")
        # torch 2.11 has one for all its graphs.
        self._sim, self._random_state = sim, sim.cupy.array([0.0])
        runtime.current.leaked.append(self._random_state)
        sim.driver.synchronize(1, 0)

    @contextlib.contextmanager
    def taking_part(self, device, stream, kept):
        cupy, empty = self._sim.cupy, self._sim.cupy.empty
        with pytest.MonkeyPatch.context() as patch, cupy.using(self._sim.driver.stream(stream.handle)):
            patch.setitem(vars(cupy), "empty", lambda *args: kept.append(empty(*args)) or kept[-1])
            yield

    def capture(self, device, stream, work):
        cupy, memory, kernels = self._sim.cupy, self._sim.driver.memory, []
        memory.touch(cupy.current(), "the start of a capture", [], [self._random_state.extent])

        def note(what, reads, writes):
            kernels.append((what, [each.extent for each in reads], [each.extent for each in writes]))
            return False

        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(vars(cupy), "launch", note)
            work()

        def launch():
            memory.touch(cupy.current(), "the start of a replay", [], [self._random_state.extent])
            for what, reads, writes in kernels:
                memory.touch(cupy.current(), f"{what} in a graph", reads, writes)

        return self.graph([low for _, reads, writes in kernels for low, _ in (*reads, *writes)], launch)


@contextlib.contextmanager
def simulated(sim):
    transforms = Transforms()
    transforms.on_stream = lambda device, stream: sim.cupy.using(sim.driver.stream(stream.handle))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(graphs, "take_stream", lambda ordinal: stream_at(sim.driver.new_stream().handle, ordinal))
        patch.setattr(capture, "transforms_of", lambda backend: transforms)
        yield _SimulatedGraphs(patch, sim)
