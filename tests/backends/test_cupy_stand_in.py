"""CuPy's functions, scatter and sampler on the host, against NumPy with the limits that CuPy's source has."""

import contextlib
import copy
import runpy
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import unidev as ud
from tests.functions.test_random import alike_in_32_bits
from tests.support.simulated import simulation
from tests.support.simulated.driver import Clock
from unidev._backends.protocol.scatter import Placement
from unidev._backends.registry import host_device, resolve_device


def atomic(ufunc):
    def at(rows, positions, values):
        assert rows.dtype.kind in "iuf"
        assert rows.itemsize >= 4
        ufunc.at(rows, positions, values)

    return types.SimpleNamespace(at=at)


def load(name, monkeypatch, on_draw=lambda: None, **members):
    class Bits:
        def __init__(self, seeds, *, size):
            self.own = np.random.default_rng(seeds.generate_state(1, np.uint32)[0])
            on_draw()

        def random_raw(self, size):
            on_draw()
            return self.own.integers(-(2**31), 2**31, size, np.int32)

    cupy = types.ModuleType("cupy")
    vars(cupy).update({name: value for name, value in vars(np).items() if not name.startswith("_")})
    cupy.add, cupy.minimum, cupy.maximum, cupy.multiply = atomic(np.add), atomic(np.fmin), atomic(np.fmax), None
    cupy.random = types.SimpleNamespace(Philox4x3210=Bits, Generator=lambda bits: bits.own)
    vars(cupy).update(members)
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "cupy", cupy)
        return runpy.run_path(str(Path(ud.__file__).parent / f"_backends/cupy/{name}.py"))


@pytest.mark.parametrize(
    ("reduce", "factor"), [(None, 1), ("add", 1j), ("multiply", 1j), ("min", 1), ("max", 1), ("add", 1)]
)
def test_scatter_with_real_atomics_that_skip_nan(monkeypatch, reduce, factor):
    x, values = np.array([np.nan, 1, 2, 3]) * factor, np.array([5, np.nan, 2, 4, 7, 0.5]) * factor
    indices = np.array([0, 1, 1, 2, -2, 2])
    result = load("indexing", monkeypatch)["INDEXING"].scatter(x, Placement(0, False, (6,), reduce), indices, values)
    ud.testing.assert_equal(result, ud.scatter(x, indices, values, reduce=reduce))


def test_bfloat16_is_kept_where_cupy_has_no_kernel_for_it(monkeypatch):
    def widening(function):
        return lambda *args, **options: function(*args, **options).astype("float32")

    members = {name: widening(getattr(np, name)) for name in ("where", "tril", "triu", "sort")}
    ops, x = load("functions", monkeypatch, **members)["OVERRIDES"], np.eye(2).astype("bfloat16")
    order = {"axis": 0, "descending": False, "stable": True}
    results = ops["where"](x > 0, x, 2), ops["tril"](x, k=0), ops["triu"](x, k=0), ops["sort"](x, **order)
    assert {each.dtype for each in results} == {x.dtype}
    assert ops["argsort"](x, **order).dtype == np.intp


def test_nextafter_of_float32_needs_no_arithmetic(monkeypatch):
    nextafter = load("functions", monkeypatch, nextafter=None)["OVERRIDES"]["nextafter"]
    x = np.array([0, 1e-45, 1e-40, 1.1754944e-38, 1, 3.4028235e38, np.inf], "float32")
    x = np.concatenate([x, -x, np.float32([np.nan])])
    for operands in ((x[:, None], x), (x, 1.0), (0, x)):
        with np.errstate(all="ignore"):
            assert nextafter(*operands).tobytes() == np.nextafter(*operands).tobytes()


def on_host(current_stream):
    device = copy.copy(host_device())
    device.native_device, device.current_stream = contextlib.nullcontext(), current_stream
    device.ops = copy.copy(device.ops)
    device.ops["full"] = lambda shape, value, dtype, device: np.full(shape, value, dtype)
    return device


def test_the_sampler_derives_what_cupy_lacks(monkeypatch):
    rng = ud.random.Generator._of(load("random", monkeypatch)["seeded"](on_host(host_device().current_stream), 0))
    assert set(rng.integers(2, 5, 99).native) == set(rng.integers([2, 4], [4, 5], (50, 2)).native.flat) == {2, 3, 4}
    assert sorted(rng.permutation(9).native) == sorted(rng.choice(9, 9, replace=False).native) == list(range(9))
    drawn = [rng.exponential(3, 4000), rng.gamma(3, 1, 4000), rng.binomial(6, 0.5, 4000), rng.poisson(3, 4000)]
    assert [each.native.mean() for each in drawn] == pytest.approx([3] * 4, rel=0.05)


def test_a_binomial_too_wide_for_cupys_kernel(monkeypatch):
    class Narrow(np.random.Generator):
        def binomial(self, n, p, size):
            assert np.all((10 * np.sqrt(n * p * (1 - p))) ** 2 < 2**31)
            return super().binomial(n, p, size)

    sampler = load("random", monkeypatch)["seeded"](on_host(host_device().current_stream), 0)
    sampler._bits.own = Narrow(np.random.PCG64(0))
    n = np.array([0, 100, 2 * 10**9])
    drawn = ud.random.Generator._of(sampler).binomial(n, 0.4, (4000, 3)).native
    assert drawn.mean(0) == pytest.approx(n * 0.4, rel=0.01)
    assert drawn.var(0) == pytest.approx(n * 0.24, rel=0.1)


def test_seeds_that_agree_in_32_bits_give_other_draws(monkeypatch):
    seeded, device = load("random", monkeypatch)["seeded"], on_host(host_device().current_stream)
    assert len({float(seeded(device, seed).random((), "float64")) for seed in alike_in_32_bits()}) == 2


@pytest.mark.parametrize("is_control", [False, True])
def test_draws_on_any_streams_follow_each_other(monkeypatch, is_control):
    with simulation() as sim:
        clocks = []
        module = load("random", monkeypatch, lambda: clocks.append(Clock(sim.driver.step(sim.cupy.current()))))
        sampler = module["seeded"](on_host(resolve_device("cupy").current_stream), 0)
        for stream in sim.driver.new_stream(), sim.driver.new_stream(), sim.cupy.current():
            with sim.cupy.using(stream):
                sampler.bits((2,)) if is_control else sampler.draw("permutation", (2,), np.dtype("int64"))
        assert list(map(Clock.covers, clocks[1:], clocks)) == [not is_control] * 3
        assert not sim.driver.host_waits
