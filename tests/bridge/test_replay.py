"""`replay=True`, on a GPU and on a stand-in for torch's graphs. `test_ordering.py` has the waits and holds."""

import contextlib
import ctypes
import gc
import pickle
import types
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support import graphs
from unidev._backends.protocol.transforms import transforms_of
from unidev._backends.registry import backend_named
from unidev._bridge.replay import MOST_CAPTURES
from unidev._core import runtime
from unidev._core.cuda.driver import BindingsDriver
from unidev._core.cuda.graphs import NotCapturableError, addresses_in

VALUES = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)
ON_GPU = [pytest.param(f"{name}:cuda:0", marks=pytest.mark.gpu) for name in ("torch", "cupy")]


class Place:
    """A framework for bodies, which count their runs in Python."""

    def __init__(self, device):
        self.device, self.jax_device, self.runs = device, "jax:" + device.partition(":")[2], 0
        self.xp = torch if device.startswith("torch") else __import__("cupy")

    def own(self, values):
        return ud.to(np.asarray(values), self.device, copy=True)

    def jax(self, values=VALUES):
        return ud.to(np.asarray(values), self.jax_device)

    def replayed(self, body, **options):
        def counted(*args, **kwargs):
            self.runs += 1
            return body(*args, **kwargs)

        return ud.runs_on(self.device.partition(":")[0], replay=True, **{"returns": lambda x: x, **options})(counted)

    @contextlib.contextmanager
    def no_python(self):
        before = self.runs
        yield
        assert self.runs == before


def _place(device):
    with graphs.taped() if device == "torch:cpu" else contextlib.nullcontext():
        yield Place(device)
        gc.collect(1)


@pytest.fixture(params=["torch:cpu", *ON_GPU])
def place(request):
    yield from _place(request.param)


@pytest.fixture(params=["torch:cpu", ON_GPU[0]])
def on_torch(request):
    yield from _place(request.param)


def host(x):
    return ud.to(x, "numpy", copy=True)


def close(actual, expected):
    np.testing.assert_allclose(host(actual), expected, rtol=1e-4, atol=1e-5)


def _loop(function):
    return jax.jit(lambda x: jax.lax.fori_loop(0, 1, lambda _, y: function(y), x))


def _scan(function):
    return jax.jit(lambda x: jax.lax.scan(lambda _, y: (None, function(y)), None, jnp.stack([x * 0, x]))[1][1])


WAYS = pytest.mark.parametrize("way", [lambda f: f, jax.jit, _loop, _scan], ids=["eager", "jit", "fori_loop", "scan"])


@WAYS
def test_a_replay_runs_no_python_and_leaves_earlier_results(place, way):
    function = way(place.replayed(lambda x: place.xp.tanh(x) * 2))
    results = [function(place.jax())]
    host(results[0])
    with place.no_python():
        results += [function(place.jax(VALUES + step)) for step in (1, 2, 3)]
        for step, result in enumerate(results):
            close(result, np.tanh(VALUES + step) * 2)


@WAYS
def test_an_update_in_place_is_seen_and_a_new_value_of_a_name_is_not(place, way):
    settings = types.ModuleType("settings")
    settings.weight, settings.scale = place.own(VALUES), 2
    function, x = way(place.replayed(lambda x: x + settings.weight * settings.scale)), place.jax()
    close(function(x), VALUES * 3)
    with place.no_python():
        settings.weight += 1
        close(function(x), VALUES * 3 + 2)
        settings.weight, settings.scale = None, 5
        others = [place.own(VALUES * 0) for _ in range(50)]
        close(function(x), VALUES * 3 + 2)
    del others


@WAYS
def test_a_weight_that_is_given_other_memory_captures_anew(on_torch, way):
    weight = on_torch.own(VALUES)
    function, x = way(on_torch.replayed(lambda x: x + weight)), on_torch.jax()
    for step in range(6):
        weight.data = on_torch.own(VALUES * step)
        for _ in range(2):
            close(function(x), VALUES * (step + 1))


@WAYS
@pytest.mark.parametrize("size", [2, 2**16, 2**20])
def test_an_update_of_a_number_on_the_host_is_seen(place, way, size):
    scales = np.ones(size, np.float32)
    function, x = way(place.replayed(lambda x: x * float(scales[1]))), place.jax()
    for scales[1] in range(6):
        for _ in range(2):
            close(function(x), VALUES * scales[1])


@pytest.mark.parametrize("shape", [(), (3,)])
def test_torch_tells_when_a_tensor_on_the_host_has_changed(shape):
    tensor = torch.zeros(shape)
    read = transforms_of(backend_named("torch")).baked_in(tensor)
    before = read(tensor)
    assert read(tensor) == before
    tensor += 1
    assert read(tensor) != before


@WAYS
def test_random_numbers_differ_on_every_call(place, way):
    noise = torch.rand_like if place.xp is torch else lambda x: place.xp.random.gamma(2, size=x.shape, dtype=x.dtype)
    function, x = way(place.replayed(lambda x: x + noise(x))), place.jax()
    assert len({host(function(x)).tobytes() for _ in range(5)}) == 5


def test_torchs_random_numbers_are_replayed(on_torch):
    function, x = on_torch.replayed(lambda x: torch.rand_like(x)), on_torch.jax()
    function(x)
    with on_torch.no_python():
        assert not np.array_equal(function(x), function(x))


def test_random_numbers_from_the_host_are_never_frozen(place, caplog):
    generator = np.random.default_rng(0)
    function, x = place.replayed(lambda x: x + generator.random()), place.jax()
    assert len({host(function(x)).tobytes() for _ in range(4)}) == 4
    assert "random numbers" in caplog.text


def test_random_numbers_from_a_generator_of_torchs_on_the_host_are_never_frozen(on_torch, caplog):
    generator = torch.Generator()

    def draw():
        with torch.utils._python_dispatch._disable_current_modes():  # No graph records the host's work.
            return torch.rand((), generator=generator).item()

    function, x = on_torch.replayed(lambda x: x + draw()), on_torch.jax()
    assert len({host(function(x)).tobytes() for _ in range(4)}) == 4
    assert "random numbers" in caplog.text


@WAYS
def test_a_body_that_cannot_be_captured_runs_unreplayed(place, way, caplog):
    function = way(place.replayed(lambda x: x * 2 if x.sum() > 0 else x * 3))
    for sign in (1, -1, 1, -1):
        close(function(place.jax(VALUES + sign)), (VALUES + sign) * (2 if sign > 0 else 3))
    assert caplog.text.count("runs unreplayed") == 1
    close(torch.rand_like(ud.to(place.own(VALUES), "torch")) * 0, VALUES * 0)
    other = place.replayed(lambda x: x + 1)
    other(place.jax())
    with place.no_python():
        close(other(place.jax()), VALUES + 1)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["torch:cuda:0", "cupy:cuda:0"])
@pytest.mark.parametrize("through", ["numpy", "jax"])
def test_a_body_that_leaves_its_stream_runs_unreplayed(device, through):
    place = Place(device)
    function = place.replayed(lambda x: ud.to(ud.to(x, through) + 1, device))
    for step in range(3):
        close(function(place.jax(VALUES + step)), VALUES + step + 1)


@pytest.mark.gpu
def test_one_graph_serves_a_body_in_torch_and_cupy():
    import cupy

    place = Place("torch:cuda:0")
    function = jax.jit(place.replayed(lambda x: ud.to(cupy.sin(ud.to(x * 2, "cupy")), "torch") + 1))
    host(function(place.jax()))
    with place.no_python():
        close(function(place.jax(VALUES + 1)), np.sin((VALUES + 1) * 2) + 1)


def test_a_write_to_what_the_body_closes_over_happens_once_for_each_call(place):
    total = place.own(VALUES * 0)

    def accumulate(x):
        total[...] += x
        return total

    function = place.replayed(accumulate)
    results = [function(place.jax()) for _ in range(4)]
    for count, result in enumerate(results, 1):
        close(result, VALUES * count)
    assert place.runs == 2


def test_a_body_that_keeps_its_state_in_new_arrays_is_right(place):
    state = {}

    def accumulate(x):
        state["total"] = state.get("total", 0) + x
        return state["total"]

    function = place.replayed(accumulate)
    for count in range(1, 7):
        close(function(place.jax()), VALUES * count)


def test_a_body_that_sets_itself_up_is_captured_at_its_second_call(place):
    cache = {}
    function = place.replayed(lambda x: x + cache.setdefault("ones", place.xp.ones_like(x)))
    function(place.jax()), function(place.jax())
    with place.no_python():
        close(function(place.jax(VALUES * 2)), VALUES * 2 + 1)


def test_an_odd_tensor_elsewhere_in_the_program_stops_no_capture(place):
    class Opaque(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            raise TypeError("not supported")

    odd = torch.ones(1).as_subclass(Opaque)
    function = place.replayed(lambda x: x + 1)
    function(place.jax())
    del odd
    with place.no_python():
        close(function(place.jax()), VALUES + 1)


def test_a_uniarray_that_is_closed_over_is_never_stale(place):
    weight = ud.asarray(place.jax())
    function = place.replayed(lambda x: x + ud.to(weight, place.device))
    for step in range(3):
        close(function(place.jax()), VALUES * 2 + step)
        weight += 1


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("is_counted", [True, False], ids=["by torch, transposed", "as by a raw kernel"])
def test_a_write_reaches_the_caller_although_torch_does_not_count_it(on_torch, mode, is_counted):
    function = on_torch.replayed(lambda x: (x if is_counted else x.data).add_(1) * 2)
    x = on_torch.own(VALUES)
    with mode():
        for _ in range(3):
            function(x.T if is_counted else x)
    close(x, VALUES + 3)
    assert on_torch.runs == 2


def test_an_argument_that_is_only_read_stays_good_for_autograd(on_torch):
    function, x = on_torch.replayed(lambda x: x * 2), on_torch.own(VALUES)
    weight = on_torch.own(VALUES).requires_grad_()
    loss = (weight * x).sum()
    function(x), function(x)
    loss.backward()
    close(weight.grad, VALUES)


def test_a_write_to_a_mutable_argument_reaches_the_caller(place):
    def double_and_add(x, y):
        x *= 2
        return x + y

    function, x, y = place.replayed(double_and_add, returns=None), place.own(VALUES), place.own(VALUES)
    function(x, y)
    with place.no_python():
        close(function(x, y), VALUES * 5)
        close(x, VALUES * 4)
    close(function(y, y), VALUES * 4)
    close(y, VALUES * 2)


def test_shapes_dtypes_and_other_arguments_each_have_their_capture(place):
    function = place.replayed(lambda x, by: {"product": x * by, "by": [by]}, returns=None)
    cases = [
        (VALUES, 2),
        (VALUES[:2], 2),
        (VALUES.astype(np.float16), 2),
        (VALUES, 0.0),
        (VALUES, -0.0),
        (VALUES[:0], 2),
    ]
    for scope in (contextlib.nullcontext, place.no_python):
        with scope():
            for values, by in cases:
                result = function(place.jax(values), by=by)
                assert host(result["product"]).tobytes() == (values * by).tobytes()
                assert result["by"].pop() == by


def test_the_cache_is_bounded_and_a_changing_number_is_not_captured_for_ever(place, monkeypatch):
    monkeypatch.setattr("unidev._bridge.replay.MOST_CAPTURES", 2)
    function, x = place.replayed(lambda x, by: x * by), place.jax()
    for by in range(6):
        close(function(x, by), VALUES * by)
    assert place.runs == 6 + 2 < MOST_CAPTURES
    for _ in range(3):
        function(x, 9)
    with place.no_python():
        function(x, 9), function(x, 1)
    function(x, 0)
    assert place.runs == 8 + 4 + 1


def test_a_changing_number_is_not_tried_for_ever_in_a_body_that_cannot_be_captured(place, monkeypatch, caplog):
    monkeypatch.setattr("unidev._bridge.replay.MOST_CAPTURES", 2)
    function, x = place.replayed(lambda x, by: x * by if x.sum() < 9 else x), place.jax()
    for by in range(6):
        close(function(x, by), VALUES * by)
    assert caplog.text.count("runs unreplayed") == 2


def test_constants_of_another_framework_and_a_body_that_fills_out(place):
    def add(x, y, *, out):
        place.xp.add(x, y, out=out)

    function = ud.runs_on(place.device, replay=True, returns=lambda x, y: x)(add)
    for step in range(3):
        compiled = jax.jit(lambda x, y=place.own(VALUES * step): function(x, y))  # noqa: B008
        for shift in range(3):
            close(compiled(place.jax(VALUES + shift)), VALUES * (step + 1) + shift)
        close(function(place.jax(), place.own(VALUES * step)), VALUES * (step + 1))


def test_narrowed_results_are_checked_after_each_replay(on_torch):
    declared = jax.ShapeDtypeStruct((3, 4), np.int32)
    function = jax.jit(on_torch.replayed(lambda x: x.long() * 2**20, returns=lambda x: declared))
    for step in range(3):
        close(function(on_torch.jax(VALUES * 0 + step)), VALUES * 0 + step * 2**20)
    with pytest.raises(Exception, match="do not fit"):
        host(function(on_torch.jax(VALUES * 0 + 2**20)))


def test_threads_get_their_own_results(place):
    function = place.replayed(lambda x: x * 2)
    compiled = jax.jit(function)

    def work(number):
        return [(function, compiled)[step % 2](place.jax(VALUES + number)) for step in range(20)]

    with ThreadPoolExecutor(4) as threads:
        for number, results in enumerate(threads.map(work, range(4))):
            close(jnp.stack(results), np.broadcast_to((VALUES + number) * 2, (20, 3, 4)))


def _network(place):
    torch.manual_seed(0)
    layers = torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)
    return torch.nn.Sequential(*layers).to(place.device.removeprefix("torch:"))


def _twice(function):
    return lambda x: function(function(x))


def _twice_by_scan(function):
    return lambda x: jax.lax.scan(lambda y, _: (function(y), None), x, length=2)[0]


@pytest.mark.parametrize(
    "twice", [_twice, _twice_by_scan, lambda f: jax.vmap(_twice(f))], ids=["calls", "scan", "vmap"]
)
@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_gradient_is_replayed(on_torch, twice, compile):
    network = _network(on_torch)
    function = twice(on_torch.replayed(network))
    gradient = compile(jax.grad(lambda x: (function(x) ** 2).sum()))
    host(gradient(on_torch.jax()))
    with on_torch.no_python():
        for step in range(3):
            with torch.no_grad():
                network[0].weight += 0.1
            x = on_torch.own(VALUES + step).requires_grad_()
            (network(network(x)) ** 2).sum().backward()
            close(gradient(on_torch.jax(VALUES + step)), host(x.grad))


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_rule_is_replayed(place, compile):
    def vjp(inputs, outputs, cotangents):
        place.runs += 1
        return cotangents[0] * place.xp.cos(inputs[0])

    function = place.replayed(lambda x: place.xp.sin(x), vjp=vjp)
    gradient = compile(jax.grad(lambda x: function(x).sum()))
    host(gradient(place.jax()))
    with place.no_python():
        close(gradient(place.jax(VALUES + 1)), np.cos(VALUES + 1))


@pytest.mark.parametrize("compile", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_gradient_of_dropout_has_the_forward_mask(on_torch, compile):
    function = on_torch.replayed(lambda x: torch.nn.functional.dropout(x))

    @compile
    def value_and_gradient(x):
        y, pull_back = jax.vjp(function, x)
        return y, pull_back(jnp.ones_like(x))[0]

    masks = set()
    for _ in range(4):
        y, gradient = value_and_gradient(on_torch.jax(np.ones(64, np.float32)))
        close(gradient, host(y))
        masks.add(host(y).tobytes())
    assert len(masks) == 4


def test_torchs_own_autograd_still_reaches_the_weights(on_torch):
    network = _network(on_torch).requires_grad_(False)
    function, x = on_torch.replayed(network), on_torch.own(VALUES)
    function(x)
    with on_torch.no_python():
        close(function(x * 2), host(network(x * 2)))
    network.requires_grad_()
    function(x).sum().backward()
    close(network[2].bias.grad, [3] * 4)


def test_as_jax_takes_new_weights_and_captures_anew_for_another_mode(on_torch):
    module = torch.nn.Sequential(_network(on_torch), torch.nn.BatchNorm1d(4).to(on_torch.device.removeprefix("torch:")))
    module.register_forward_hook(lambda *_: setattr(on_torch, "runs", on_torch.runs + 1))
    (replayed, params, state), (usual, _, _) = ud.as_jax(module, replay=True), ud.as_jax(module)
    params, state = ud.to((params, state), on_torch.jax_device)

    def step(apply):
        def loss(params, x):
            outputs, new_state = apply(params, state, x)
            return jnp.sin(outputs).sum(), new_state

        return jax.jit(jax.value_and_grad(loss, has_aux=True))

    for is_training in (True, False):
        module.train(is_training)
        ours, x = step(replayed), on_torch.jax()
        jax.block_until_ready(ours(params, x))
        params = jax.tree.map(lambda each: each * 1.5, params)
        with on_torch.no_python():
            found = jax.block_until_ready(ours(params, x))
        jax.tree.map(lambda a, b: close(a, host(b)), found, step(usual)(params, x))


@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
def test_on_the_cpu_the_option_changes_nothing(target):
    scales = [1]
    function = ud.runs_on(target, replay=True)(lambda x: x * scales[0])
    for scales[0] in (2, 3):
        close(function(ud.to(VALUES, "jax:cpu")), VALUES * scales[0])


def test_the_option_is_checked_and_pickles():
    with pytest.raises(TypeError, match="replay= is True or False"):
        ud.runs_on("torch", replay="yes")
    assert pickle.loads(pickle.dumps(ud.runs_on("numpy", replay=True)(np.sin)))._options.replay


def test_the_addresses_of_a_graph_are_read_from_the_drivers_own_structures(monkeypatch):
    from cuda.bindings import driver as api

    def table(*words):
        kept.append((ctypes.c_size_t * len(words))(*words))
        return ctypes.addressof(kept[-1])

    kept, success, kind = [], api.CUresult.CUDA_SUCCESS, api.CUgraphNodeType
    by_table = types.SimpleNamespace(func=1, extra=0, kernelParams=table(table(10), table(11, 12), table(13)))
    by_buffer = types.SimpleNamespace(extra=table(1, table(20, 21), 2, table(16), 0))
    copy, fill = api.CUDA_MEMCPY3D(), api.CUDA_MEMSET_NODE_PARAMS()
    copy.srcMemoryType = copy.dstMemoryType = api.CUmemorytype.CU_MEMORYTYPE_DEVICE
    copy.srcDevice, copy.dstDevice, fill.dst = 30, 31, 40
    nodes = [("KERNEL", by_table), ("KERNEL", by_buffer), ("MEMCPY", copy), ("MEMSET", fill), ("MEM_ALLOC", None)]
    answers = {
        "cuGraphGetNodes": lambda graph, count=0: (success, nodes[:count], len(nodes)),
        "cuGraphNodeGetType": lambda node: (success, getattr(kind, f"CU_GRAPH_NODE_TYPE_{node[0]}")),
        "cuFuncGetParamInfo": lambda _, at: (
            (success, 0, (8, 16, 4)[at]) if at < 3 else (api.CUresult.CUDA_ERROR_INVALID_VALUE, None, None)
        ),
        **{f"cuGraph{name}NodeGetParams": lambda node: (success, node[1]) for name in ("Kernel", "Memcpy", "Memset")},
    }
    driver = object.__new__(BindingsDriver)
    driver._api, driver._on = types.SimpleNamespace(**vars(api) | answers), lambda _, call, *args: call(*args)[-1]
    monkeypatch.setattr(runtime, "current", runtime.Runtime(driver))
    assert addresses_in(0, 0) == {10, 11, 12, 20, 21, 30, 31, 40}
    copy.dstMemoryType = api.CUmemorytype.CU_MEMORYTYPE_HOST
    with pytest.raises(NotCapturableError, match="the host"):
        addresses_in(0, 0)
