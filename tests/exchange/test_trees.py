"""Whole states in one call: any tree, dtype maps, `order=`, `out=` and `non_blocking=`."""

import collections
import dataclasses
import functools
import types
from collections.abc import Mapping, MutableMapping
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unidev as ud
from tests.core.test_ordering import on_side_streams, sim  # noqa: F401
from tests.support.arrays import GPU_NAMES, assert_same, backend_of, device_of, make, param, pointer, read
from tests.support.wrapped import GPU_AND_HOST, PAIRS

# ruff: noqa: F811

VALUES = np.arange(32, dtype=np.float32)
EVERY_WAY = [*PAIRS, *GPU_AND_HOST, *(param(*reversed(each.values)) for each in GPU_AND_HOST)]


@dataclasses.dataclass(frozen=True, slots=True)
class Frozen:
    x: object
    shape: tuple = ()
    dtype: str = "not an array's"


class ReadOnly(Mapping):
    def __init__(self, items):
        self._items = dict(items)

    def __getitem__(self, key):
        return self._items[key]

    def __iter__(self):
        return iter(self._items)

    def __len__(self):
        return len(self._items)


class Writable(ReadOnly, MutableMapping):
    """A shallow copy of it would share its items."""

    def __setitem__(self, key, value):
        self._items[key] = value

    def __delitem__(self, key):
        del self._items[key]


class Attributes(dict):
    def __init__(self, *args):
        super().__init__(*args)
        self.__dict__ = self


@jax.tree_util.register_pytree_node_class
class OfJax:
    def __init__(self, x):
        self.x = x

    def tree_flatten(self):
        return (self.x,), None

    @classmethod
    def tree_unflatten(cls, _, children):
        return cls(*children)


MAPPINGS = [dict, collections.OrderedDict, collections.UserDict, collections.ChainMap, types.MappingProxyType]
CONTAINERS = {
    **{
        cls.__name__: (lambda x, cls=cls: cls({"x": x}), lambda tree: tree["x"])
        for cls in (*MAPPINGS, ReadOnly, Writable)
    },
    "defaultdict": (lambda x: collections.defaultdict(list, x=x), lambda tree: tree["x"]),
    "attributes": (lambda x: Attributes({"x": x}), lambda tree: tree.x),
    "named tuple": (collections.namedtuple("Named", "x"), lambda tree: tree.x),
    "dataclass": (Frozen, lambda tree: tree.x),
    "JAX's pytree": (OfJax, lambda tree: tree.x),
}


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_container_comes_back_as_its_own_type_and_the_original_stays(kind):
    build, take = CONTAINERS[kind]
    tree = build(VALUES)
    result = ud.to([tree], "jax:cpu")[0]
    assert (type(result), device_of(take(result))) == (type(tree), "jax:cpu")
    assert take(tree) is VALUES
    assert ud.explain(tree, "jax:cpu").action == "copy"
    doubled = ud.runs_on("jax:cpu")(lambda tree: build(take(tree).at[:].multiply(2)))(tree)
    assert type(doubled) is type(tree)
    assert_same(take(doubled), VALUES * 2)


def test_a_sequence_keeps_its_attributes_whatever_its_constructor_takes():
    class Tagged(list):
        def __init__(self, items, tag=None):
            super().__init__(items)
            self.tag = tag

    class Pair(tuple):
        def __new__(cls, first, second):
            return super().__new__(cls, (first, second))

    packed = torch.nn.utils.rnn.pack_sequence([torch.tensor(VALUES)])
    tree = [Tagged([VALUES], "a"), Pair(VALUES, 1), packed, torch.tensor(VALUES)[None].max(0)]
    result = ud.to(tree, "jax:cpu")
    assert (result[0].tag, tree[0][0] is VALUES) == ("a", True)
    for before, after in zip(tree, result, strict=True):
        assert (type(after), device_of(after[0])) == (type(before), "jax:cpu")
        assert_same(after[0], VALUES)


def test_a_cached_property_is_computed_anew():
    @dataclasses.dataclass
    class State:
        x: object

        @functools.cached_property
        def doubled(self):
            return self.x * 2

    state = State(VALUES)
    assert (device_of(state.doubled), device_of(ud.to(state, "torch").doubled)) == ("numpy", "torch:cpu")


def test_a_user_dict_with_no_array_is_not_shared():
    names = collections.UserDict(name="a")
    result = ud.to({"x": VALUES, "names": names}, "torch", copy=True)
    names["name"] = "b"
    assert result["names"] == {"name": "a"}


def test_a_pytree_of_torch():
    class Pair:
        def __init__(self, items):
            self.items = items

    torch.utils._pytree.register_pytree_node(Pair, lambda pair: (pair.items, None), lambda items, _: Pair(list(items)))
    assert device_of(ud.to(Pair([VALUES]), "torch").items[0]) == "torch:cpu"


def test_what_holds_no_numbers_stays_as_it_is():
    leaves = [
        "a",
        None,
        3,
        b"b",
        object(),
        np.array(["a"]),
        np.zeros(1, "M8[s]"),
        np.zeros(1, "i4,i4"),
        jax.random.key(0),
    ]
    result = ud.to(ud.to([VALUES, *leaves], "torch"), "jax:cpu")
    assert all(after is before for after, before in zip(result[1:], leaves, strict=True))
    for whole in (object(), torch.nn.Linear(1, 1), "a", 3):
        with pytest.raises(TypeError, match="not an array"):
            ud.to(whole, "jax")


def test_settings_pass_and_bare_numbers_do_not():
    state = torch.optim.Adam(torch.nn.Linear(1, 1).parameters()).state_dict()
    assert ud.to(state, "jax") == state
    with pytest.raises(TypeError, match="holds numbers but no array"):
        ud.to([[1, 2.0]], "jax")


@pytest.mark.parametrize(("source", "target"), EVERY_WAY)
@pytest.mark.parametrize("copy", [None, True])
def test_tied_weights_stay_one_array(source, target, copy):
    x = make(VALUES, source)
    again = x if backend_of(source) == "jax" else x[...]
    result = ud.to(
        {"a": x, "b": again, "c": ud.asarray(x), "half": x[:16], "own": make(VALUES, source)}, target, copy=copy
    )
    assert pointer(result["a"]) == pointer(result["b"]) == pointer(result["c"]) != pointer(result["own"])
    assert_same(result["b"], VALUES)
    assert_same(result["half"], VALUES[:16])


def test_a_tree_without_end_is_refused():
    cycle, deep, doubling = {"x": VALUES}, [VALUES], [None] * 10_000
    cycle["self"] = Frozen([cycle])
    for _ in range(64):
        deep = [deep]
    for _ in range(40):
        doubling = [doubling, doubling]
    for tree, cause in ((cycle, "holds itself"), (deep, "64 levels"), (doubling, "2,000,000 items")):
        with pytest.raises(ValueError, match=cause):
            ud.to(tree, "torch")
    assert ud.to(deep[0], "torch")


def test_an_error_names_the_leaf():
    tree = {"fine": VALUES, "layers": [Frozen(np.array([2**40]))]}
    with pytest.raises(ud.NarrowingError, match=r"^x\['layers'\]\[0\]\['x'\]: .*x64"):
        ud.to(tree, "jax")
    assert ud.explain(tree, "jax").reason.startswith("x['layers'][0]['x']: ")


@pytest.mark.parametrize(("source", "target"), EVERY_WAY)
def test_a_dtype_map_casts_each_kind_as_it_says(source, target):
    casts = {
        "real floating": "bfloat16",
        np.float16: None,
        "Integral": "int16",
        "int8": "int32",
        "unsigned integer": "uint8",
    }
    expected = {
        "float32": "bfloat16",
        "float16": "float16",
        "int32": "int16",
        "int8": "int32",
        "uint8": "uint8",
        "bool": "bool",
    }
    tree = {name: make(VALUES % 2, source, name) for name in expected}
    for name, result in ud.to(tree, target, dtype=casts).items():
        assert_same(result, (VALUES % 2).astype(expected[name]))


@pytest.mark.parametrize("dtype", ["int8", "uint32", {"integral": "int8"}])
def test_a_narrowed_integer_does_not_wrap_on_the_host(host_device, device, dtype):
    x = make([-1, 300], host_device, "int32")
    with pytest.raises(ud.NarrowingError, match="does not fit"):
        ud.to([x], device, dtype=dtype)
    assert ud.explain(x, device, dtype=dtype).action == "refuse"


def test_a_bad_map_or_order_is_refused():
    with pytest.raises(TypeError, match=r"'floating'.*'real floating'"):
        ud.to(VALUES, "torch", dtype={"floating": "float16"})
    with pytest.raises(ValueError, match="order must be 'C'"):
        ud.to(VALUES, "torch", order="F")
    with pytest.raises(ValueError, match="order must be 'C'"):
        ud.to(VALUES, "numpy", order="F", out=VALUES.copy())


@pytest.mark.parametrize(("source", "target"), EVERY_WAY)
def test_order_c_gives_row_major_memory(source, target):
    mutable = "torch:cuda:0" if "cuda" in source else "torch:cpu"
    x, expected = ud.to(make(VALUES.reshape(4, 8), mutable).T, source, copy=False), VALUES.reshape(4, 8).T
    for result in (ud.to(x, target, order="c"), ud.to([x, x[:]], target, order="C")[0]):
        assert ud.asarray(result).strides == (16, 4)
        assert_same(result, expected)
    with ud.borrow(x, target, order="C") as view:
        assert ud.asarray(view).strides == (16, 4)
    with pytest.raises(ud.CopyNeededError):
        ud.to(x, target, order="C", copy=False)


@pytest.mark.parametrize("source", [param("torch:cpu"), param("torch:cuda:0")])
def test_a_transposed_tensor_enters_a_compiled_function_and_a_file(source):
    save = pytest.importorskip("safetensors.torch")
    x, expected = make(VALUES.reshape(4, 8), source).T, VALUES.reshape(4, 8).T
    compiled = jax.jit(lambda x: x + 1).lower(make(expected, source.replace("torch", "jax"))).compile()
    assert_same(compiled(ud.to(x, "jax", order="C")), expected + 1)
    assert_same(save.load(save.save(ud.to({"x": x}, "torch", order="C")))["x"], expected)
    with ud.borrow(x, "torch", write=True, order="C") as packed:
        packed.view(-1)[1] = -1
    assert x[0, 1] == -1
    assert pointer(ud.to(x.T, "torch", order="C")) == pointer(x)


class TestOut:
    @pytest.mark.parametrize(("source", "target"), EVERY_WAY)
    def test_it_fills_in_place(self, source, target):
        own = {"b": make(np.zeros(32), target, "float32"), "a": [make([0, 0], target, "int32")]}
        out = jax.tree.map(ud.asarray, own) if backend_of(target) == "jax" else own
        tree = {"a": (make([1, 2], source, "int16"),), "name": "left alone", "b": make(VALUES, source)}
        assert ud.to(tree, backend_of(target), out=out) is out
        assert_same(ud.to(out["b"], target), VALUES)
        assert_same(ud.to(out["a"][0], target), np.int32([1, 2]))

    @pytest.mark.parametrize("where", [param("cpu"), param("cuda")])
    def test_it_loads_a_model(self, where):
        model = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.BatchNorm1d(3)).to(where)
        state = jax.tree.map(lambda x: x + 1, dict(ud.to(model.state_dict(), "jax", dtype={"int64": "int32"})))
        loss = model(torch.ones(2, 3, device=where, requires_grad=True)).sum()
        ud.to(state, "torch", out=model.state_dict())
        assert all(np.array_equal(read(tensor), state[name]) for name, tensor in model.state_dict().items())
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()
        parameters = dict(model.named_parameters())
        ud.to({name: state[name] * 0 for name in parameters}, "torch", out=parameters)
        assert all(each.is_leaf and each.requires_grad and not each.any() for each in model.parameters())

    @pytest.mark.parametrize(
        ("change", "cause"),
        [
            ({"z": None}, r"x\['z'\] has no array to go into"),
            ({"extra": np.zeros(1)}, r"out\['extra'\] would not be filled"),
            ({"z": np.zeros(1, "f")}, r"out\['z'\]: .*shape \(1,\).*\(32,\)"),
            ({"z": np.zeros(32, "f2")}, r"out\['z'\]: .*float16.*dtype="),
            ({"z": np.broadcast_to(np.float32(0), 32)}, r"out\['z'\]: .*read-only"),
            ({"z": make(np.zeros(32), "jax:cpu", "f")}, r"out\['z'\]: .*on jax:cpu.*numpy"),
        ],
    )
    def test_nothing_is_written_unless_all_fits(self, change, cause):
        out = {"a": np.zeros(32, "f"), "z": np.zeros(32, "f")} | change
        with pytest.raises(ValueError, match=cause):
            ud.to({"a": VALUES, "z": VALUES + 1}, "numpy", out=out)
        assert not out["a"].any()

    def test_a_jax_array_is_not_filled(self):
        with pytest.raises(ud.ReadOnlyError, match="cannot be filled"):
            ud.to(VALUES, "jax", out=jnp.zeros(32))

    @pytest.mark.parametrize("target", [param("numpy"), param("torch:cpu"), *map(param, GPU_NAMES[:2])])
    def test_two_arrays_can_be_swapped(self, target):
        a, b = make(VALUES, target), make(-VALUES, target)
        ud.to([ud.to(a, "torch"), b], target, out=[b, a])
        assert_same(a, -VALUES)
        assert_same(b, VALUES)

    def test_a_swap_of_arrays_that_the_frameworks_shared_by_themselves(self):
        a, b = VALUES.copy(), -VALUES
        ud.to([torch.from_numpy(a), torch.from_numpy(b)], "numpy", out=[b, a])
        assert_same(np.stack([a, b]), np.stack([-VALUES, VALUES]))

    def test_a_swap_into_a_reversed_view(self, host_device):
        a, b = (ud.asarray(make(values, host_device)) for values in (VALUES, -VALUES))
        ud.to([b, a], host_device, out=[a[::-1], b])
        assert_same(ud.to(a, "numpy"), -VALUES[::-1])
        assert_same(ud.to(b, "numpy"), VALUES)


class TestWhileADownloadIsInFlight:
    @pytest.mark.parametrize("is_pinned", [True, False])
    def test_another_into_the_same_array_arrives_too(self, sim, is_pinned):
        on_side_streams(sim)
        out = ud.asarray((sim.pinned if is_pinned else np.array)(np.zeros((2, 32), "f")))
        rows = [sim.cupy.array(VALUES), sim.torch.array(-VALUES)]
        ud.to(rows, "numpy", out=[out[0], out[1]], non_blocking=True)
        assert_same(ud.to(out, "numpy"), np.stack([VALUES, -VALUES]))

    @pytest.mark.parametrize("use", ["upload", "upload into out", "fill"])
    def test_a_use_of_the_bare_array_follows_it(self, sim, use):
        on_side_streams(sim)
        host = sim.pinned(VALUES * 0)
        wrapper = ud.to(sim.cupy.array(VALUES), "numpy", out=ud.asarray(host), non_blocking=True)
        if use == "fill":
            ud.to(-VALUES, "numpy", out=host)
            assert_same(ud.to(wrapper, "numpy"), -VALUES)
        else:
            out = None if use == "upload" else sim.torch.array(VALUES * 0)
            assert_same(ud.to(host, "torch:cuda", out=out, non_blocking=True).get(), VALUES)


@pytest.mark.gpu
class TestBehindABusyStream:
    @pytest.mark.parametrize("copy", [False, None])
    @pytest.mark.parametrize("source", GPU_NAMES[:2])
    def test_a_large_tree_enters_jax_with_no_wait(self, source, copy):
        from tests.support import races

        lane = races.Lane(source)

        def attempt():
            with lane.current():
                tree = [make(np.zeros((4, 8)), source, "float32") for _ in range(150)]
                lane.stall(400)
                for at, x in enumerate(tree):
                    x += at
                tree[0] = tree[0].T
                results = ud.to(tree, "jax", copy=copy)
                busy = lane.busy
            right = all((np.asarray(result) == at).all() for at, result in enumerate(results))
            shared = {pointer(result) == pointer(x) for result, x in zip(results, tree, strict=True)}
            ud.asarray(tree[5])[...] = -1
            return busy, right, shared, results[5].is_deleted()

        assert races.outcomes(attempt, tries=1) == [(True, True, {copy is False}, copy is False)]

    @pytest.mark.parametrize("device", GPU_NAMES)
    @pytest.mark.parametrize("is_pinned", [True, False])
    def test_non_blocking_transfers_return_at_once_and_arrive(self, device, is_pinned):
        from tests.support import races

        lane, values = races.Lane(device), np.arange(2**18, dtype=np.float32)
        host = torch.tensor(values).pin_memory()
        out = ud.asarray(torch.zeros(2**18, pin_memory=is_pinned))

        def attempt():
            out[...] = 0
            with lane.current():
                lane.stall(200)
                ud.to(ud.to(host, device, non_blocking=True), "torch", out=out, non_blocking=True)
            return lane.busy, np.array_equal(ud.to(out, "numpy"), values)

        assert races.outcomes(attempt, tries=2) == [(True, True)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("ends", ["cupy jax", "cupy torch", "jax cupy", "torch jax", "jax torch"])
def test_batched_copies_of_every_size_and_layout(ends):
    source, target = ends.split()
    rng, kinds = np.random.default_rng(0), ["int8", "float16", "float32", "complex64", "bool", "int16"]
    sizes = [0, 1, 2**18, 2**18 + 1, 2**20 + 1, 8193, *range(2, 300)]
    values = [rng.integers(0, 99, size).astype(kinds[at % len(kinds)]) for at, size in enumerate(sizes)]
    tree = [make(each, f"{source}:cuda:0") for each in values]
    square = make(VALUES.reshape(4, 8), f"{source}:cuda:0")
    tree += [square.T, square[:, 1], square[1, 3:], square[2, 2]]
    expected = [read(leaf) for leaf in tree]
    copies = ud.to(tree, target, copy=True, dtype={"int16": "float32"})
    assert not {pointer(leaf) for leaf in tree[1:]} & {pointer(copy) for copy in copies[1:]}
    for copy, value in zip(copies, expected, strict=True):
        assert_same(copy, value.astype("float32") if value.dtype == "int16" else value)


@pytest.mark.filterwarnings("ignore::DeprecationWarning:flax")
def test_a_container_in_two_places_stays_one():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    model = nnx.Sequential(*[nnx.Linear(2, 2, rngs=nnx.Rngs(0))] * 2)
    for moved in (ud.to(model, "jax", copy=True), ud.to(ud.to(model, "numpy"), "jax")):
        assert moved.layers[0] is moved.layers[1] is not model.layers[0]
        assert len(jax.tree.leaves(nnx.state(moved))) == 2


class TestUnderTorchsTransforms:
    def test_it_stays_in_the_graph_within_torch(self):
        def cast(tree):
            return ud.to(tree, "torch", dtype={"real floating": "float16"})["x"][0] * 2

        result = torch.compile(cast, backend="aot_eager", fullgraph=True)({"x": [torch.tensor(VALUES)], "name": "a"})
        assert_same(result, VALUES.astype("float16") * 2)

    @pytest.mark.parametrize("dynamic", [False, True])
    def test_integers_are_narrowed_and_order_is_kept_in_the_graph(self, dynamic):
        def tidy(x):
            return ud.to(x, "torch", dtype={"int64": "int32"}), ud.to(x.T, "torch", order="C")

        x = torch.arange(6).reshape(2, 3)
        narrow, turned = torch.compile(tidy, backend="aot_eager", fullgraph=True, dynamic=dynamic)(x)
        assert_same(narrow, read(x).astype("int32"))
        assert_same(turned, read(x).T)
        assert turned.is_contiguous()
        assert_same(torch.vmap(tidy)(x[None])[0][0], read(narrow))

    def test_order_c_keeps_the_gradient(self):
        x = torch.tensor(VALUES).reshape(4, 8)
        for turn in (torch.t, torch.clone):
            gradient = torch.func.grad(lambda x, turn=turn: ud.to(turn(x), "torch", order="C").view(-1).square().sum())
            assert_same(gradient(x), read(x) * 2)

    def test_it_leaves_the_graph_for_another_framework(self):
        def through_jax(x):
            return ud.to(ud.to(Frozen(x + 1), "jax"), "torch").x * 2

        assert_same(torch.compile(through_jax, backend="eager")(torch.tensor(VALUES)), VALUES * 2 + 2)

    @pytest.mark.parametrize("use", ["to", "explain", "borrow", "from_dlpack"])
    def test_what_runs_outside_the_graph_is_not_compiled_piece_by_piece(self, use, monkeypatch):
        from torch._dynamo import convert_frame

        def doubled(x):
            with ud.borrow(x, "numpy", write=True) as view:
                view *= 2
            return x

        twice = ud.asarray(jnp.asarray(VALUES * 2))
        function = {
            "to": lambda x: ud.to(ud.to({"x": x + x}, "jax"), "torch")["x"] + 0,
            "explain": lambda x: x * 2 if ud.explain(x, "jax").action == "copy" else x,
            "borrow": lambda x: doubled(x + 0),
            "from_dlpack": lambda x: torch.from_dlpack(twice) + 0 * x,
        }[use]
        compiled, compile_frame = [], convert_frame._compile
        monkeypatch.setattr(
            convert_frame, "_compile", lambda code, *a, **k: compiled.append(code) or compile_frame(code, *a, **k)
        )
        assert_same(torch.compile(function, backend="eager")(torch.tensor(VALUES)), VALUES * 2)
        assert function.__code__ in compiled
        assert not [code for code in compiled if Path(ud.__file__).parent in Path(code.co_filename).parents]

    def test_a_gradient_is_kept_or_refused(self):
        x = torch.tensor(VALUES)
        kept = torch.func.grad(lambda x: ud.to({"x": x}, "torch", dtype="float64")["x"].square().sum())
        assert_same(kept(x), VALUES * 2)
        for target in ("numpy", "jax"):
            with pytest.raises(ud.ExchangeError, match="runs_on"):
                torch.func.grad(lambda x, target=target: torch.as_tensor(ud.to([x], target)[0].sum()))(x)


class TestStockModels:
    def test_transformers(self):
        pytest.importorskip("torch")
        transformers = pytest.importorskip("transformers")
        sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
        first, second = (
            transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=8, **sizes)).eval() for _ in "ab"
        )
        words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", "b"]
        tokens = transformers.BertTokenizer(vocab={word: at for at, word in enumerate(words)})(
            ["a b"], return_tensors="np"
        )
        batch, state = ud.to(tokens, "torch"), ud.to(first.state_dict(), "jax")
        assert (type(batch), batch.tokens()) == (type(tokens), ["[CLS]", "a", "b", "[SEP]"])
        assert state["cls.predictions.decoder.weight"] is state["bert.embeddings.word_embeddings.weight"]
        ud.to(state, "torch", out=second.state_dict())
        with torch.no_grad():
            outputs = ud.to(second(**batch), "numpy")
            assert_same(outputs.logits, read(first(**batch).logits))
        assert outputs["logits"] is outputs.logits

    def test_a_flax_nnx_module_keeps_its_parameters(self):
        nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
        module = nnx.Linear(2, 2, rngs=nnx.Rngs(0))
        in_torch = ud.to(module, "torch")
        assert (type(in_torch.kernel), type(in_torch.kernel.get_value())) == (nnx.Param, torch.Tensor)
        again = ud.to(in_torch, "jax")
        assert jax.tree.structure(nnx.state(again, nnx.Param)) == jax.tree.structure(nnx.state(module, nnx.Param))
        assert_same(again(jnp.ones(2)), module(jnp.ones(2)))

    def test_a_flax_train_state_and_an_equinox_module(self):
        equinox, optax = pytest.importorskip("equinox"), pytest.importorskip("optax")
        train_state = pytest.importorskip("flax.training.train_state")
        key, x = jax.random.key(0), jnp.ones(2)
        module = equinox.nn.MLP(2, 2, 4, 1, key=key)
        state = train_state.TrainState.create(apply_fn=jnp.dot, params={"w": x, "v": x * 2}, tx=optax.adam(0.1))
        in_torch = ud.to((module, state, key), "torch")
        assert isinstance(in_torch[0].layers[0].weight, torch.Tensor)
        assert isinstance(in_torch[1].opt_state[0].mu["w"], torch.Tensor)
        module_again, state_again, key_again = ud.to(in_torch, "jax")
        assert_same(module_again(x), module(x))
        assert state_again.apply_gradients(grads=state.params).step == 1
        assert jax.random.normal(key_again) == jax.random.normal(key)


def test_tied_weights_need_one_path_in_out():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2, bias=False), torch.nn.Linear(2, 2, bias=False))
    model[1].weight = model[0].weight
    params = ud.to(ud.to(model.state_dict(), "numpy", copy=True), "jax:cpu")
    expected = model[0].weight.detach().clone()
    torch.nn.init.zeros_(model[0].weight)
    ud.to(params, "torch", out=dict(model.named_parameters()))
    assert torch.equal(model[1].weight, expected)


def test_a_mapping_keeps_its_plain_attributes():
    tree = ReadOnly({"x": VALUES})
    tree.name = "train"
    assert ud.to(tree, "torch").name == "train"


def test_bad_arguments_are_refused_where_no_array_needs_them():
    with pytest.raises(ValueError, match="nonsense"):
        ud.to({}, "nonsense")
    with pytest.raises(TypeError, match="None"):
        ud.to(VALUES, "torch", dtype={None: "int8"})


def test_a_body_gets_a_flax_parameter_as_it_is():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    assert ud.runs_on("torch")(lambda p: isinstance(p, nnx.Param))(nnx.Param(make(VALUES, "jax:cpu")))
