"""How torch's own capture is begun and ended, against a stand-in for `torch.cuda` and on a GPU."""

import os
import subprocess
import sys
import warnings
import weakref
from types import SimpleNamespace

import pytest
import torch

from unidev._backends.registry import backend_named
from unidev._core import runtime
from unidev._core.cuda import graphs
from unidev._core.cuda.streams import HOST


class Cuda:
    """Like torch 2.11, it has one random state for all graphs, which the first capture makes."""

    def __init__(self):
        self.backend, self.sync_mode, self.random_state = "native", 0, None

    def capture_begin(self, capture_error_mode):
        if self.random_state is None:
            self.random_state = torch.empty(1)
        self.random_state.fill_(0)

    capture_end = instantiate = replay = raw_cuda_graph = lambda self: None


@pytest.fixture
def cuda(monkeypatch):
    cuda = Cuda()
    monkeypatch.setattr(runtime, "current", runtime.Runtime())
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda keep_graph: cuda)
    monkeypatch.setattr(torch.cuda, "get_allocator_backend", lambda: cuda.backend)
    monkeypatch.setattr(torch.cuda, "get_sync_debug_mode", lambda: cuda.sync_mode)
    monkeypatch.setattr(torch.cuda, "set_sync_debug_mode", lambda mode: setattr(cuda, "sync_mode", mode))
    return cuda


def capture(work):
    from unidev._backends.torch.graphs import GRAPHS

    return GRAPHS.capture(backend_named("torch").device("cpu", 0), HOST, work)


def test_a_capture_in_inference_mode_leaves_the_random_state_writable(cuda):
    modes = []
    for mode in (True, False):
        with torch.inference_mode(mode):
            capture(lambda: modes.append(torch.is_inference_mode_enabled()))
    assert modes == [True, False]


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_in_cudas_pool_a_wait_raises_early_and_what_outlives_the_capture_is_never_freed(cuda, backend):
    cuda.backend, older, seen = backend, torch.ones(2), {}

    def work():
        view, new = older[:1], older + 1
        seen.update(mode=cuda.sync_mode, view=weakref.ref(view), new=weakref.ref(new))
        raise RuntimeError("a wait")

    with pytest.raises(RuntimeError, match="a wait"):
        capture(work)
    is_pooled = backend == "cudaMallocAsync"
    assert (seen["mode"], cuda.sync_mode) == ("error" if is_pooled else 0, 0)
    assert (seen["view"](), seen["new"]() is not None) == (None, is_pooled)
    assert any(each is cuda for each in runtime.current.leaked) == is_pooled


def test_in_cudas_pool_a_graph_that_leaves_no_tensor_is_not_kept(cuda):
    cuda.backend, cuda.random_state = "cudaMallocAsync", torch.empty(1)
    capture(lambda: torch.ones(2))
    assert not runtime.current.leaked


def test_a_capture_passes_over_the_stand_ins_that_torch_compile_leaves_alive(cuda):
    from torch._subclasses.fake_tensor import FakeTensorMode

    from unidev._bridge.capture import _span

    cuda.backend, cuda.random_state = "cudaMallocAsync", torch.empty(1)
    with FakeTensorMode():
        stand_in = torch.ones(2)
    torch.set_warn_always(True)  # It would warn once in a process.
    try:
        with warnings.catch_warnings(record=True, action="always") as caught:
            capture(lambda: None)
            assert _span(stand_in, backend_named("torch").device("cpu", 0)) is None
    finally:
        torch.set_warn_always(False)
    assert not [each for each in caught if "FakeTensor" in str(each.message)]


@pytest.mark.parametrize("backend", ["native", "cudaMallocAsync"])
def test_in_cudas_pool_another_graph_takes_the_addresses_of_a_broken_one(cuda, backend, monkeypatch):
    cuda.backend, cuda.random_state, steps, made = backend, torch.empty(1), [], []

    def capture_end():
        steps.append("end")
        if len(steps) == 1:
            raise RuntimeError("invalidated")

    def allocate(nbytes, stream, ordinal):
        steps.append("allocate")
        return made[0].data_ptr() + (steps.count("allocate") - 3) * nbytes

    cuda.capture_end, runtime.current.driver = capture_end, SimpleNamespace(allocate=allocate)
    monkeypatch.setattr(graphs, "begin_capture", lambda stream: steps.append("begin"))
    with pytest.raises(RuntimeError, match="invalidated"):
        capture(lambda: made.append(torch.ones(2)))
    assert steps == ["end", "begin", *["allocate"] * (3 if backend == "cudaMallocAsync" else 0), "end"]


@pytest.mark.gpu
@pytest.mark.parametrize("condition", ["(y := x + 1).sum() > 0", "[y := x + 1, torch.cuda.synchronize()]"])
def test_replays_in_cudas_pool(condition):
    """torch refuses the first wait. The second reaches CUDA, and breaks the capture."""
    program = f"""if True:
        import gc, torch, unidev as ud
        layer, x, runs = torch.nn.Linear(8, 8).cuda().requires_grad_(False), torch.ones(4, 8, device="cuda"), []
        replayed = ud.runs_on("torch", replay=True)
        replayed(layer)(x)  # Its graph is dropped before any launch.
        torch.cuda.synchronize(), gc.collect()
        branching = replayed(lambda x: x * 2 if {condition} else y)
        function = replayed(lambda x: runs.append(1) or layer(x).tanh())
        for step in range(3):
            assert branching(x + step).eq(2 + 2 * step).all()
            assert torch.allclose(function(x + step), layer(x + step).tanh(), atol=1e-5)
        assert len(runs) == 2
    """
    settings = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    subprocess.run([sys.executable, "-c", program], env=os.environ | settings, check=True)
