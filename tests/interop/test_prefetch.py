"""`prefetch`."""

import contextlib
import gc
import itertools
import subprocess
import sys
import threading
import weakref
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import scipy.sparse
import torch

import unidev as ud
from tests.support.arrays import GPU_NAMES, HOST_NAMES, assert_same, device_of, make, param, read
from tests.support.simulated import simulation
from unidev._interop import staging

NAMES = HOST_NAMES + GPU_NAMES


def readers():
    return [thread for thread in threading.enumerate() if thread.name == "unidev-prefetch"]


@pytest.fixture(autouse=True)
def _no_thread_is_left():
    yield
    gc.collect()
    assert not readers()


@pytest.mark.parametrize(("source", "target"), [param(a, b) for a in NAMES if "jax" not in a for b in NAMES])
def test_a_source_may_reuse_its_buffers(source, target):
    def batches():
        batch = {"x": make(np.zeros(8192), source, np.float32), "names": [""]}
        batch["tied"] = batch["x"]
        for number in range(6):
            batch["x"][...], batch["names"][0] = number, str(number)
            yield batch

    taken = list(ud.prefetch(batches(), target, depth=3))
    assert [batch["names"] for batch in taken] == [[str(number)] for number in range(6)]
    for number, batch in enumerate(taken):
        assert (device_of(batch["x"]), batch["tied"] is batch["x"]) == (target, True)
        assert_same(batch["x"], np.full(8192, number, np.float32))


def test_items_are_cast_and_checked_as_by_to(device):
    values = np.random.default_rng(0).random((5, 3), np.float32)
    item = {
        "x": values.T,
        "y": np.arange(3),
        "mask": np.ones(0, bool),
        "s": scipy.sparse.coo_array(np.eye(2, dtype=bool)),
    }
    dtype = {"real floating": "bfloat16"}
    (taken,), expected = ud.prefetch([item], device, dtype=dtype), ud.to(item, device, dtype=dtype)
    for key in ("x", "y", "mask"):
        assert_same(taken[key], read(expected[key]))
    assert type(taken["s"]) is type(expected["s"])
    with pytest.raises(ud.NarrowingError, match=r"\['y'\]"):
        next(ud.prefetch([{"y": np.array([2**40])}], device, dtype=None if "jax" in device else "int32"))


def test_the_thread_has_the_callers_settings():
    with jax.enable_x64(True):
        (wide,) = ud.prefetch([np.array([0.1])], "jax")
    assert wide.dtype == np.float64
    weights = torch.ones(2, requires_grad=True)
    with torch.no_grad():
        assert [x.tolist() for x in ud.prefetch([weights], "numpy")] == [[1, 1]]
    with pytest.raises(BufferError, match="detach"):
        list(ud.prefetch([weights], "numpy"))


@pytest.mark.parametrize("error", [KeyError, KeyboardInterrupt])
def test_an_exception_arrives_after_the_items_before_it(error):
    def batches():
        yield from (np.full(2, number) for number in range(3))
        raise error("the source's own")

    fetched = ud.prefetch(batches(), "numpy", depth=8)
    assert [next(fetched)[0] for _ in range(3)] == [0, 1, 2]
    with pytest.raises(error, match="the source's own"):
        next(fetched)
    assert list(fetched) == []


@pytest.mark.parametrize("depth", [1, 3])
def test_exactly_depth_items_are_ahead(depth):
    asked = threading.Semaphore(0)

    def batches():
        while True:
            asked.release()
            yield np.zeros(2)

    fetched = ud.prefetch(batches(), "numpy", depth=depth)
    for _ in range(4):
        next(fetched)
    assert all(asked.acquire(timeout=60) for _ in range(4 + depth))
    assert not asked.acquire(timeout=0.2)
    fetched.close()


@pytest.mark.parametrize("way", ["break", "close", "never started"])
def test_leaving_early_releases_the_source_and_the_items(way):
    class Tag:
        pass

    tags, ended = weakref.WeakSet(), []

    def batches():
        try:
            while True:
                tags.add(tag := Tag())
                yield np.zeros(2), tag
        finally:
            ended.append(True)

    source = batches()
    next(source)
    if way == "break":
        for _ in ud.prefetch(source, "numpy"):
            break
        del _
    elif way == "close":
        fetched = ud.prefetch(source, "numpy")
        next(fetched)
        fetched.close()
    else:
        ud.prefetch(source, "numpy")
    assert (ended, len(tags), readers()) == ([True], 0, [])


def test_a_source_that_hangs_does_not_hold_the_caller():
    asked, answer = threading.Event(), threading.Event()

    def batches():
        asked.set()
        answer.wait()
        yield np.zeros(2)

    fetched = ud.prefetch(batches(), "numpy")
    asked.wait()
    fetched.close()
    (thread,) = readers()
    answer.set()
    thread.join()


@pytest.mark.parametrize(
    ("arguments", "error"),
    [
        ({"depth": 0}, ValueError),
        ({"depth": 1.5}, TypeError),
        ({"target": "tpu"}, ValueError),
        ({"dtype": "x"}, TypeError),
    ],
)
def test_wrong_arguments_raise_at_once(arguments, error):
    with pytest.raises(error):
        ud.prefetch([], **{"target": "numpy", **arguments})


LOADER = """
import multiprocessing, sys, torch, unidev as ud
data = torch.utils.data.TensorDataset(torch.arange(40.0), torch.arange(40))
loader = torch.utils.data.DataLoader(data, batch_size=4, num_workers=2)
assert [float(x[0]) + int(y[1]) for x, y in ud.prefetch(loader, sys.argv[1])] == list(range(1, 80, 8))
for batch in ud.prefetch(loader, sys.argv[1]):
    break
assert not multiprocessing.active_children()
left_open = ud.prefetch(loader, sys.argv[1])
next(left_open)
sys.exit(7)
"""


@pytest.mark.parametrize("target", [param("jax:cpu"), param("jax:cuda:0"), param("torch:cuda:0")])
def test_a_data_loader_with_workers(target):
    done = subprocess.run([sys.executable, "-c", LOADER, target], capture_output=True, text=True, timeout=300)
    assert done.returncode == 7, done.stderr


@pytest.fixture
def sim(monkeypatch):
    with simulation() as sim:
        side = sim.driver.new_stream()
        monkeypatch.setattr(staging, "_side_stream", lambda carrier: ud.Stream(side))
        monkeypatch.setattr(
            staging, "transforms_of", lambda backend: SimpleNamespace(on_stream=lambda *_: backend.using(side))
        )
        yield sim


@pytest.mark.parametrize("name", ["cupy", "torch", "jax"])
@pytest.mark.parametrize("ordered", [True, False], ids=["prefetch", "control"])
def test_steps_follow_their_uploads_and_keep_their_memory(sim, monkeypatch, name, ordered):
    if not ordered:
        if name == "jax":
            pytest.skip("JAX cannot take the carrier's array as it is")
        monkeypatch.setattr(staging, "expose", lambda native, device, stream: native)
    items = ({"x": np.full(4, number, np.float32)} for number in range(6))
    with contextlib.nullcontext() if name == "jax" else sim.frameworks[name].using(sim.driver.new_stream()):
        results = [item["x"] + item["x"] for item in ud.prefetch(items, f"{name}:cuda:0", dtype="float16")]
    if ordered:
        assert [result.values.tolist() for result in results] == [[2 * number] * 4 for number in range(6)]
        del results
        sim.check_all_released()
    else:
        assert sim.take_faults()


def test_a_slow_gpu_gets_the_right_items_in_bounded_memory(gpu_device):
    """The host queues steps far faster than they run, and drops each item at once."""
    from tests.support import races

    lane, buffer, depth = races.Lane(gpu_device), np.zeros(2**20, np.float32), 2
    steps_done, leads = [], []

    def batches():
        for number in range(10):
            leads.append(number - sum(event.done for event in list(steps_done)))
            buffer[...] = number
            yield buffer

    def attempt():
        steps_done.clear()
        totals = []
        with lane.current():
            for batch in ud.prefetch(batches(), gpu_device, depth=depth):
                lane.stall(10)
                totals.append(batch.max() + batch.min())
                steps_done.append(lane.stream.record())
            return [float(total) for total in totals]

    assert races.outcomes(attempt) == [[2.0 * number for number in range(10)]] * 3
    assert max(leads) <= depth + 1


def test_an_upload_does_not_wait_for_the_running_step(gpu_device):
    from tests.support import races

    lane = races.Lane(gpu_device)

    def attempt():
        with lane.current():
            lane.stall(400)
            taken = next(ud.prefetch(itertools.repeat(np.ones(2**23, np.float32), 1), gpu_device))
            return lane.busy, float(taken.min())

    assert races.outcomes(attempt, tries=1) == [(True, 1)]


def test_a_reused_array_of_strings_is_copied():
    def source(names=np.array(["a"])):  # noqa: B008
        for step in range(3):
            names[0] = str(step)
            yield {"names": names, "x": np.zeros(1)}

    assert [item["names"][0] for item in list(ud.prefetch(source(), "torch"))] == ["0", "1", "2"]


def test_closing_wakes_a_thread_that_waits_for_an_item():
    gate, results = threading.Event(), []
    items = ud.prefetch((gate.wait() for _ in range(2)), "torch")
    waiter = threading.Thread(target=lambda: results.append(next(items, "ended")), daemon=True)
    waiter.start()
    items.close()
    waiter.join(30)
    gate.set()
    assert results == ["ended"]


@pytest.mark.filterwarnings("ignore:.*fork:")
def test_a_loader_with_persistent_workers_can_be_started_again():
    loader = torch.utils.data.DataLoader(range(8), num_workers=1, persistent_workers=True)
    first = ud.prefetch(loader, "numpy")
    next(first)
    assert [item.item() for item in ud.prefetch(loader, "numpy")] == list(range(8))
    assert list(first) == []
