"""Long runs leave memory and the event count flat, and long chains overflow no stack."""

import functools
import gc
import itertools
import sys
import threading
import weakref

import jax
import numpy as np
import psutil
import pytest
import torch

import unidev as ud
from tests.support.arrays import GPU_NAMES, HOST_NAMES, assert_same, make
from tests.support.simulated import simulation
from unidev._core import runtime
from unidev._core.cuda import release

VALUES = np.arange(16, dtype=np.float32)
clear_lookup_cache = sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache


def growth(step, times, **gauges):
    """How much each gauge rises over `times` steps, after a tenth as many to fill the caches.

    The collector is off meanwhile, so that garbage in cycles can be counted.
    """
    gauges |= {"objects": sys.getallocatedblocks, "resident": lambda: psutil.Process().memory_info().rss}
    readings = []
    gc.collect()
    gc.disable()
    try:
        for count in (times // 10, times):
            for _ in range(count):
                step()
            garbage = gc.collect()
            # Python keeps up to 4,096 of the attribute names that compiled code makes anew for each lookup.
            clear_lookup_cache()
            readings.append({name: gauge() for name, gauge in gauges.items()})
        readings[1]["objects"] += garbage
    finally:
        gc.enable()
    return {name: readings[1][name] - readings[0][name] for name in gauges}


def assert_flat(grown, times):
    """Keeping one object, or 32 bytes, for each hand-over would be far over these bounds."""
    assert grown.pop("objects") < min(times / 2, 2000)
    assert grown.pop("resident") < 16 * 2**20
    assert grown == dict.fromkeys(grown, 0)


def test_a_leak_would_be_seen():
    kept = []
    with pytest.raises(AssertionError):
        assert_flat(growth(lambda: kept.append(ud.to(VALUES, "torch")), 1000), 1000)


def test_names_that_python_caches_are_no_leak():
    clear_lookup_cache()
    counts = itertools.count()

    def step():
        # The cache goes by a name's address, so only names that live at once are sure to fill it.
        for name in [f"absent_{number}" for number in range(next(counts))]:
            assert not hasattr(VALUES, name)

    assert_flat(growth(step, 100), 100)


def test_a_million_hand_overs_on_the_host():
    arrays = [make(VALUES, device) for device in HOST_NAMES]
    quick = [(arrays[0], "torch"), (arrays[1], "numpy"), (arrays[2], "numpy")]
    pairs = [*itertools.product(arrays, ["numpy", "torch", "jax"]), *quick * 30]

    def step():
        for x, target in pairs:
            ud.to(x, target)
        ud.to(torch.ones(16), "jax")

    assert len(pairs) + 1 == 100
    assert_flat(growth(step, 10_000), 10_000)


def test_borrows_writes_and_foreign_arrays_on_the_host(host_device):
    x, stranger = ud.asarray(make(VALUES, host_device)), VALUES.copy()

    def step():
        nonlocal x
        _shared = ud.to(x, "jax"), ud.to_device(x, "torch"), x.__dlpack__(), ud.asarray(memoryview(stranger))
        x += 1
        with ud.borrow(x, "numpy", write=True) as view:
            view -= 1
        ud.asarray(stranger.__dlpack__())

    assert_flat(growth(step, 1500), 1500)
    assert_same(x.native, VALUES)


@pytest.mark.parametrize("new_streams", [False, True])
def test_simulated_gpus_keep_no_more_memory_and_events_than_is_in_flight(new_streams):
    with simulation() as sim:
        frameworks, calls = sim.frameworks, sim.driver.calls
        sim.cupy.use(sim.driver.new_stream())
        kept = {name: framework.array(VALUES) for name, framework in frameworks.items()}
        ud.asarray(kept["torch"]).synchronize()
        streams = itertools.cycle([sim.driver.new_stream() for _ in range(20 if new_streams else 1)])
        readings = []
        for _ in range(4):
            for _ in range(20):
                sim.torch.use(next(streams))
                for source, target in itertools.permutations(frameworks, 2):
                    for x in (kept[source], frameworks[source].array(VALUES)):
                        view = ud.to(x, target)
                        view + view
                sim.driver.finish()
            readings.append((calls["create_event"], sim.driver.memory.nbytes_in_use))
        assert readings[1] == readings[3]
        assert calls["record"] > 50 * calls["create_event"] > 0
        del kept, x, view
        sim.check_all_released()


@pytest.mark.gpu
def test_a_million_hand_overs_on_a_gpu(monkeypatch):
    import cupy

    from tests.support.races import drain, stall

    arrays, side = [make(VALUES, device) for device in GPU_NAMES], cupy.cuda.Stream(non_blocking=True)
    quick = [(arrays[0], "torch"), (arrays[1], "cupy")]
    pairs = [*itertools.product(arrays, ["cupy", "torch", "jax"]), *quick * 44]
    created, create, held = [], runtime.current.driver.create_event, itertools.count()
    monkeypatch.setattr(
        runtime.current.driver, "create_event", lambda ordinal: (created.append(None), create(ordinal))[1]
    )

    def step():
        with side:
            stall(side, 0.3)
            ud.to(torch.empty(1024, device="cuda"), "cupy")
            if release.is_holding():
                next(held)
            ud.to(cupy.empty(1024), "torch")
            ud.to(cupy.empty(1024, "float32"), "jax")
            for x, target in pairs:
                ud.to(x, target)

    def settled(gauge):
        drain()
        ud.asarray(arrays[2]).synchronize()
        return gauge()

    gauges = {
        "CuPy": cupy.get_default_memory_pool().used_bytes,
        "torch": torch.cuda.memory_allocated,
        "JAX": lambda: jax.devices()[0].memory_stats()["bytes_in_use"],
    }
    assert len(pairs) + 3 == 100
    grown = growth(step, 10_000, **{name: functools.partial(settled, gauge) for name, gauge in gauges.items()})
    print(grown, len(created), held)
    assert_flat(grown, 10_000)
    assert len(created) < 1000 < next(held)


def through(*targets):
    return lambda x: functools.reduce(ud.to, targets, x)


ROUND_TRIPS = {
    "numpy-torch": through("numpy", "torch"),
    "jax-torch": through("jax", "torch"),
    "wrapped": lambda x: ud.to_device(ud.to_device(x, "numpy")[:], "torch").native,
    "native views": lambda x: ud.to(ud.to(x.detach(), "numpy")[:], "torch").view(-1),
    "numpy.asarray": lambda x: ud.to(np.asarray(ud.asarray(x)), "torch"),
}
# Each import owns the capsule before it, as it would without unidev.
CHAINS = {
    "torch.from_dlpack": lambda x: torch.from_dlpack(ud.asarray(x)),
    "numpy.from_dlpack": lambda x: ud.to(np.from_dlpack(ud.asarray(x)), "torch"),
    "capsule": lambda x: ud.to(ud.asarray(x).__dlpack__(), "torch"),
}


@pytest.mark.parametrize("trip", ROUND_TRIPS.values(), ids=ROUND_TRIPS)
def test_round_trips_build_no_chain(trip):
    x = torch.from_numpy(VALUES).clone()
    storage = weakref.ref(x.untyped_storage())

    def step():
        nonlocal x
        x = trip(x)

    assert_flat(growth(step, 300), 300)
    assert_same(x, VALUES)
    x = None
    gc.collect()  # JAX puts off freeing what it holds.
    assert storage() is None


@pytest.mark.parametrize("trip", CHAINS.values(), ids=CHAINS)
def test_a_long_chain_of_capsules_is_freed_on_a_small_stack(trip):
    chain = [torch.from_numpy(VALUES).clone()]
    storage = weakref.ref(chain[0].untyped_storage())
    for _ in range(20_000):
        chain[0] = trip(chain[0])
    assert_same(chain[0], VALUES)
    usual = threading.stack_size(2**20)
    thread = threading.Thread(target=chain.clear)
    thread.start()
    threading.stack_size(usual)
    thread.join()
    assert storage() is None


@pytest.mark.gpu
@pytest.mark.parametrize("targets", [("torch", "cupy"), ("jax", "cupy"), ("torch", "jax", "cupy")], ids="-".join)
def test_round_trips_on_a_gpu_build_no_chain(targets):
    import cupy

    x, trip = make(VALUES, "cupy:cuda:0"), through(*targets)

    def step():
        nonlocal x
        x = trip(x)

    with cupy.cuda.Stream(non_blocking=True):
        assert_flat(growth(step, 5000), 5000)
        assert_same(x, VALUES)


def test_a_view_of_a_view_of_a_view_still_writes_through(device):
    root = ud.asarray(make(VALUES.reshape(4, 4), device))
    view = root

    def step():
        nonlocal view
        view = ud.reshape(view[::-1].T[None], (4, 4))[:, ::-1].T

    assert_flat(growth(step, 1500), 1500)
    view[...] = -view
    assert_same(root.native, -VALUES.reshape(4, 4))
