"""`dtype=` wraps no integer silently. A GPU's error comes when the host next waits."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unidev as ud
from tests.core.test_ordering import on_side_streams, sim  # noqa: F401
from tests.support.arrays import GPU_NAMES, assert_same, make, param
from unidev._backends.protocol.indexing import indexing_of
from unidev._core import runtime
from unidev._exchange.wrapper import unwrap

# ruff: noqa: F811

NAMES = ["cupy", "torch", "jax"]
INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
NARROWINGS = [pair for pair in itertools.permutations(INTEGERS, 2) if not np.can_cast(*pair)]
WAYS = {
    "plain": lambda x, target: ud.to(x, target, dtype="int16"),
    "wrapped": lambda x, target: ud.asarray(x).to(target, dtype="int16"),
    "map": lambda x, target: ud.to({"x": x}, target, dtype={"integral": "int16"})["x"],
    "out": lambda x, target: ud.to(x, target, dtype="int16", out=ud.asarray(ud.to(np.zeros(2, "i2"), target))),
    "prefetch": lambda x, target: list(ud.prefetch([x], target, dtype="int16")).pop(),
    "runs_on": lambda x, target: ud.runs_on(target, dtype="int16")(lambda x: x + x)(x),
}


def bounds(own, dtype):
    return max(np.iinfo(own).min, np.iinfo(dtype).min), min(np.iinfo(own).max, np.iinfo(dtype).max)


def just_outside(own, dtype):
    low, high = bounds(own, dtype)
    return [value for value in (low - 1, high + 1) if np.iinfo(own).min <= value <= np.iinfo(own).max]


def made(values, device, dtype):
    with jax.enable_x64(True):
        return make(values, device, dtype)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("target", NAMES)
@pytest.mark.parametrize("source", NAMES)
def test_every_way_raises_at_the_next_wait_on_the_simulator(sim, source, target, way):
    on_side_streams(sim)
    good, bad = (ud.asarray(sim.frameworks[source].array([1, last], dtype="i4")).native for last in (-7, 2**15))
    assert ud.to(WAYS[way](good, f"{target}:cuda:0"), "numpy").dtype == "int16"
    result = WAYS[way](bad, f"{target}:cuda:0")
    with pytest.raises(ud.NarrowingError, match=r"does not fit int16.*earlier operation"):
        ud.to(result, "numpy")
    ud.to(result, "numpy")


@pytest.mark.parametrize("source", NAMES)
def test_a_long_loop_on_many_streams_neither_waits_nor_grows(sim, source):
    framework, streams, in_use = sim.frameworks[source], [sim.driver.new_stream() for _ in range(20)], []
    for step in range(100):
        sim.cupy.use(streams[step % 20])
        sim.torch.use(streams[step % 20])
        ud.to(framework.array([1, 300 if step == 3 else 2], dtype="i4"), "torch", dtype="int8")
        if step % 40 == 19:
            sim.driver.finish()
            ud.to(np.zeros(1), "numpy")
            in_use.append(sim.driver.memory.nbytes_in_use)
    assert not sim.driver.host_waits
    assert len(set(in_use)) == 1
    assert len(runtime.current.pending_checks) <= 9
    with pytest.raises(ud.NarrowingError):
        ud.Stream(streams[0]).synchronize()


@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_the_check_follows_the_writer_and_precedes_the_next(sim, name):
    framework, (writer, caster, waiter) = sim.frameworks[name], (sim.driver.new_stream() for _ in range(3))
    with framework.using(writer):
        x = ud.asarray(framework.array([1, 2], dtype="i4")).native
    with framework.using(caster):
        ud.to(x, "jax", dtype="int8")
    with framework.using(writer):
        x += 1000
    with framework.using(waiter):
        ud.Stream(waiter).synchronize()


@pytest.mark.parametrize("source", ["cupy", "jax"])
def test_a_capture_leaves_no_check(sim, source):
    sim.cupy.use(stream := sim.driver.new_stream())
    x = sim.frameworks[source].array([1, 300], dtype="i4")
    ud.asarray(x).synchronize()
    stream.capturing = True
    kept = ud.to(x, "cupy", dtype="int8")
    stream.capturing = False
    assert kept.dtype == "int8"
    assert not runtime.current.pending_checks


def test_each_backend_finds_exactly_what_does_not_fit(device):
    for own, dtype in NARROWINGS:
        low, high = bounds(own, dtype)
        for value in (1, *just_outside(own, dtype)):
            native, at = unwrap(made([[low, high], [value, 0]], device, own))
            assert indexing_of[at.backend].exceeds(at, native, low, high).item() == (value != 1), (own, dtype, value)


def test_a_flag_has_a_value_for_a_subclass_and_for_a_constant_of_a_trace():
    class Labels(torch.Tensor):
        pass

    def flag_of(x):
        native, at = unwrap(x)
        indexing = indexing_of[at.backend]
        flag = indexing.either(at, *[indexing.exceeds(at, native, 0, 9)] * 2)
        assert indexing.has_values(flag)
        assert flag.item()

    flag_of(torch.tensor([10]).as_subclass(Labels))
    constant = made([10], "jax:cpu", "i8")
    jax.jit(lambda: flag_of(constant))()
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), devices=jax.devices("cpu")[:2])):
        flag_of(constant)


@pytest.mark.parametrize("target", ["numpy", "torch", "jax"])
def test_runs_on_checks_its_arguments_on_the_host(target):
    scale = ud.runs_on(target, dtype={"integral": "int8"}, returns=lambda x, n: x)(lambda x, n: x + 0 * n.sum())
    calls = [
        lambda n: scale(np.ones(1, "f"), np.array([n])),
        lambda n: scale(torch.ones(1), torch.tensor([n])),
        lambda n: scale(torch.ones(1, requires_grad=True), torch.tensor([n])),
        lambda n: scale(torch.ones(1, requires_grad=True), np.array([n])),
    ]
    for call in calls:
        call(127)
        with pytest.raises(ud.NarrowingError, match="128 does not fit int8"):
            call(128)


@pytest.mark.parametrize("device", [param("torch:cpu"), param("torch:cuda:0")])
def test_stand_ins_leave_no_check(device):
    cast = torch.vmap(lambda row: ud.to(row, "torch", dtype="int8"))(make([[1], [2]], device, "i4"))
    assert_same(cast, np.array([[1], [2]], "i1"))
    assert jax.jit(lambda x: ud.to(x, "jax", dtype="int8"))(jnp.arange(2)).dtype == "int8"
    assert not runtime.current.pending_checks


@pytest.mark.parametrize(("source", "target"), [param(a, b) for a in GPU_NAMES for b in GPU_NAMES])
def test_every_way_raises_at_the_next_wait(source, target):
    good, bad = (make([1, last], source, "i4") for last in (-7, 2**15))
    for name, way in WAYS.items():
        assert ud.to(way(good, target), "numpy").dtype == "int16", name
        result = way(bad, target)
        with pytest.raises(ud.NarrowingError, match=r"does not fit int16.*earlier operation"):
            ud.to(result, "numpy")
        ud.to(result, "numpy")


@pytest.mark.parametrize("source", [param(name) for name in GPU_NAMES])
def test_int64_is_checked_with_no_wait_and_in_one_flag(source):
    good, bad = (made([1, last], source, "i8") for last in (-(2**31), 2**31))
    with ud.trace() as trace:
        results = [ud.to(bad if step == 3 else good, "jax:cuda:0", dtype="int32") for step in range(10)]
    assert "host wait" not in {event.kind for event in trace.events}
    assert len(runtime.current.pending_checks) == 1
    with pytest.raises(ud.NarrowingError, match="does not fit int32"):
        ud.to(results[0], "numpy")
    assert_same(results[0], np.array([1, -(2**31)], "i4"))
    with pytest.raises(ud.NarrowingError, match="does not fit int32"):
        ud.to(bad, "numpy", dtype="int32")


@pytest.mark.gpu
@pytest.mark.parametrize("source", ["cupy:cuda:0", "torch:cuda:0"])
def test_the_check_sees_a_write_that_is_still_queued(source):
    from tests.support import races

    writer, caster = races.Lane(source), races.Lane(source)

    def attempt(is_wrapped):
        native = make([1, 2], source, "i4")
        races.drain()
        x = ud.asarray(native) if is_wrapped else native
        with writer.current():
            writer.stall()
            x += 1000
        with caster.current():
            result = ud.to(x, source, dtype="int8")
        try:
            ud.to(result, "numpy")
        except ud.NarrowingError:
            return True
        finally:
            races.drain()
        return False

    assert races.outcomes(lambda: attempt(True)) == [True] * 3
    assert races.outcomes(lambda: attempt(False)) == [False] * 3  # The control's write is unseen.


def test_explain_leaves_no_check(sim):
    assert ud.explain(sim.cupy.array([1, 300], dtype="i4"), "torch", dtype="int8").action == "copy"
    assert not runtime.current.pending_checks
