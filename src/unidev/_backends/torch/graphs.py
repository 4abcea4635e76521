"""PyTorch's CUDA graphs."""

import contextlib
import ctypes
import gc
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

import torch

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.graphs import Graph, Graphs
from unidev._backends.protocol.transforms import Scope
from unidev._backends.torch.transforms import TRANSFORMS
from unidev._core import runtime
from unidev._core.cuda import graphs
from unidev._core.cuda.streams import Stream


def _end_capture(graph: Any, stream: Stream, allocated: Callable[[], Iterable[int]]) -> None:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The CUDA Graph is empty")
        try:
            graph.capture_end()
        except RuntimeError:
            # torch's allocator and generator leave their capturing state only when a capture ends well.
            graphs.begin_capture(stream)
            try:
                graphs.occupy(allocated(), stream)  # CUDA has destroyed the graph that had these addresses.
            finally:
                with contextlib.suppress(RuntimeError):
                    graph.capture_end()
            raise


def _memory_holders() -> dict[int, Any]:
    """The living tensors by the address of their memory, and the objects that hold some unseen."""
    found = {}
    for each in gc.get_objects():
        if issubclass(type(each), (torch.Tensor, torch.autograd.graph.GradientEdge)):
            try:
                if (storage := each.untyped_storage()).device.type != "meta":  # A compiler's stand-in would warn.
                    found[storage.data_ptr()] = each
            except Exception:
                found[id(each)] = each
    return found


@contextlib.contextmanager
def _with_no_failing_free(device: BackendDevice, graph: Any) -> Iterator[Callable[[], list[int]]]:
    """Around a capture under cudaMallocAsync, where a free that fails aborts the process.

    It fails in a capture that a wait has broken, and for the memory of a graph that has never been launched. So tensors
    that outlive the capture are kept for ever, and with them the graph: CUDA would give its addresses to the next one,
    and torch refuses an address that it takes to be in use. Yields a function that lists those addresses.
    """
    # These make the stream's two cuBLAS workspaces, which torch would otherwise free with the graph.
    ones = torch.ones(8, 8, dtype=torch.float32, device=device.native_device)
    torch.nn.functional.linear(ones @ ones, ones, ones[0])
    mode, before = torch.cuda.get_sync_debug_mode(), _memory_holders()
    with warnings.catch_warnings(action="ignore"):  # It calls itself a prototype.
        torch.cuda.set_sync_debug_mode("error")

    def survivors() -> dict[int, Any]:
        return {key: each for key, each in _memory_holders().items() if key not in before}

    try:
        yield lambda: [key for key, each in survivors().items() if key != id(each) and each.device == ones.device]
    finally:
        torch.cuda.set_sync_debug_mode(mode)
        if kept := survivors():
            runtime.current.leaked += (leaked := [*kept.values(), graph])
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(leaked))  # Or Python frees them as it exits.


class TorchGraphs(Graphs):
    guests = ("cupy",)
    host_generators = MappingProxyType(
        {torch.Generator: lambda each: each.device.type == "cpu" and each.get_state().numpy().tobytes()}
    )

    def settings(self) -> Hashable:
        autocast = torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda")
        return autocast, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()

    def on_this_thread(self) -> Scope:
        scope: Scope = torch.autograd.set_multithreading_enabled(False)
        return scope

    def draws(self, device: BackendDevice) -> object:
        return torch.cuda.default_generators[device.ordinal].get_offset()

    @contextlib.contextmanager
    def taking_part(self, device: BackendDevice, stream: Stream, kept: list[object]) -> Iterator[None]:
        caches = torch.is_autocast_cache_enabled()
        torch.set_autocast_cache_enabled(False)  # A cached cast of a weight would miss its updates.
        try:
            before = torch.get_rng_state().numpy().tobytes()
            with TRANSFORMS.on_stream(device, stream):
                yield
        finally:
            torch.set_autocast_cache_enabled(caches)
        if before != torch.get_rng_state().numpy().tobytes():
            raise graphs.NotCapturableError("it draws random numbers on the host")

    def capture(self, device: BackendDevice, stream: Stream, work: Callable[[], None]) -> Graph:
        # `torch.cuda.graph` would wait for the whole GPU, and empty the allocator's cache.
        graph = torch.cuda.CUDAGraph(keep_graph=True)
        is_pooled = torch.cuda.get_allocator_backend() == "cudaMallocAsync"
        with _with_no_failing_free(device, graph) if is_pooled else contextlib.nullcontext(list) as allocated:
            with torch.inference_mode(False):  # All graphs write the random state that the first one makes here.
                graph.capture_begin(capture_error_mode="thread_local")
            try:
                work()
            finally:
                _end_capture(graph, stream, allocated)
        graph.instantiate()
        return Graph(graph.raw_cuda_graph(), graph.replay)


GRAPHS = TorchGraphs()
