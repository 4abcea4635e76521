"""`register_target`: a stranger's array class, Warp, and entry points."""

import contextlib
import gc
import importlib.util
import weakref

import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, make, pointer
from tests.support.programs import output_of
from tests.support.simulated import simulation
from unidev._exchange import routes

VALUES = np.arange(32, dtype=np.float32)


@pytest.fixture(autouse=True)
def _forget_registrations():
    tables = routes.routes, routes.readers
    before = [set(table) for table in tables]
    yield
    for table, keys in zip(tables, before, strict=True):
        for key in table.keys() - keys:
            if not str(getattr(key, "__module__", key)).startswith("warp"):
                del table[key]


class Toy:
    """It has no DLPack methods of its own."""

    def __init__(self, inner):
        self.inner = inner


def register(name="toy", importer=np.from_dlpack, **options):
    described = {"array_type": Toy, "from_dlpack": lambda x: Toy(importer(x)), "to_dlpack": lambda toy: toy.inner}
    ud.register_target(name, **described | options)


def test_it_is_a_target_and_a_source(host_device):
    register()
    x = make(VALUES, host_device)
    toy = ud.to(x, " TOY ")
    assert_same(toy.inner, VALUES)
    assert (pointer(toy.inner) == pointer(x)) == (host_device != "jax:cpu") == (ud.explain(x, "toy").action == "share")
    assert pointer(ud.to(x, "toy:cpu", copy=False).inner) == pointer(x)
    assert ud.to(toy, "toy") is toy
    assert_same(ud.to({"a": [toy]}, host_device)["a"][0], VALUES)
    assert_same(ud.to({"a": x}, "toy", dtype={"numeric": "int8"})["a"].inner, VALUES.astype("int8"))
    assert_same((ud.asarray(x) + toy).to("numpy"), VALUES * 2)


@pytest.mark.parametrize("importer", [np.from_dlpack, lambda x: np.from_dlpack(x).copy()], ids=["shares", "copies"])
@pytest.mark.parametrize("step", [1, -1])
def test_a_borrow_writes(host_device, importer, step):
    register(importer=importer)
    x = ud.asarray(make(VALUES, host_device))
    with ud.borrow(x[::step], "toy", write=True) as toy:
        assert toy.inner.strides == (4,)
        toy.inner[0] = -1
    assert float(x[::step][0]) == -1
    with ud.borrow(own := Toy(VALUES.copy()), "torch", write=True) as tensor:
        tensor += 1
    assert_same(own.inner, VALUES + 1)


def test_a_converter_that_copies_cannot_serve_copy_false():
    register(importer=lambda x: np.from_dlpack(x).copy())
    with pytest.raises(ud.CopyNeededError, match="'toy'"):
        ud.to(VALUES, "toy", copy=False)


def test_it_keeps_the_owner_alive_and_its_writes_are_heard():
    register()
    tensor = torch.ones(16)
    toy, shared = ud.to(tensor, "toy"), ud.to(tensor, "jax", copy=False)
    storage = weakref.ref(tensor.untyped_storage())
    del tensor
    ud.asarray(toy)[...] = 2
    assert shared.is_deleted()
    assert storage() is not None
    del toy, shared
    gc.collect()
    assert storage() is None


def test_an_array_that_is_given_other_memory_keeps_that_alive():
    register()
    first = VALUES.copy()
    toy, was = ud.to(first, "toy"), weakref.ref(first)
    toy.inner = -VALUES
    tensor, now = ud.to(toy, "torch"), weakref.ref(toy.inner)
    del first
    gc.collect()
    assert was() is None
    del toy
    gc.collect()
    assert now() is not None
    assert_same(tensor, -VALUES)

    toy = ud.to(jnp.zeros(32), "toy", copy=False)
    toy.inner = VALUES.copy()
    with ud.borrow(toy, "torch", write=True) as tensor:
        tensor += 1
    assert_same(toy.inner, VALUES + 1)


def test_an_immutable_framework_is_treated_as_jax_is():
    register(immutable=True)
    toy, tensor = Toy(VALUES.copy()), torch.ones(4)
    assert pointer(ud.to(toy, "torch")) != pointer(toy.inner) == pointer(ud.to(toy, "numpy"))
    assert pointer(ud.to(tensor, "toy").inner) != pointer(tensor)
    for write in (lambda: ud.borrow(tensor, "toy", write=True).__enter__(), lambda: ud.asarray(toy).__iadd__(1)):
        with pytest.raises(ud.ReadOnlyError):
            write()


def test_it_gets_only_the_memory_that_it_can_hold():
    register(gaps=False, alignment=64, dtypes=["float32"])
    for x in (VALUES[::2], VALUES[::-1], VALUES[1:], VALUES.astype(">f4")):
        inner = ud.to(x, "toy").inner
        assert (inner.flags.c_contiguous, pointer(inner) % 64) == (True, 0)
        assert_same(inner, x.astype("f4"))
    with pytest.raises(ud.UnsupportedTypeError, match="toy has no dtype int64"):
        ud.to(np.arange(3), "toy")
    assert ud.to(VALUES.reshape(4, 8).T, "toy", order="C").inner.flags.c_contiguous


def test_explain_foresees_the_copy_that_order_c_takes():
    register()
    x = VALUES.reshape(4, 8)
    assert [ud.explain(each, "toy", order="C").action for each in (x, x.T)] == ["share", "copy"]
    assert ud.explain(x.T, "toy", order="C", copy=False).action == "refuse"
    assert ud.to(x.T, "toy", order="C").inner.flags.c_contiguous


def test_tied_weights_stay_one_array():
    register()
    weight = torch.tensor(VALUES)
    first, second, other = ud.to([weight.detach(), weight.detach(), weight[1:]], "toy", copy=True)
    assert first is second
    assert_same(other.inner, VALUES[1:])


def test_it_runs_bodies_and_calls_them(host_device):
    register()
    assert_same(ud.runs_on("toy")(lambda toy: Toy(toy.inner * 2))(make(VALUES, host_device)), VALUES * 2)
    assert_same(ud.runs_on(host_device)(lambda x: x * 2)(Toy(VALUES.copy())).inner, VALUES * 2)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        *[(name, {}, "taken") for name in ("torch", "Numba", "warp", "cuda")],
        ("a:b", {}, "cannot name"),
        ("toy", {"array_type": np.ndarray}, "belongs to another"),
        ("toy", {"array_type": "Toy"}, "must be the class"),
        ("toy", {"from_dlpack": None}, "must be a function"),
        ("toy", {"to_dlpack": None}, "needs to_dlpack"),
        ("toy", {"alignment": 48}, "power of two"),
        ("toy", {"dtypes": ["floating"]}, "list of dtypes"),
    ],
)
def test_a_bad_registration_is_named(name, options, cause):
    with pytest.raises((TypeError, ValueError), match=cause) as caught:
        register(name, **options)
    assert repr(name) in str(caught.value)


def test_a_converter_that_gives_the_wrong_thing_is_named():
    register(from_dlpack=np.from_dlpack, to_dlpack=lambda toy: [])
    with pytest.raises(TypeError, match="from_dlpack of the target 'toy' gave a ndarray"):
        ud.to(VALUES, "toy")
    with pytest.raises(TypeError, match="to_dlpack of the target 'toy' gave a list"):
        ud.to(Toy(VALUES), "torch")


@pytest.mark.parametrize("first_use", ["ud.to(np.ones(2), 'plug').inner", "ud.to(plug.Plug(np.ones(2)), 'numpy')"])
def test_an_entry_point_registers_at_first_use(tmp_path, first_use):
    (tmp_path / "plug.py").write_text(
        "import numpy as np, unidev as ud\n"
        "class Plug:\n"
        "    def __init__(self, inner): self.inner = inner\n"
        "def register():\n"
        "    print('registered')\n"
        "    ud.register_target('plug', array_type=Plug, from_dlpack=lambda x: Plug(np.from_dlpack(x)),\n"
        "                       to_dlpack=lambda x: x.inner)\n"
    )
    (info := tmp_path / "plug-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: plug\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[unidev.targets]\nplug = plug:register\nbroken = no_such_module\n")
    program = f"""
    import sys; sys.path.append(sys.argv[1])
    import numpy as np, unidev as ud, plug
    print(ud.to(np.ones(1), 'numpy').sum(), flush=True)
    print({first_use}.sum(), {first_use}.sum())
    """
    assert output_of(program, str(tmp_path)).split() == ["1.0", "registered", "2.0", "2.0"]


@pytest.mark.parametrize("names_its_stream", [True, False])
class TestOnStreams:
    """The framework is a third mutable one, which the simulated torch stands in for. The simulation finds any race."""

    @pytest.fixture
    def sim(self, names_its_stream):
        with simulation() as sim:
            sim.cupy.use(sim.driver.new_stream())
            sim.torch.use(sim.driver.new_stream())
            register(importer=sim.torch.from_dlpack, current_stream=sim.torch.current if names_its_stream else None)
            yield sim

    def test_a_target_is_ordered_both_ways_and_kept_alive(self, sim):
        x = ud.asarray(sim.cupy.array(VALUES))
        before = ud.to(x, "toy").inner + 0
        x += 1
        with ud.borrow(x, "toy", write=True) as toy:
            toy.inner += 1
        after = ud.to(x + 0, "toy").inner + 0
        del x, toy
        assert sim.driver.host_waits == 0
        assert (before.get().tolist(), after.get().tolist()) == (VALUES.tolist(), (VALUES + 2).tolist())

    def test_a_source_is_ordered_both_ways_and_kept_alive(self, sim):
        toy = Toy(sim.torch.array(VALUES))
        snapshot = ud.to(toy, "cupy", copy=True)
        toy.inner += 1
        with ud.borrow(toy, "cupy", write=True) as view:
            view += 1
        toy.inner += 1
        after = ud.to(toy, "cupy") + 0
        del toy, view
        assert (snapshot.get().tolist(), after.get().tolist()) == (VALUES.tolist(), (VALUES + 3).tolist())


@pytest.mark.gpu
@pytest.mark.parametrize("names_its_stream", [True, False])
@pytest.mark.parametrize("source", ["torch:cuda:0", "jax:cuda:0"])
def test_on_a_gpu_the_owner_follows_a_borrow(source, names_its_stream):
    import cupy

    from tests.support import races

    register(importer=cupy.from_dlpack, current_stream=cupy.cuda.get_current_stream if names_its_stream else None)
    lane = races.Lane("cupy")

    def attempt(borrow):
        x = ud.asarray(make(VALUES, source))
        with lane.current(), borrow(x) as toy:
            lane.stall()
            toy.inner[...] = 5
        seen = x.native + 0
        return lane.busy, bool((seen == 5).all())

    def unordered(x):
        return contextlib.nullcontext(Toy(cupy.from_dlpack(x.native)))

    assert races.outcomes(lambda: attempt(lambda x: ud.borrow(x, "toy", write=True))) == [(True, True)] * 3
    assert (True, False) in races.outcomes(lambda: attempt(unordered))


@pytest.mark.skipif(not importlib.util.find_spec("warp"), reason="needs warp-lang")
def test_a_warp_kernel_fills_a_jax_backed_array(device):
    from tests.support import warp_kernels

    original = make(VALUES, "jax:cuda:0" if "cuda" in device else "jax:cpu")
    x = ud.asarray(original)
    with ud.borrow(x, "warp", write=True) as array:
        warp_kernels.double(array)
    assert_same(x.native, VALUES * 2)
    assert_same(original + 0, VALUES)

    own = ud.to(make(VALUES, device), "warp")
    warp_kernels.double(own)
    assert_same(ud.to(own, device), VALUES * 2)
    assert ud.asarray(own).ptr == own.ptr
    with ud.borrow(own, "torch", write=True) as tensor:
        tensor += 1
    assert_same(own.numpy(), VALUES * 2 + 1)
    assert_same(ud.runs_on("warp")(warp_kernels.doubled)(jnp.asarray(original)), VALUES * 2)


@pytest.mark.skipif(not importlib.util.find_spec("warp"), reason="needs warp-lang")
@pytest.mark.parametrize("ndim", [0, 5])
def test_a_shape_that_warp_lacks_is_refused(ndim):
    with pytest.raises(ud.UnsupportedTypeError, match=rf"x\['step'\]: .*1 to 4 dimensions.*has {ndim}"):
        ud.to({"step": np.zeros((1,) * ndim)}, "warp")


@pytest.mark.skipif(not importlib.util.find_spec("warp"), reason="needs warp-lang")
def test_a_view_of_a_warp_array_is_known_for_the_same_memory():
    original = make(VALUES, "jax:cpu")
    with ud.borrow(original, "warp") as array:
        assert ud.asarray(array.flatten()[1:3]).readonly
    own, weight = importlib.import_module("warp").ones(4, device="cpu"), torch.ones(4, requires_grad=True)
    total = (ud.to(own, "torch") * weight).sum()
    ud.asarray(own[:2])[...] = 7
    with pytest.raises(RuntimeError, match="inplace"):
        total.backward()
