"""Hand-overs from many threads, and loans that end wherever the garbage collector finds them."""

import contextlib
import gc
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import unidev as ud
from tests.support import arrays
from tests.support.model.on_simulation import SimulatedMachine
from tests.support.model.program import Program
from tests.support.model.steps import random_steps
from tests.support.simulated import simulation, treat_transfers_as_large

THREADS = 8
PATIENCE_S = 60
# It comes once in a process, so its test has a process of its own.
pytestmark = pytest.mark.filterwarnings("ignore:the per-thread default stream is torch's current one")


class Simulated:
    def __init__(self, sim):
        self.sim, self.new_stream = sim, sim.driver.new_stream

    def default_stream(self):
        return self.sim.driver.stream(2)

    def use(self, stream):
        self.sim.cupy.use(stream)
        self.sim.torch.use(stream)

    def stall(self, milliseconds):
        """Simulated work waits anyway."""

    def zeros(self):
        return self.sim.cupy.array(np.zeros(8))

    def went_wrong(self, values_are_right):
        return bool(self.sim.take_faults())


class Real:
    def __init__(self):
        import cupy

        from tests.support import races

        self.cupy, self.races = cupy, races
        for _ in range(2):  # Loading a kernel waits for the whole GPU, and would hide a race.
            self.stall(1)
            warm = self.zeros()
            warm += 1
            for target in ("cupy", "torch", "jax"):
                ud.to(warm, target) + 0
        races.drain()

    def new_stream(self):
        return self.cupy.cuda.Stream(non_blocking=True)

    def default_stream(self):
        return self.cupy.cuda.Stream.ptds

    def use(self, stream):
        import torch

        stream.use()
        torch.cuda.set_stream(torch.cuda.get_stream_from_external(stream.ptr, 0))

    def stall(self, milliseconds):
        stream = self.cupy.cuda.get_current_stream()
        self.races.stall(stream, milliseconds)
        stream.use()  # Leaving a stream's `with` block forgets an earlier `use`.

    def zeros(self):
        return self.cupy.zeros(8, np.float32)

    def went_wrong(self, values_are_right):
        return not values_are_right


@pytest.fixture
def sim():
    with simulation() as running:
        yield running


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpus(request):
    if request.param == "simulated":
        yield Simulated(request.getfixturevalue("sim"))
    else:
        real = Real()
        yield real
        real.races.drain()


@pytest.fixture(autouse=True)
def frequent_switches():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)


def on_threads(work, count=1):
    """The results of `work(number)` on that many new threads. A deadlock fails instead of hanging."""
    results, errors, start = [None] * count, [], threading.Barrier(count)

    def run(number):
        try:
            start.wait()
            results[number] = work(number)
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=run, args=(number,), daemon=True) for number in range(count)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join(PATIENCE_S)
        assert not thread.is_alive(), "deadlock"
    if errors:
        raise errors[0]
    return results


def first(array):
    return float(ud.to(array, "numpy")[0])


@pytest.mark.parametrize("kind", ["new_stream", "default_stream"])
def test_eight_threads_hand_over_shared_and_private_arrays(gpus, kind):
    if kind == "default_stream" and isinstance(gpus, Real):
        pytest.skip("torch is refused on the default streams of several threads at once")
    rounds, turn = 15, threading.Lock()
    constant, counter = ud.asarray(gpus.zeros()), ud.asarray(gpus.zeros())
    constant += 1

    def work(number):
        gpus.use(getattr(gpus, kind)())
        private, counts = ud.asarray(gpus.zeros()), []
        for step in range(rounds):
            target = ("torch", "jax", "cupy")[(number + step) % 3]
            gpus.stall(0.1 * number)
            private += ud.to(constant, target, copy=False) + 0
            with ud.borrow(private, "torch", write=True) as tensor:
                tensor += 1
            with turn:  # It orders the calls. Only unidev orders their kernels.
                if step % 2:
                    counter[...] += 1
                else:
                    with ud.borrow(counter, "torch", write=True) as tensor:
                        tensor += 1
                counts.append(ud.asarray(ud.to(counter, target, copy=False) + 0))
        return private, counts

    results = on_threads(work, THREADS)
    constant += 1
    assert [first(private) for private, _ in results] == [2 * rounds] * THREADS
    assert sorted(first(count) for _, counts in results for count in counts) == [*range(1, THREADS * rounds + 1)]


@pytest.mark.parametrize("with_unidev", [True, False], ids=["unidev", "control"])
def test_each_thread_has_its_own_default_stream(gpus, with_unidev):
    x = gpus.zeros()
    ud.asarray(x).synchronize()

    def write():
        nonlocal x
        gpus.use(gpus.default_stream())
        x = ud.asarray(x) if with_unidev else x
        gpus.stall(100)
        x += 1

    def read():
        gpus.use(gpus.default_stream())
        result = x + 0
        return first(result) if with_unidev else arrays.read(result)[0]

    with ThreadPoolExecutor(1) as writer, ThreadPoolExecutor(1) as reader:
        reader.submit(read).result()
        writer.submit(write).result()
        value = reader.submit(read).result()
    assert gpus.went_wrong(value == 1) != with_unidev


@pytest.mark.gpu
@pytest.mark.parametrize("reader", ["unidev", "from_dlpack", "torch alone"])
def test_torch_memory_in_use_on_a_default_stream_is_not_given_to_another_thread(reader):
    """torch's allocator knows a stream by its handle, which is the same for every thread's default stream."""
    import torch

    if reader != "unidev" and torch.cuda.get_allocator_backend() != "native":
        pytest.skip("CUDA's pool tells the threads apart, so the control comes out right")
    gpus = Real()
    view_of = {"unidev": lambda x: ud.to(x, "cupy"), "from_dlpack": gpus.cupy.from_dlpack, "torch alone": lambda x: x}

    def read():
        gpus.use(gpus.default_stream())
        x = torch.ones(8, device="cuda")
        gpus.races.drain()
        with gpus.cupy.cuda.Stream.null if reader == "from_dlpack" else contextlib.nullcontext():
            view = view_of[reader](x)  # torch exports to no per-thread stream.
        gpus.use(gpus.default_stream())
        gpus.races.drain()
        gpus.stall(100)
        return view + 0

    def allocate():
        gpus.use(gpus.default_stream())
        return [torch.full((8,), 2.0, device="cuda") for _ in range(64)]

    def attempt():
        result = one.submit(read).result()
        another.submit(allocate).result()
        gpus.races.drain()
        return result.tolist() == [1] * 8

    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as another:
        assert all(gpus.races.outcomes(attempt)) == (reader == "unidev")


@pytest.mark.gpu
def test_torch_on_the_default_streams_of_two_threads_at_once_is_refused():
    script = """if True:
        import concurrent.futures, torch, unidev

        def work():
            torch.cuda.set_stream(torch.cuda.get_stream_from_external(2, 0))
            unidev.asarray(torch.ones(8, device="cuda")) + 1

        for _ in range(2):  # The first of these threads has ended when the third begins.
            with concurrent.futures.ThreadPoolExecutor(1) as one, concurrent.futures.ThreadPoolExecutor(1) as another:
                print(one.submit(work).exception(), "torch.cuda.Stream()" in str(another.submit(work).exception()))
    """
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == ["None", "True"] * 2


def test_the_default_stream_of_a_thread_that_has_ended_is_still_followed(gpus):
    def write(_):
        gpus.use(gpus.default_stream())
        x = ud.asarray(gpus.zeros())
        gpus.stall(100)
        x += 1
        return x

    def read(_):
        gpus.use(gpus.default_stream())
        return first(x + 0), x.stream is ud.Stream(2)

    (x,) = on_threads(write)
    assert on_threads(read) == [(1, False)]


@pytest.mark.parametrize("target", ["cupy", "torch", "jax", "numpy"])
def test_a_thread_that_has_never_used_cuda(gpus, target):
    def produce(_):
        gpus.use(gpus.new_stream())
        x = ud.asarray(gpus.zeros())
        gpus.stall(20)
        x += 1
        return x

    (x,) = on_threads(produce)
    handed = on_threads(lambda _: ud.to(x, target))
    assert on_threads(lambda _: first(handed[0])) == [1]
    on_threads(lambda _: handed.clear())
    on_threads(lambda _: x.synchronize())
    assert on_threads(lambda _: first(ud.to(np.full(8, 3, np.float32), target.replace("jax", "jax:cuda")))) == [3]


@pytest.mark.parametrize("target", ["torch", "jax", "capsule"])
def test_a_loan_that_ends_during_an_exception_does_not_hide_it(gpus, target):
    stream = gpus.new_stream()
    x = ud.asarray(gpus.zeros())

    def lend():
        return x.__dlpack__(stream=ud.Stream(stream).handle) if target == "capsule" else x.to(target, stream=stream)

    with pytest.raises(KeyError, match="mine"):
        [lend(), {}["mine"]]  # The loan is on the interpreter's stack, and goes while the exception is pending.
    x += 1
    assert first(x) == 1


def test_a_loan_that_fails_to_end_does_not_hide_an_exception_either(sim):
    sim.torch.use(sim.driver.new_stream())
    source = sim.cupy.array(np.zeros(8))
    block = sim.driver.memory.block_at(source.ptr)
    with pytest.raises(KeyError, match="mine"):
        [ud.to(source, "torch"), sim.driver.fail("record"), {}["mine"]]
    del source
    assert block.in_use


@pytest.mark.parametrize("collector", ["same thread", "another thread"])
def test_loans_are_collected_inside_every_driver_call(sim, collector):
    """Many of those calls are made under unidev's locks, for the very record that the collected loans are on."""
    x, reads = ud.asarray(sim.cupy.array(np.zeros(8))), []
    sim.cupy.use(sim.driver.new_stream())

    def leave_loans_in_a_cycle():
        with sim.torch.using(sim.driver.new_stream()):
            cycle = [
                ud.to(x, "torch"),
                ud.to(x, "jax", copy=False),
                ud.to(sim.jax.array(np.zeros(8)), "torch", copy=False),
            ]
            reads.extend(loan + 0 for loan in cycle)
            cycle.append(cycle)

    def collect_at(nth):
        calls = 0

        def hook(name):
            nonlocal calls
            calls += 1
            if calls == nth:
                collected.append(
                    gc.collect(0) if collector == "same thread" else on_threads(lambda _: gc.collect(0))[0]
                )

        return hook

    def use_x(_):
        x[...] += x
        with ud.borrow(x, "torch", write=True) as tensor:
            tensor += 1
        ud.to(x, "jax", copy=False) + 0

    nth, collected = 0, []
    with _collector_off():
        while len(collected) == nth:
            nth += 1
            x[...] = 0
            leave_loans_in_a_cycle()
            sim.driver.hooks[:] = [collect_at(nth)]
            on_threads(use_x)
            sim.driver.hooks.clear()
            assert first(x) == 1
            gc.collect(0)
    assert nth > 20
    assert all(collected)


@contextlib.contextmanager
def _collector_off():
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def test_a_write_follows_a_reader_that_many_others_overtook(sim):
    """One thread is paused between its ordering and its kernel, while more streams read than a record remembers."""
    x, sums = ud.asarray(sim.cupy.array(np.ones(8))), []

    def read(_):
        sim.cupy.use(sim.driver.new_stream())
        sums.append(x + x)

    def overtake(name):
        if name == "launch":
            sim.driver.hooks.clear()
            on_threads(read, 40)

    sim.driver.hooks.append(overtake)
    on_threads(read)
    x += 1
    assert [first(each) for each in sums] == [2] * 41


def test_a_write_is_not_upset_by_an_array_that_another_thread_donates(sim):
    """Ending a share looks through all of JAX's arrays for its aliases."""
    x, unrelated = ud.asarray(sim.cupy.array(np.zeros(8))), sim.jax.array(np.zeros(8))
    imported, is_deleted = sim.jax.from_dlpack(x), unrelated.is_deleted

    def donated_just_now():
        was_deleted = is_deleted()
        on_threads(lambda _: unrelated.delete())
        return was_deleted

    unrelated.is_deleted = donated_just_now
    x += 1
    assert imported.is_deleted()
    assert is_deleted()


def test_eight_random_programs_at_once(sim):
    def work(number):
        for seed in range(number * 10, number * 10 + 10):
            program = Program(SimulatedMachine(sim), gpus=2)
            with program.scopes:
                for step, choices in random_steps(seed):
                    program.run(step, choices)
                program.end()

    on_threads(work, THREADS)
    sim.check_all_released()


def test_staged_uploads_from_eight_threads(sim, monkeypatch):
    treat_transfers_as_large(monkeypatch, threads=3)

    def work(number):
        sim.cupy.use(sim.driver.stream(2))
        return ud.to(ud.to(np.arange(64, dtype=np.float32) + number, "cupy"), "numpy").tolist()

    assert on_threads(work, THREADS) == [[*range(number, number + 64)] for number in range(THREADS)]
