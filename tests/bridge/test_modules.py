"""`as_jax` and `as_torch`, with stock models, against those models in their own framework."""

import copy
import dataclasses
import functools
import pickle
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, make, param, read

X = np.random.default_rng(0).normal(size=(8, 4)).astype(np.float32)


@pytest.fixture(params=[param("torch:cpu"), param("torch:cuda:0")])
def place(request):
    torch.manual_seed(0)
    place = request.param.removeprefix("torch:")
    with jax.default_device(jax.devices(place.partition(":")[0])[0]):
        yield place


def network(*middle):
    return torch.nn.Sequential(torch.nn.ReLU(inplace=True), torch.nn.Linear(4, 6), *middle, torch.nn.Linear(6, 2))


def assert_matches_torch(module, place, loss_of, *args, tolerance=1e-4, **kwargs):
    """The loss, the gradients and the buffers after one step. The module must stay as it was."""
    module.to(place)
    reference, before = copy.deepcopy(module), copy.deepcopy(module.state_dict())
    reference.to(place)  # This packs an RNN's weights again, which a copy has scattered.
    apply, params, state = ud.as_jax(module)

    def loss(params):
        outputs, new_state = apply(params, state, *jax.tree.map(jnp.asarray, args), **jax.tree.map(jnp.asarray, kwargs))
        return loss_of(outputs), new_state

    tensors = jax.tree.map(lambda values: torch.tensor(values, device=place), (args, kwargs))
    expected = loss_of(reference(*tensors[0], **tensors[1]))
    expected.backward()
    step = jax.value_and_grad(loss, has_aux=True)
    for run in (step, jax.jit(step), jax.value_and_grad(jax.jit(loss), has_aux=True)):
        (value, new_state), gradients = run(params)
        np.testing.assert_allclose(value, read(expected), rtol=tolerance)
        assert gradients.keys() == dict(reference.named_parameters()).keys()
        for name, own in reference.named_parameters():
            theirs = np.zeros(own.shape) if own.grad is None else read(own.grad)
            np.testing.assert_allclose(gradients[name], theirs, atol=tolerance * abs(theirs).max() + 1e-6, err_msg=name)
        for name, own in reference.named_buffers():
            np.testing.assert_allclose(new_state[name], read(own), rtol=tolerance, atol=1e-5, err_msg=name)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert all(own.grad is None for own in module.parameters())
    return apply, params, state


def squares(y):
    return (y**2).mean()


def test_batch_norm(place):
    assert_matches_torch(network(torch.nn.BatchNorm1d(6)), place, squares, X)


def test_tied_and_frozen_weights(place):
    module = network(*(torch.nn.Linear(6, 6) for _ in range(2)))
    module[3].weight = module[2].weight
    module[1].bias.requires_grad_(False)
    assert "3.weight" not in assert_matches_torch(module, place, squares, X)[1]


def test_a_module_that_reaches_itself_through_a_closure(place):
    module = network()
    module.register_forward_hook(lambda _, __, y: y * module[1].weight.sum())
    module.to(place)
    apply, params, state = ud.as_jax(module)
    gradients = jax.jit(jax.grad(lambda params: apply(params, state, X)[0].sum()))(params)
    module(torch.tensor(X, device=place)).sum().backward()
    np.testing.assert_allclose(gradients["1.weight"], read(module[1].weight.grad), rtol=1e-4)


def test_an_lstm(place):
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert_matches_torch(torch.nn.LSTM(4, 5, 2), place, lambda y: squares(y[0]) + y[1][1].sum(), X.reshape(4, 2, 4))


class Packing(torch.nn.LSTM):
    """Does on any device what torch does for cuDNN, and fails where that would warn."""

    def flatten_parameters(self):
        with torch.no_grad():
            block = torch.cat([weight.reshape(-1) for weight in self._flat_weights])
            for weight, piece in zip(
                self._flat_weights, block.split([each.numel() for each in self._flat_weights]), strict=True
            ):
                weight.set_(piece.view_as(weight))

    def check_forward_args(self, *args):
        assert len({weight.untyped_storage().data_ptr() for weight in self._flat_weights}) == 1


def test_an_rnn_gets_weights_that_it_may_pack():
    with jax.default_device(jax.devices("cpu")[0]):
        assert_matches_torch(Packing(4, 5, 2), "cpu", lambda y: squares(y[0]), X.reshape(4, 2, 4))


@pytest.mark.gpu
def test_resnet_18():
    import torchvision

    images = np.random.default_rng(0).normal(size=(8, 3, 64, 64)).astype(np.float32)
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        assert_matches_torch(torchvision.models.resnet18(), "cuda", squares, images, tolerance=1e-3)


def test_a_transformers_model(place):
    torch.zeros(1)  # Without torch, this skips the test.
    transformers = pytest.importorskip("transformers")
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(vocab_size=20, n_positions=8, n_embd=8, n_layer=1, n_head=2, **dropouts)
    tokens = np.arange(12).reshape(2, 6)
    apply, params, state = assert_matches_torch(
        transformers.GPT2LMHeadModel(config), place, lambda output: output.loss, input_ids=tokens, labels=tokens
    )
    output, _ = jax.jit(apply)(params, state, tokens)
    assert isinstance(output, transformers.utils.ModelOutput)
    assert output.logits is output["logits"]
    assert (output.logits.shape, output.past_key_values) == ((2, 6, 20), None)
    assert len(apply(params, state, tokens, output_hidden_states=True)[0].hidden_states) == 2


def test_dropout_follows_the_key(place):
    apply, params, state = ud.as_jax(torch.nn.Dropout(0.5))
    x, states = jnp.ones(200), torch.get_rng_state()

    def dropped(x, key):
        return apply(params, state, x, key=key)[0]

    def total(x, key):
        return (y := dropped(x, key)).sum(), y

    first, second = (dropped(x, jax.random.key(seed)) for seed in (0, 1))
    assert 50 < (first != second).sum() < 150
    for gradient in (jax.jit(jax.grad(total, has_aux=True)), jax.grad(jax.jit(jax.checkpoint(total)), has_aux=True)):
        for mask in gradient(x, jax.random.PRNGKey(0)):
            assert_same(mask, first)
    keys = jnp.stack([jax.random.key(0), jax.random.key(1)])
    assert_same(jax.jit(jax.vmap(dropped, (None, 0)))(x, keys), np.stack([first, second]))
    assert torch.equal(states, torch.get_rng_state())
    with pytest.raises(TypeError, match="key="):
        dropped(x, None)


def test_the_mode_is_read_at_the_call(place):
    module = network(torch.nn.BatchNorm1d(6), torch.nn.Dropout()).to(place)
    apply, params, state = ud.as_jax(module)
    assert apply(params, state, X, key=jax.random.key(0))[1]["2.num_batches_tracked"] == 1
    module.eval()
    y, new_state = jax.jit(apply)(params, state, X)
    assert new_state["2.num_batches_tracked"] == 0
    np.testing.assert_allclose(y, read(module(torch.tensor(X, device=place))), rtol=1e-4, atol=1e-6)


def test_optax_trains_a_module_and_the_weights_go_back(place):
    module = network(torch.nn.BatchNorm1d(6)).to(place)
    optax = pytest.importorskip("optax")
    (apply, params, state), optimizer = ud.as_jax(module), optax.adam(0.05)

    @jax.jit
    def step(params, state, moments):
        def loss(params):
            y, new_state = apply(params, state, X)
            return squares(y - 1), new_state

        (value, state), gradients = jax.value_and_grad(loss, has_aux=True)(params)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(params, updates), state, moments, value

    moments, losses = optimizer.init(params), []
    for _ in range(60):
        params, state, moments, value = step(params, state, moments)
        losses.append(float(value))
    assert losses[-1] < losses[0] / 20
    ud.to(params, "torch", out=dict(module.named_parameters()))
    assert squares(module(torch.tensor(X, device=place)) - 1) < losses[0] / 20


def test_gradients_for_each_example(place):
    module = network().to(place)
    apply, params, state = ud.as_jax(module)
    found = jax.jit(jax.vmap(jax.grad(lambda params, x: apply(params, state, x)[0].sum()), (None, 0)))(params, X)
    module(torch.tensor(X[5], device=place)).sum().backward()
    np.testing.assert_allclose(found["1.weight"][5], read(module[1].weight.grad), rtol=1e-4)


def test_numpy_weights_and_inputs_are_not_written():
    apply, params, state = ud.as_jax(network(torch.nn.BatchNorm1d(6)))
    (params, state), x = jax.tree.map(np.array, (params, state)), X.copy()
    assert apply(params, state, x)[1]["2.running_mean"].any()
    assert not state["2.running_mean"].any()
    assert_same(x, X)


class Caching(torch.nn.Module):
    def __init__(self, where):
        super().__init__()
        self.weight, self.where = torch.nn.Parameter(torch.ones(4)), where
        self.table, self.rows, self.helper = {"inner": {}}, [], types.SimpleNamespace()
        self.register_buffer("lazy", None)

    def forward(self, x):
        if self.where == "list":
            self.rows.append(self.weight * 2)
            return x * self.rows[0]
        cache = {"dict": self.table["inner"], "object": vars(self.helper), "buffer": self._buffers}[self.where]
        if cache.get("lazy") is None:
            cache["lazy"] = self.weight * 2
        return x * cache["lazy"]


@pytest.mark.parametrize("where", ["dict", "list", "object", "buffer"])
def test_what_a_module_caches_is_forgotten(place, where):
    module = Caching(where).to(place)
    apply, params, state = ud.as_jax(module)
    for scale in (1, 3):
        total = jax.value_and_grad(lambda params: apply(params, state, jnp.ones(4))[0].sum())
        value, gradients = total({"weight": params["weight"] * scale})
        assert (value, gradients["weight"].tolist()) == (8 * scale, [2] * 4)
    assert (module.table, module.rows, vars(module.helper), module.lazy) == ({"inner": {}}, [], {}, None)


def _memoizing(kind, cache):
    class Memoizing(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(4))
            self.lock = threading.Lock() if kind == "method of a module with a lock" else None
            self.bound = cache(self.twice) if kind == "bound method" else None

        def twice(self):
            return self.weight * 2

        method = cache(twice)
        nested = cache(lambda self: {"scale": self.method()})
        number = cache(lambda self: float(self.weight.detach().mean()))

        def forward(self, x):
            if kind == "number":
                return x * self.twice() * self.number() / self.weight.detach()
            if kind == "closure":
                return x * closure()
            return x * (self.bound() if self.bound else self.method() if "method" in kind else self.nested()["scale"])

    module = Memoizing()
    closure = cache(lambda: module.nested()["scale"]) if kind == "closure" else None
    return module


@pytest.mark.parametrize("was_called", [False, True])
@pytest.mark.parametrize("cache", [functools.cache, functools.lru_cache(4)], ids=["unbounded", "bounded"])
@pytest.mark.parametrize(
    "kind", ["method", "method of a module with a lock", "bound method", "nested", "number", "closure"]
)
def test_what_a_memoized_function_computes_from_the_module_is_forgotten(kind, cache, was_called):
    module = _memoizing(kind, cache)
    if was_called:
        module(torch.ones(4))
    apply, params, state = ud.as_jax(module)
    total = jax.value_and_grad(lambda params: apply(params, state, jnp.ones(4))[0].sum())
    for scale, run in [(2, total), (3, total), (4, jax.jit(total))]:
        value, gradients = run({"weight": params["weight"] * scale})
        assert (value, gradients["weight"].tolist()) == (8 * scale, [2] * 4)
        assert module(torch.ones(4)).tolist() == [2] * 4


def test_a_memoized_function_that_cannot_read_the_module_keeps_its_results():
    ramp = functools.cache(lambda length: torch.arange(length))

    class Ramp(torch.nn.Module):
        def forward(self, x):
            return x + ramp(len(x))

    apply = ud.as_jax(Ramp())[0]
    assert [apply({}, {}, jnp.zeros(2))[0].tolist() for _ in range(2)] == [[0, 1]] * 2
    assert ramp.cache_info().misses == 1


def test_a_write_to_a_plain_tensor_is_refused_and_undone():
    module = torch.nn.Identity()
    module.calls = torch.zeros(())
    module.register_forward_hook(lambda module, _, y: y * module.calls.add_(1))
    with pytest.raises(TypeError, match="register_buffer"):
        ud.as_jax(module)[0]({}, {}, X)
    assert module.calls == 0


def test_an_object_among_the_arguments_is_read_but_never_changed():
    class Reader(torch.nn.Module):
        def forward(self, x, cache, keep):
            cache.seen += [x] * keep
            return x + cache.seen[0]

    apply, cache = ud.as_jax(Reader())[0], types.SimpleNamespace(seen=[torch.ones(4)])
    with jax.default_device(jax.devices("cpu")[0]):
        assert_same(apply({}, {}, jnp.asarray(X), cache, False)[0], X + 1)
        with pytest.raises(TypeError, match="no tree"):
            apply({}, {}, jnp.asarray(X), cache, True)
    assert len(cache.seen) == 1


@dataclasses.dataclass(slots=True)
class Note:
    value: object = None


@pytest.mark.parametrize("can_be_copied", [True, False])
def test_a_lazy_hook_and_a_cache_in_slots_are_forgotten(place, can_be_copied):
    class Lazy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.note, self.lock = torch.nn.Identity(), Note(), None

        def forward(self, x):
            if self.note.value is None:
                self.note.value = x.sum()
                self.inner.register_forward_hook(lambda _, __, y: y * 2)
            return self.inner(x) + self.note.value

    module = Lazy()
    module.lock = None if can_be_copied else threading.Lock()
    apply = ud.as_jax(module)[0]
    assert [apply({}, {}, jnp.full(2, value))[0].tolist() for value in (1.0, 2.0)] == [[4, 4], [8, 8]]
    assert (module.note.value, module.inner._forward_hooks) == (None, {})


def test_a_module_may_hold_unidevs_own_arrays_and_functions(place):
    module = torch.nn.Identity()
    module.scale = ud.asarray(torch.full((4,), 2.0, device=place))
    module.twice = ud.agnostic(lambda x: x * 2)
    module.register_forward_hook(lambda module, _, y: module.twice(y) * ud.to(module.scale, "torch"))
    module.register_buffer("anchor", torch.zeros(1, device=place))
    apply, params, state = ud.as_jax(module)
    assert_same(apply(params, state, jnp.asarray(X))[0], X * 4)
    assert_same((module.scale + 1).native, np.float32([3] * 4))


def test_padded_attention_is_the_same_with_and_without_a_gradient(place):
    layer = torch.nn.TransformerEncoderLayer(4, 2, 8, dropout=0, batch_first=True)
    module, padding = torch.nn.TransformerEncoder(layer, 1).eval(), np.arange(4) >= np.array([[4], [2]])
    assert_matches_torch(
        module, place, lambda y: y[..., 0].sum(), X.reshape(2, 4, 4), tolerance=1e-3, src_key_padding_mask=padding
    )
    assert module.use_nested_tensor


def test_an_rnn_with_a_parametrized_weight():
    module = torch.nn.utils.parametrizations.weight_norm(torch.nn.LSTM(4, 3), "weight_hh_l0")
    with jax.default_device(jax.devices("cpu")[0]):
        apply, params, state = ud.as_jax(module)
        gradients = jax.grad(lambda params: apply(params, state, jnp.asarray(X))[0][0].sum())(params)
    module(torch.tensor(X))[0].sum().backward()
    for name, own in module.named_parameters():
        np.testing.assert_allclose(gradients[name], read(own.grad), atol=1e-5, err_msg=name)


@pytest.mark.parametrize("source", ["its own generator", "a rate in a buffer"])
def test_every_draw_follows_the_key(place, source):
    class Noisy(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.generator = torch.Generator(place)
            self.register_buffer("rate", torch.tensor(0.5, device=place))

        def forward(self, x):
            if source == "its own generator":
                return torch.rand(x.shape, generator=self.generator, device=x.device)
            return torch.nn.functional.dropout(x, float(self.rate))

    apply, params, state = ud.as_jax(Noisy())
    first, again, other = (apply(params, state, jnp.ones(64), key=jax.random.key(seed))[0] for seed in (0, 0, 1))
    assert_same(again, read(first))
    assert (first != other).any()


def test_misuse_of_as_jax_names_the_remedy():
    apply, params, state = ud.as_jax(network())
    with pytest.raises(ValueError, match=r"lacks \['1.bias'"):
        apply({}, state, X)
    with pytest.raises(TypeError, match="params and state first"):
        apply(params, X)
    with pytest.raises(TypeError, match=r"torch\.nn\.Module"):
        ud.as_jax(abs)
    with pytest.raises(ValueError, match="call it once"):
        ud.as_jax(torch.nn.LazyLinear(2))


def _plain(params, x, gain=1.0):
    return gain * jnp.tanh(x @ params["train"][0] + params["a.b"])[:, params["columns"]]


def _plain_model():
    return _plain, {"train": [jnp.full((4, 3), 0.1)], "a.b": jnp.zeros(3), "columns": jnp.array([0, 2])}


def _flax_model():
    linen = pytest.importorskip("flax.linen")
    model = linen.Sequential([linen.Dense(6), linen.tanh, linen.Dense(2)])
    return jax.jit(model.apply), model.init(jax.random.key(0), X)


def _equinox_model():
    equinox = pytest.importorskip("equinox")
    return equinox.filter_jit(lambda model, x: jax.vmap(model)(x)), equinox.nn.MLP(4, 2, 6, 1, key=jax.random.key(0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax", "ignore::DeprecationWarning:equinox")
@pytest.mark.parametrize("model", [_plain_model, _flax_model, _equinox_model])
def test_torch_trains_a_jax_model(model, place):
    x = torch.tensor(X, device=place)
    function, params = model()
    arrays = [leaf for leaf in jax.tree.leaves(params) if isinstance(leaf, jax.Array)]
    before, module = [np.array(array) for array in arrays], ud.as_torch(function, params).to(place)
    initial, optimizer, losses = copy.deepcopy(module.state_dict()), torch.optim.Adam(module.parameters(), 0.05), []
    for _ in range(60):
        optimizer.zero_grad()
        losses.append(squares(module(x) - 0.5))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 20
    for array, values in zip(arrays, before, strict=True):
        assert_same(array + 0, values)
    module.load_state_dict(initial)
    np.testing.assert_allclose(read(module(x)), function(params, X), rtol=1e-4, atol=1e-6)
    np.testing.assert_allclose(read(module.to("cpu")(x.cpu())), function(params, X), rtol=1e-4, atol=1e-6)


def test_the_module_of_a_jax_function(place):
    function, params = _plain_model()
    module, x = ud.as_torch(function, params).to(place), make(X, f"torch:{place}")
    assert set(module.state_dict()) == {"train_.0", "a_b", "columns"}
    module(x, gain=2.0).sum().backward()
    expected = jax.grad(lambda params: function(params, X, 2.0).sum(), allow_int=True)(params)
    np.testing.assert_allclose(read(module.a_b.grad), expected["a.b"], rtol=1e-4)
    data = pickle.dumps(module.eval())
    assert b"unidev._" not in data
    for twin in (pickle.loads(data), copy.deepcopy(module)):
        assert not twin.training
        assert twin.a_b.data_ptr() != module.a_b.data_ptr()
        assert_same(twin(x), read(module(x)))


def test_flaxs_statistics_are_buffers():
    variables = {"params": {"scale": jnp.ones(2)}, "batch_stats": {"mean": jnp.zeros(2)}}
    module = ud.as_torch(
        lambda variables, x: x * variables["params"]["scale"] - variables["batch_stats"]["mean"], variables
    )
    assert list(dict(module.named_parameters())) == ["params.scale"]
    assert list(dict(module.named_buffers())) == ["batch_stats.mean"]


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
@pytest.mark.parametrize("is_compiled", [False, True])
def test_an_nnx_model_keeps_its_statistics_and_its_random_state(place, is_compiled):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Sequential(nnx.BatchNorm(4, rngs=nnx.Rngs(0)), nnx.Dropout(0.5, rngs=nnx.Rngs(0)))
    call = (nnx.jit if is_compiled else lambda function: function)(lambda model, x: model(x))
    module, x = ud.as_torch(call, model).to(place), torch.tensor(X, device=place)
    assert sorted(name.split(".")[2] for name, _ in module.named_parameters()) == ["bias", "scale"]
    with torch.inference_mode():
        np.testing.assert_allclose(read(module(x)), call(model, X), atol=1e-5)
    results = [module(x) for _ in range(2)]
    sum(results).sum().backward()
    for result in results:
        np.testing.assert_allclose(read(result), call(model, X), atol=1e-5)
    (mean,) = (buffer for name, buffer in module.named_buffers() if "mean" in name)
    np.testing.assert_allclose(read(mean), model.layers[0].mean[...], atol=1e-6)
    assert all(own.grad is not None for own in module.parameters())


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
@pytest.mark.parametrize("transform", ["grad", "vmap", "checkpoint"])
def test_nnx_state_that_a_transform_cannot_keep_is_refused(transform):
    nnx, x = pytest.importorskip("flax.nnx", exc_type=ImportError), torch.ones(3, 4, requires_grad=True)
    run = {
        "grad": lambda module: torch.func.grad(lambda x: module(x).sum())(x),
        "vmap": lambda module: torch.vmap(module)(x),
        "checkpoint": lambda module: torch.autograd.grad(
            torch.utils.checkpoint.checkpoint(lambda x: module(x) ** 2 / 2, x, use_reentrant=False).sum(), x
        )[0],
    }[transform]
    call, model = nnx.jit(lambda model, x: model(x)), nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    with pytest.raises(RuntimeError, match="changes its state"):
        run(ud.as_torch(call, model))
    model.eval()
    assert run(ud.as_torch(call, model)).tolist() == x.tolist()


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
def test_a_shared_nnx_layer_stays_one_by_way_of_split():
    nnx, x = pytest.importorskip("flax.nnx", exc_type=ImportError), torch.tensor(X)
    model = nnx.Sequential(*[nnx.Linear(4, 4, use_bias=False, rngs=nnx.Rngs(0))] * 2)
    with pytest.raises(ValueError, match=r"nnx\.split"):
        ud.as_torch(lambda model, x: model(x), model)
    graph, state = nnx.split(model)
    module = ud.as_torch(lambda state, x: nnx.merge(graph, state)(x), state)
    (kernel,) = module.parameters()
    np.testing.assert_allclose(read(module(x)), read(x @ kernel.cpu() @ kernel.cpu()), atol=1e-2)
