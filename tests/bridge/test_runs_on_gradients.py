"""Gradients through `runs_on`, from JAX and from torch."""

import contextlib
import gc
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.test_util import check_grads

import unidev as ud
from tests.support.arrays import DEVICES, assert_same, make, param, read
from tests.support.bodies import like, module_of, scaled_sine

X = np.array([0.5, -1.0, 2.0], np.float32)
VALUES = {"real": (X.astype(float), X + 2.0 * np.ones(3)), "complex": (X + 1j * np.arange(3), 0.5j - X.astype(float))}


def _by_jax(loss, *values):
    return jax.grad(loss, argnums=range(len(values)))(*map(jnp.asarray, values))


def _by_jitted_jax(loss, *values):
    return jax.block_until_ready(jax.jit(jax.grad(loss, argnums=range(len(values))))(*values))


def _by_torch(loss, *values):
    tensors = [torch.tensor(value, requires_grad=True) for value in values]
    loss(*tensors).backward()
    return [torch.zeros_like(tensor) if tensor.grad is None else tensor.grad for tensor in tensors]


@pytest.fixture(params=[_by_jax, _by_jitted_jax, _by_torch], ids=["jax", "jitted-jax", "torch"])
def gradients(request):
    return request.param


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("caller", [param("jax:cpu"), param("jax:cuda:0")])
@pytest.mark.parametrize("target", [one for one in DEVICES if "jax" not in one.id])
def test_check_grads(caller, target, kind):
    arguments = [make(values, caller) for values in VALUES[kind]]
    for function in (scaled_sine(target), jax.jit(scaled_sine(target))):
        check_grads(lambda *args, f=function: f(*map(jnp.asarray, args)), arguments, order=1, modes=["rev"])


@pytest.mark.usefixtures("x64")
@pytest.mark.parametrize("kind", VALUES)
@pytest.mark.parametrize("caller", [param("torch:cpu"), param("torch:cuda:0")])
@pytest.mark.parametrize("target", DEVICES)
def test_gradcheck(caller, target, kind):
    assert torch.autograd.gradcheck(
        scaled_sine(target), [make(values, caller).requires_grad_() for values in VALUES[kind]]
    )


@pytest.mark.parametrize("target", ["jax", "torch", "numpy"])
def test_integers_and_unused_results(gradients, target):
    xp = module_of(target)

    def vjp(inputs, outputs, cotangents):
        (x, _, counts), (scaled, unused, rounded) = inputs, cotangents
        assert rounded is None
        assert_same(unused, 0 * X)
        assert_same(outputs[1], 2 * x)
        return scaled * counts.astype(x.dtype), None, None

    @ud.runs_on(target, returns=lambda x, ignored, counts: (x, x, counts), vjp=vjp if target == "numpy" else None)
    def several(x, ignored, counts):
        return x * xp.asarray(counts, dtype=x.dtype), 2 * x, counts + 1

    def loss(x, ignored):
        counts = (x > 0) + (torch.tensor(2, dtype=torch.int32) if torch.is_tensor(x) else 2)
        scaled, _, rounded = several(x, ignored, counts)
        return (scaled * rounded).sum()

    of_x, of_ignored = gradients(loss, X, X)
    assert_same(of_x, np.float32([12, 6, 12]))
    assert_same(of_ignored, 0 * X)


def test_a_vjp_sees_containers_constants_and_named_arguments(gradients):
    def vjp(inputs, outputs, cotangents, *, gain):
        (weights, tree), (seeds,) = inputs, cotangents
        assert_same(outputs[0]["y"], gain * weights * tree["a"] - tree["b"][0])
        assert seeds["y"].flags.c_contiguous
        return None, {"a": gain * weights * seeds["y"], "b": [-seeds["y"]]}

    @ud.runs_on("numpy", returns=lambda weights, tree: {"y": weights}, vjp=vjp)
    def combine(weights, tree, gain=1.0):
        return {"y": gain * weights * tree["a"] - tree["b"][0]}

    of_a, of_b = gradients(lambda a, b: combine(tree={"b": [b], "a": a}, gain=3.0, weights=X)["y"].sum(), X, X)
    assert_same(of_a, 3 * X)
    assert_same(of_b, -np.ones_like(X))


@pytest.mark.parametrize("target", ["jax", "torch"])
def test_a_vjp_overrides_the_framework(gradients, target):
    straight_through = ud.runs_on(target, returns=like, vjp=lambda inputs, outputs, cotangents: 5 * cotangents[0])
    rounded = straight_through(lambda x: module_of(target).round(x))
    assert_same(gradients(lambda x: rounded(x).sum(), X)[0], np.full_like(X, 5))


def test_without_a_vjp_a_gradient_raises(gradients):
    @ud.runs_on("numpy", returns=like)
    def opaque(x):
        return 2 * x

    with pytest.raises(TypeError, match=r"opaque.*vjp="):
        gradients(lambda x: opaque(x).sum(), X)

    def stopped(x):
        return (x * opaque(x.detach() if torch.is_tensor(x) else jax.lax.stop_gradient(x))).sum()

    assert_same(gradients(stopped, X)[0], 2 * X)


def test_a_torch_body_that_autograd_cannot_follow_raises():
    @ud.runs_on("torch", returns=like)
    def opaque(x):
        return torch.from_numpy(2 * x.detach().numpy())

    with pytest.raises(jax.errors.JaxRuntimeError, match=r"opaque failed.*vjp="):
        _by_jitted_jax(lambda x: opaque(x).sum(), X)


def test_integer_results_need_no_vjp(gradients):
    order = ud.runs_on("numpy", returns=lambda x: SimpleNamespace(shape=x.shape, dtype="int32"))
    ranks = order(lambda x: x.argsort().astype(np.int32))
    assert_same(gradients(lambda x: (x * ranks(x)).sum(), X)[0], np.float32([1, 0, 2]))


@pytest.mark.parametrize(
    ("vjp", "message"),
    [
        (lambda *_: (X[:2], X), r"vjp= of add gave float32 of shape \(2,\) as gradient\[0\]"),
        (lambda *_: (X, X.astype(float)), r"vjp= of add gave float64 .* as gradient\[1\]"),
        (lambda *_: (X,), "vjp= of add gave 1 gradients; it must give a tuple of 2"),
        (lambda *_: None, "vjp= of add gave a NoneType"),
        (lambda *_: ({"x": X}, X), r"vjp= of add gave gradient\[0\]\['x'\]"),
        (lambda *_: 1 / 0, r"(?s)(?=.*division by zero)(?=.*\badd\b)"),
    ],
)
def test_a_fault_in_the_vjp_reaches_the_caller(gradients, vjp, message):
    @ud.runs_on("numpy", returns=like, vjp=vjp)
    def add(x, y):
        return x + y

    with pytest.raises((ValueError, ZeroDivisionError, jax.errors.JaxRuntimeError), match=message):
        gradients(lambda x, y: add(x, y).sum(), X, X)


def test_a_gradient_that_a_vjp_leaves_out_is_not_taken_for_zero(gradients):
    def loss_with(vjp):
        add = ud.runs_on("numpy", returns=lambda tree: tree["a"], vjp=vjp)(lambda tree: tree["a"] + tree["b"])
        return lambda a, b: add({"a": a, "b": b}).sum()

    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match=r"call for .*gradient\[0\]\['b'\]"):
        gradients(loss_with(lambda *_: {"a": X}), X, X)
    assert_same(gradients(loss_with(lambda *_: (None,)), X, X)[1], 0 * X)


@pytest.mark.parametrize("mode", [contextlib.nullcontext, torch.no_grad, torch.inference_mode])
def test_the_parameters_of_a_module_as_an_argument(mode):
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh())

    @ud.runs_on("torch", returns=lambda parameters, x: x)
    def apply(parameters, x):
        return torch.func.functional_call(model, parameters, (x,))

    parameters = ud.to({name: value.detach() for name, value in model.named_parameters()}, "jax:cpu", copy=True)
    with mode():
        found = jax.block_until_ready(jax.jit(jax.grad(lambda parameters: apply(parameters, X).sum()))(parameters))
    assert all(value.grad is None for value in model.parameters())
    model(torch.tensor(X)).sum().backward()
    for name, value in model.named_parameters():
        np.testing.assert_allclose(found[name], read(value.grad), rtol=1e-5)


def test_a_torch_caller_differentiates_what_a_torch_body_closes_over():
    weight = torch.ones(3, requires_grad=True)
    ud.runs_on("torch")(lambda x: x * weight)(torch.tensor(X)).sum().backward()
    assert_same(weight.grad, X)


def test_a_torch_body_that_draws_random_numbers_gives_their_gradient_or_raises():
    dropout, ones = ud.runs_on("torch", returns=like)(torch.nn.Dropout(0.5)), np.ones(100, np.float32)
    assert_same(*jax.jit(jax.grad(lambda x: ((y := dropout(x)).sum(), y), has_aux=True))(ones))
    with pytest.raises(RuntimeError, match="drew random numbers"):
        _by_jitted_jax(lambda x: jax.lax.map(dropout, x[None]).sum(), ones)


def test_a_jax_body_runs_once_and_may_be_differentiated_again():
    runs = []

    @ud.runs_on("jax")
    def square(x):
        runs.append(1)
        return x * x if x[0] > 0 else -x

    x = torch.tensor(X, requires_grad=True)
    total = square(x).sum()
    total.backward(retain_graph=True)
    assert len(runs) == 1
    total.backward()
    assert_same(x.grad, 4 * X)


def test_writing_to_a_result_leaves_the_gradient_right():
    x = torch.tensor(X, requires_grad=True)
    ud.runs_on("jax")(jnp.exp)(x).mul_(2).sum().backward()
    np.testing.assert_allclose(read(x.grad), 2 * np.exp(X), rtol=1e-6)


@pytest.mark.parametrize("target", ["jax:cpu", "numpy"])
def test_writing_to_an_argument_before_backward_raises(target):
    x = torch.tensor(X, requires_grad=True) * 1
    total = scaled_sine(target)(x, x).sum()
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        total.backward()


def test_backward_keeps_the_x64_setting_of_its_forward():
    x = torch.tensor([1 + 2.0**-40], dtype=torch.float64, requires_grad=True)
    with jax.enable_x64(True):
        total = ud.runs_on("jax")(jnp.square)(x).sum()
    total.backward()
    assert x.grad.item() == 2 + 2.0**-39


def test_a_wrapped_tensor_and_torch_func():
    function, x = scaled_sine("jax:cpu"), torch.tensor(X, requires_grad=True)
    function(ud.asarray(x), X).native.sum().backward()
    for gradient in (x.grad, torch.func.grad(lambda x: function(x, X).sum())(x.detach())):
        np.testing.assert_allclose(read(gradient), np.cos(X) * X, rtol=1e-6)


# The tracer itself reads `.grad` of each tensor that enters a graph.
@pytest.mark.filterwarnings("ignore:The .grad attribute of a Tensor", "ignore::DeprecationWarning:torch")
def test_a_compiled_torch_caller():
    sine = ud.runs_on("jax")(jnp.sin)
    loss = torch.compile(lambda x: sine(2 * x).sum(), backend="eager")
    np.testing.assert_allclose(_by_torch(loss, X)[0], 2 * np.cos(2 * X), rtol=1e-5)


def test_a_jax_body_may_call_a_torch_one_under_backward():
    nested = ud.runs_on("jax")(jax.jit(lambda x: scaled_sine("torch:cpu")(x, x)))
    np.testing.assert_allclose(_by_torch(lambda x: nested(x).sum(), X)[0], np.cos(X) * X + np.sin(X), rtol=1e-5)


def test_residuals_go_with_the_graph_or_its_backward_pass():
    x = torch.tensor(X, requires_grad=True)
    exp = ud.runs_on("jax")(jnp.exp)
    exp(x).sum().backward()
    gc.collect()
    before = len(jax.live_arrays("cpu"))
    gc.disable()
    try:
        totals = [exp(x).sum() for _ in range(10)]
        assert len(jax.live_arrays("cpu")) >= before + 10
        totals.pop()
        sum(totals).backward()
        assert len(jax.live_arrays("cpu")) <= before + 1  # JAX lets go of its latest argument late.
    finally:
        gc.enable()


def test_two_frameworks_cannot_both_follow_a_call():
    weight = torch.ones(3, requires_grad=True)
    with pytest.raises(ValueError, match=r"scaled_sine.*detach"):
        jax.jit(lambda x: scaled_sine("torch:cpu")(x, weight))(X)


@pytest.mark.parametrize("target", ["numpy", "torch:cpu"])
@pytest.mark.parametrize("constant", [False, True])
def test_autograd_does_not_add_into_what_a_vjp_gave(target, constant):
    ones = make(np.ones(3), target, "f4")

    def vjp(inputs, outputs, cotangents):
        gradient = ones if constant else cotangents[0] * 1
        return gradient, gradient

    add = ud.runs_on(target, vjp=vjp)(lambda x, y: x + y)
    x, y = (torch.zeros(3, requires_grad=True) for _ in range(2))
    for _ in range(2):
        add(x, y).sum().backward()
    assert x.grad.tolist() == y.grad.tolist() == [2] * 3
    assert ones.tolist() == [1] * 3


def test_a_later_change_to_a_container_reaches_neither_compiled_code_nor_the_gradient():
    def vjp(inputs, outputs, cotangents, options):
        return cotangents[0] * options["factors"][0]

    scale = ud.runs_on("numpy", returns=like, vjp=vjp)(lambda x, options: x * options["factors"][0])
    options, t = {"factors": [2]}, torch.ones(3, requires_grad=True)
    compiled, loss = jax.jit(lambda x: scale(x, options)).lower(X).compile(), scale(t, options).sum()
    options["factors"][0] = 100
    loss.backward()
    assert t.grad.tolist() == [2] * 3
    assert_same(compiled(X), 2 * X)


@pytest.mark.parametrize("target", ["numpy", "torch:cpu", "torch", "jax:cpu"])
def test_a_later_write_to_another_frameworks_argument_does_not_change_the_gradient(target):
    t, weights = torch.zeros(3, requires_grad=True), X.copy()
    vjp = (lambda inputs, outputs, cotangents: (cotangents[0] * inputs[1], None)) if target == "numpy" else None
    loss = ud.runs_on(target, vjp=vjp)(lambda x, y: x * y)(t, weights).sum()
    weights[:] = 100
    loss.backward()
    assert_same(t.grad, X)
