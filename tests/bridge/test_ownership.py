"""Whose memory a body's arguments and results are, and what happens when a weight changes under a gradient."""

import collections
import ctypes
import dataclasses
import functools
import sys
import types
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import DEVICES, assert_same, make, param, pointer, read
from tests.support.bodies import like
from unidev._bridge import closures

X = np.array([0.5, -1.0, 2.0], np.float32)
MUTABLE = [one for one in DEVICES if "jax" not in one.id]
JAX = [param("jax:cpu"), param("jax:cuda:0")]
TORCH = [param("torch:cpu"), param("torch:cuda:0")]
EAGER_AND_JIT = pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])


def double_in_place(x):
    x *= 2
    return x


@EAGER_AND_JIT
@pytest.mark.parametrize("caller", JAX)
@pytest.mark.parametrize("target", MUTABLE)
def test_a_body_may_write_to_a_jax_argument(target, caller, transform):
    x, double = make(X, caller), ud.runs_on(target, returns=like)(double_in_place)
    assert_same(transform(lambda x: double(x) + x)(x), 3 * X)
    assert_same(x + 0, X)


@pytest.mark.parametrize("target", [one for one in MUTABLE if one.id != "numpy"])
def test_a_body_may_write_to_a_read_only_memory_map(target, tmp_path):
    np.save(tmp_path / "x.npy", X)
    x = np.load(tmp_path / "x.npy", mmap_mode="r")
    assert_same(ud.runs_on(target)(double_in_place)(x), 2 * X)
    assert_same(x, X)


@pytest.mark.parametrize("target", MUTABLE)
def test_a_write_does_not_reach_the_constant_of_a_trace(target):
    add = ud.runs_on(target, returns=like)(lambda x, constant: x + double_in_place(constant))
    step = jax.jit(lambda x: add(x, X))
    for _ in range(3):
        assert_same(step(X), 3 * X)


@EAGER_AND_JIT
def test_the_gradient_of_a_torch_body_that_starts_in_place(transform):
    x, relu = jnp.asarray(X), ud.runs_on("torch", returns=like)(torch.nn.ReLU(inplace=True))
    assert_same(transform(jax.grad(lambda x: (relu(x) * x).sum()))(x), np.float32([1, 0, 4]))
    assert_same(x + 0, X)


def test_a_write_does_not_reach_what_autograd_has_saved():
    def square(x):
        x *= x
        return x

    x = torch.tensor(X, requires_grad=True)
    ud.runs_on("numpy", vjp=lambda inputs, outputs, seeds: 2 * inputs[0] * seeds[0])(square)(x).sum().backward()
    assert_same(x, X)
    assert_same(x.grad, 2 * X)


@pytest.mark.parametrize(("copy", "expected"), [(None, 2 * X), (True, X)])
def test_a_mutable_argument_is_shared_unless_a_copy_is_asked_for(copy, expected):
    x = X.copy()
    assert_same(ud.runs_on("torch", copy=copy)(double_in_place)(x), 2 * X)
    assert_same(x, expected)


@EAGER_AND_JIT
@pytest.mark.parametrize("copy", [None, False])
@pytest.mark.parametrize(
    ("caller", "target"), [param("jax:cpu", "numpy"), param("jax:cpu", "torch"), param("jax:cuda:0", "cupy")]
)
def test_copy_false_shares_and_a_copy_is_traced(caller, target, copy, transform):
    x, seen = make(X, caller), []

    @ud.runs_on(target, returns=like, copy=copy)
    def note(x, *, out):
        seen.append(pointer(x))
        out[...] = x

    with ud.trace() as trace:
        transform(note)(x).block_until_ready()
    assert (seen == [pointer(x)]) == (copy is False)
    assert any(event.kind == "copy" and "could write" in event.reason for event in trace.events) == (copy is None)


@pytest.mark.parametrize("target", MUTABLE)
@pytest.mark.parametrize("part", [lambda buffer: buffer, lambda buffer: buffer[...], lambda buffer: buffer.reshape(3)])
def test_a_buffer_that_the_body_reuses_changes_no_earlier_result(device, target, part):
    buffer = make(X, target)

    @ud.runs_on(target)
    def negate(x):
        buffer[...] = -x
        return part(buffer)

    first, second = negate(make(X, device)), negate(make(2 * X, device))
    assert_same(first, -X)
    assert_same(second, -2 * X)


@pytest.mark.parametrize("alias", [torch.Tensor.detach, lambda buffer: torch.from_numpy(buffer.numpy())])
def test_a_new_tensor_on_a_reused_buffer_is_copied(alias):
    buffer = torch.zeros(3)
    fill = ud.runs_on("torch")(lambda x: alias(buffer.copy_(x)))
    first, _ = fill(X), fill(2 * X)
    assert_same(first, X)


@pytest.mark.parametrize(
    ("caller", "target"),
    [
        param("torch:cpu", "numpy"),
        param("numpy", "torch"),
        param("jax:cpu", "torch"),
        param("jax:cuda:0", "cupy"),
        param("cupy:cuda:0", "torch"),
    ],
)
def test_a_new_result_is_not_copied(caller, target):
    seen = []

    @ud.runs_on(target)
    def negate(x):
        result = -x
        seen.append(pointer(result))
        return result

    assert [pointer(negate(make(X, caller)))] == seen


def _with_jax(function, transform):
    _, pull_back = jax.vjp(transform(function), jnp.zeros(3))
    return lambda: jax.block_until_ready(pull_back(jnp.ones(3))[0])


def _with_torch(function, retained):
    x = torch.zeros(3, requires_grad=True)
    total = function(x).sum()
    if retained:
        torch.autograd.grad(total, x, retain_graph=True)
    return lambda: torch.autograd.grad(total, x)[0]


@pytest.mark.parametrize("change", ["in place", "rebound", "not at all"])
@pytest.mark.parametrize("target", DEVICES)
@pytest.mark.parametrize(
    "forward",
    [
        lambda function: _with_jax(function, lambda function: function),
        lambda function: _with_jax(function, jax.jit),
        lambda function: _with_torch(function, retained=False),
        lambda function: _with_torch(function, retained=True),
    ],
    ids=["jax", "jitted-jax", "torch", "torch-again"],
)
def test_a_weight_that_changes_before_the_backward_pass(forward, target, change):
    model = {"weight": make(X, target)}
    vjp = None if target.startswith(("jax", "torch")) else lambda inputs, outputs, seeds: seeds[0] * model["weight"]
    backward = forward(ud.runs_on(target, returns=like, vjp=vjp)(lambda x: x * model["weight"]))
    if change == "in place":
        model["weight"] *= 2
    elif change == "rebound":
        model["weight"] = model["weight"] * 2
    try:
        gradient = backward()
    except RuntimeError as error:
        gradient = str(error)
    if isinstance(gradient, str):
        assert change != "not at all"
        assert "has changed since the forward pass" in gradient or "modified by an inplace operation" in gradient
    else:
        assert_same(gradient, X)


@dataclasses.dataclass
class Record:
    name: str
    values: list


def _in_a_class(weight):
    class Holder:
        held = weight

        @property
        def value(self):
            return self.held

    holder = Holder()
    return lambda: holder.value


@dataclasses.dataclass(slots=True)
class Slotted:
    held: object


@dataclasses.dataclass(slots=True)
class MoreSlotted(Slotted):
    other: int = 0


class Table(dict):
    def __init__(self, held):
        self.held = held


def _held_by(holder):
    return lambda: holder.held


def _in_a_module(weight):
    module = types.ModuleType("weights")
    module.held = weight
    return lambda: module.held


def _last_of(items):
    return lambda: items[-1]


def _under(key, table):
    return lambda: table[key]


HIDING_PLACES = {
    "long list": lambda weight: _last_of([*range(50_000), weight]),
    "long dict": lambda weight: _under("w", {**{str(at): (at, [at]) for at in range(50_000)}, "w": weight}),
    "many objects": lambda weight: functools.partial(
        lambda rows: rows[-1][-1].values[0],
        [[Record("", [weight if row == at == 199 else at]) for at in range(200)] for row in range(200)],
    ),
    "deque": lambda weight: _last_of(collections.deque([weight])),
    "inherited slot": lambda weight: _held_by(MoreSlotted(weight)),
    "attribute of a dict": lambda weight: _held_by(Table(weight)),
    "class": _in_a_class,
    "module": _in_a_module,
}


@pytest.mark.parametrize("place", HIDING_PLACES)
def test_a_weight_is_found_wherever_it_is(place):
    weight = torch.tensor(X)
    find = HIDING_PLACES[place](weight)
    backward = _with_jax(ud.runs_on("torch:cpu", returns=like)(lambda x: x * find()), jax.jit)
    weight *= 2
    with pytest.raises(RuntimeError, match="has changed"):
        backward()


@pytest.mark.parametrize(("others", "kind"), [(5000, int), (0, np.float32), (0, lambda number: [number])])
def test_a_number_in_a_long_dict_or_a_list_or_of_numpys_is_found(others, kind):
    table = {**dict.fromkeys(map(str, range(others)), 0), "by": kind(2)}
    backward = _with_jax(ud.runs_on("torch:cpu", returns=like)(lambda x: x * float(np.sum(table["by"]))), jax.jit)
    table["by"] = kind(3)
    with pytest.raises(RuntimeError, match="has changed"):
        backward()


def test_what_cannot_be_read_is_passed_over():
    shrunk = torch.empty(2**26)
    shrunk.untyped_storage().resize_(4)
    unreadable = [weakref.proxy(Record("", [])), torch._efficientzerotensor(3), shrunk]
    backward = _with_jax(ud.runs_on("torch:cpu", returns=like)(lambda x: x * len(unreadable)), jax.jit)
    assert backward().tolist() == [3] * 3


def test_a_long_attribute_is_followed_only_if_the_body_names_it(monkeypatch):
    class Trainer:
        def __init__(self):
            self.dataset, self.weights = [np.zeros(1) for _ in range(30_000)], list(torch.ones(3000, 1).clone())

        def body(self, x):
            return x * self.weights[-1]

    monkeypatch.setattr(closures, "_MOST_OBJECTS", 10_000)
    trainer = Trainer()
    backward = _with_jax(ud.runs_on("torch:cpu", returns=like)(trainer.body), jax.jit)
    trainer.weights[-1] = torch.zeros(1)
    with pytest.raises(RuntimeError, match="has changed"):
        backward()


def test_plain_data_is_passed_over_and_too_many_arrays_are_refused(monkeypatch):
    monkeypatch.setattr(closures, "_MOST_OBJECTS", 1000)
    data = [Record(str(at), [at, {"label": 1.0}]) for at in range(30_000)]
    gradient = jax.grad(lambda x: ud.runs_on("torch:cpu", returns=like)(lambda x: x * len(data))(x).sum())
    assert gradient(X).tolist() == [30_000] * 3
    data[:] = [np.zeros(1) for _ in range(3000)]
    with pytest.raises(RuntimeError, match=r"more than 1,000 objects .*data"):
        gradient(X)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["kept", "again"])
@pytest.mark.parametrize("change", ["write", "assign"])
@pytest.mark.parametrize("target", TORCH)
def test_a_change_through_data_where_torch_itself_is_right(target, change, transform):
    weight = make(X, target)
    backward = _with_jax(ud.runs_on(target, returns=like)(lambda x: x * (weight + 0)), transform)
    weight.data.mul_(2) if change == "write" else setattr(weight, "data", weight * 2)
    if transform is jax.jit:
        with pytest.raises(RuntimeError, match="has changed"):
            backward()
    else:
        assert_same(backward(), X)


THROUGH_DATA = {
    "mul_": lambda weight: weight.data.mul_(2),
    "step": lambda weight: setattr(weight, "data", weight.data.sub_(1e-6)),
    "swap": lambda weight: weight.data.copy_(weight.data.flip(0)),
    "assign": lambda weight: setattr(weight, "data", weight.data * 2),
}


@EAGER_AND_JIT
@pytest.mark.parametrize("change", THROUGH_DATA)
@pytest.mark.parametrize("target", TORCH)
def test_a_change_through_data_to_a_weight_that_the_gradient_needs(target, change, transform):
    weight = torch.nn.Parameter(make(X, target))
    function = ud.runs_on(target, returns=like)(lambda x: x * weight)
    assert_same(_with_jax(function, transform)(), X)
    backward = _with_jax(function, transform)
    THROUGH_DATA[change](weight)
    own = (weight * weight).sum()
    # JAX makes it a ValueError in a function that has run before.
    with pytest.raises((RuntimeError, ValueError), match=r"has changed|modified by an inplace operation"):
        backward()
    own.backward()
    assert_same(_with_jax(function, transform)(), read(weight.detach()))


@pytest.mark.parametrize("is_counted", [True, False])
@pytest.mark.parametrize("use", ["data", "checkpoint"])
@pytest.mark.parametrize("target", TORCH)
def test_a_changed_weight_whose_version_autograd_does_not_check(target, use, is_counted):
    from torch.utils.checkpoint import checkpoint

    weight = make(X, target)

    def body(x):
        return x * weight.data if use == "data" else checkpoint(lambda x: x * weight, x, use_reentrant=False)

    backward = _with_jax(ud.runs_on(target, returns=like)(body), lambda function: function)
    (weight if is_counted else weight.data).mul_(2)
    with pytest.raises(RuntimeError, match="has changed"):
        backward()


def test_a_weight_that_only_a_raw_kernel_reads_in_the_backward_pass():
    weight = torch.tensor(X)

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(weight)
            return x * weight

        @staticmethod
        def backward(context, seed):
            raw = (ctypes.c_float * 3).from_address(context.saved_tensors[0].data_ptr())
            return seed * torch.tensor(list(raw)), None

    backward = _with_jax(ud.runs_on("torch:cpu", returns=like)(lambda x: Scale.apply(x, weight)), lambda each: each)
    weight.data.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward()


@EAGER_AND_JIT
@pytest.mark.parametrize("earlier_modes", [(), (False,), (False, True, False)])
@pytest.mark.parametrize("target", TORCH)
def test_statistics_that_the_body_keeps_may_change(target, earlier_modes, transform):
    norm = torch.nn.BatchNorm1d(1).to(target.removeprefix("torch:"))
    function = ud.runs_on(target, returns=like)(lambda x: norm(x[:, None] + 1)[:, 0] + x)
    for is_training in earlier_modes:
        norm.train(is_training)
        _with_jax(function, transform)()
    norm.train()
    first, second = (_with_jax(function, transform) for _ in range(2))
    np.testing.assert_allclose([first(), second()], 1, atol=1e-3)


@EAGER_AND_JIT
@pytest.mark.parametrize("target", TORCH)
def test_statistics_that_a_pass_in_eval_has_read_may_not(target, transform):
    norm = torch.nn.BatchNorm1d(1).to(target.removeprefix("torch:"))
    function = ud.runs_on(target, returns=like)(lambda x: norm(x[:, None] + 1)[:, 0])
    _with_jax(function, transform)()
    norm.eval()
    backward = _with_jax(function, transform)
    norm.train()
    _with_jax(function, transform)
    norm.eval()
    with pytest.raises((RuntimeError, ValueError), match=r"has changed|modified by an inplace"):
        backward()


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_gpus_checksum_tells_which_tensor_has_changed(device, monkeypatch):
    from unidev._backends.torch import checksums

    monkeypatch.setattr(checksums, "_BATCH_BYTES", 2**16)
    dtypes = torch.uint8, torch.bfloat16, torch.float32, torch.float64, torch.complex64, torch.int64
    tensors = [(torch.arange(size, device=device) % 99 + 1).to(dtype)[1:] for dtype in dtypes for size in (4, 70_001)]
    tensors += [tensors[-3].clone().conj(), torch.rand(5, 6, device=device).T[::2], torch.ones((), device=device)]
    before = checksums.summed_together(tensors)
    assert checksums.summed_together(tensors[::-1]) == before[::-1]
    for at, tensor in enumerate(tensors):
        tensor[(-1,) * tensor.ndim] = 0
        now = checksums.summed_together(tensors)
        assert [index for index in range(len(tensors)) if now[index] != before[index]] == [at]
        before = now
    weight = torch.ones(4096, device=device)
    changes = weight, -weight, weight * 2, torch.nextafter(weight, 2 * weight)
    assert len(set(checksums.summed_together(changes))) == len(changes)


@pytest.mark.gpu
@pytest.mark.parametrize(("replay", "expected"), [(False, 2), (True, 0)])
def test_each_pass_waits_once_for_all_the_weights(replay, expected):
    weights = [torch.ones(3, device="cuda") for _ in range(300)]
    function = ud.runs_on("torch", returns=like, replay=replay)(lambda x: x * weights[0] * weights[-1])
    x = make(X, "jax:cuda:0")
    for _ in range(4):
        with ud.trace() as trace:
            gradient = jax.grad(lambda x: function(x).sum())(x)
        assert_same(gradient, np.ones_like(X))
    assert sum("are checked for changes" in event.reason for event in trace.events) == expected


@pytest.mark.gpu
def test_no_checksum_is_taken_under_a_capture():
    from unidev._backends.torch.transforms import TRANSFORMS

    weight = torch.ones(3, device="cuda")
    result = weight * 2
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        assert TRANSFORMS.fingerprints([weight], True) == TRANSFORMS.fingerprints([weight], False)
        torch.mul(weight, 3, out=result)
    graph.replay()
    assert result.tolist() == [3] * 3


class Trainer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.scale, self.calls, self.loss, self.act = 2.0, 0, 0.0, torch.nn.RReLU(0.5, 0.5)

    def forward(self, x):
        self.calls += 1
        return self.act(x) * self.scale


@pytest.mark.parametrize("change", ["scale", "mode", "loss"])
def test_a_number_or_a_mode_that_changes_before_the_body_runs_again(change):
    model = Trainer().eval()
    function = ud.runs_on("torch:cpu", returns=like)(model)
    kept, again = (_with_jax(function, transform) for transform in (lambda function: function, jax.jit))
    model.train() if change == "mode" else setattr(model, change, 3.0)
    assert kept().tolist() == [1] * 3
    if change == "loss":
        assert again().tolist() == [1] * 3
    else:
        with pytest.raises(RuntimeError, match=f"{'training' if change == 'mode' else 'scale'}. has changed"):
            again()


def test_a_number_that_a_rule_closes_over_and_that_changes():
    settings, x = {"by": 2}, torch.ones(3, requires_grad=True)
    scale = ud.runs_on("numpy", vjp=lambda _, __, seeds: seeds[0] * settings["by"])(lambda x: x * settings["by"])
    total = scale(x).sum()
    settings["by"] = 3
    with pytest.raises(RuntimeError, match=r"settings.by. has changed"):
        total.backward()


def test_a_weight_that_changes_after_a_batched_forward_pass():
    weight, x = X.copy(), torch.ones(2, 3, requires_grad=True)
    scale = ud.runs_on("numpy", vjp=lambda inputs, outputs, seeds: seeds[0] * weight)(lambda x: x * weight)
    total = torch.vmap(scale)(x).sum()
    weight *= 2
    with pytest.raises(RuntimeError, match="has changed"):
        total.backward()


def test_scratch_space_that_a_body_shares_with_its_vjp_may_change():
    scratch = np.zeros(3, np.float32)
    double = ud.runs_on("numpy", vjp=lambda inputs, outputs, seeds: np.multiply(seeds[0], 2, out=scratch))(
        lambda x: np.multiply(x, 2, out=scratch)
    )
    x = torch.tensor(X, requires_grad=True)
    double(double(x)).sum().backward()
    assert x.grad.tolist() == [4] * 3


@pytest.mark.parametrize(("caller", "target"), [("numpy", "torch"), ("torch:cpu", "jax"), ("jax:cpu", "numpy")])
def test_the_work_is_linear_in_the_leaves(caller, target):
    identity = ud.runs_on(target)(lambda tree: tree)

    def calls_for(leaves):
        tree, calls = [make(X, caller) for _ in range(leaves)], []
        identity(tree)
        sys.setprofile(lambda *_: calls.append(None))
        try:
            identity(tree)
        finally:
            sys.setprofile(None)
        return len(calls)

    assert calls_for(1000) < 11 * calls_for(100)


@pytest.mark.gpu
@pytest.mark.parametrize("caller", ["numpy", "torch:cpu"])
def test_host_arguments_do_not_pull_a_jax_body_off_the_gpu(caller):
    weights, places = jnp.asarray(X), []

    @ud.runs_on("jax")
    def scale(x):
        places.append((result := x * weights).device.platform)
        return result

    assert_same(scale(make(X, caller)), X * X)
    assert places == ["gpu"]


class Copying:
    """An array of a framework that copies whatever it is given."""

    def __init__(self, producer):
        self.values = np.from_dlpack(producer).copy()


@pytest.fixture(scope="module")
def copying():
    ud.register_target("copying", array_type=Copying, from_dlpack=Copying, to_dlpack=lambda array: array.values)
    return "copying"


@EAGER_AND_JIT
def test_out_of_a_target_that_cannot_share(copying, transform):
    @ud.runs_on(copying, returns=like)
    def negate(x, *, out):
        out.values[...] = -x.values

    assert_same(transform(negate)(make(X, "jax:cpu")), -X)


@EAGER_AND_JIT
@pytest.mark.parametrize("copy", [None, False])
def test_warp_as_the_body(transform, copy):
    warp = pytest.importorskip("warp")

    @ud.runs_on("warp", returns=like, copy=copy)
    def same(x, *, out):
        warp.copy(out, x)
        if copy is None:
            x.zero_()

    x = jnp.asarray(X)
    assert_same(transform(same)(x), X)
    assert_same(transform(ud.runs_on("warp", returns=like, copy=copy)(lambda x: warp.clone(x)))(x), X)
    assert_same(x + 0, X)


def test_warp_as_the_caller(device):
    warp = pytest.importorskip("warp")
    result = ud.runs_on(device)(lambda x: x + x)(warp.array(X, device="cpu"))
    assert isinstance(result, warp.array)
    assert_same(result.numpy(), 2 * X)
