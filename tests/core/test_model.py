"""Random programs over the public API: on the simulated GPUs under vector clocks, and on a real one."""

import contextlib
import inspect

import hypothesis
import jax
import numpy as np
import pytest
import torch
from hypothesis import stateful, strategies

import unidev as ud
from tests.bridge.test_ordering import TestBridge as BridgeExamples
from tests.core import test_ordering
from tests.exchange import test_tree_ordering
from tests.support.model import mutants, steps
from tests.support.model.on_simulation import run_seed, simulated_program
from tests.support.model.program import MUTABLE
from tests.support.simulated import simulation
from tests.support.simulated.driver import SimulatedDriver
from unidev._array import mpi
from unidev._core import runtime

CHOICES = strategies.binary(min_size=steps.CHOICES, max_size=steps.CHOICES)


class Programs(stateful.RuleBasedStateMachine):
    """The program checks itself after each step, and again when it ends."""

    def __init__(self):
        super().__init__()
        self.scope = contextlib.ExitStack()

    @stateful.initialize(
        small_limits=strategies.booleans(),
        public_routes=strategies.booleans(),
        source=strategies.sampled_from(steps.SOURCES),
        choices=strategies.tuples(CHOICES, CHOICES, CHOICES, CHOICES),
    )
    def start(self, small_limits, public_routes, source, choices):
        self.program = self.scope.enter_context(simulated_program(small_limits, public_routes))
        for step, each in zip(steps.opening(source), choices, strict=True):
            self.run(step, each)

    def run(self, step, choices):
        try:
            self.program.run(step, choices)
        except Exception:
            with self.scope:
                raise

    def teardown(self):
        self.scope.close()


def _rule(step):
    def rule(self, choices):
        self.run(step, choices)

    rule.__name__ = step.__name__
    return stateful.rule(choices=CHOICES)(rule)


for _step in steps.WEIGHTS:
    setattr(Programs, _step.__name__, _rule(_step))


def test_the_state_machine():
    stateful.run_state_machine_as_test(Programs, settings=hypothesis.settings(max_examples=150, stateful_step_count=40))


def test_the_state_machine_finds_a_race_when_no_stream_waits(monkeypatch):
    monkeypatch.setattr(SimulatedDriver, "wait", lambda *_: None)
    settings = hypothesis.settings(phases=[hypothesis.Phase.generate], report_multiple_bugs=False)
    with pytest.raises(AssertionError, match=r"race|freed early"):
        stateful.run_state_machine_as_test(Programs, settings=settings)


def test_a_thousand_seeded_programs():
    for seed in range(1000):
        run_seed(seed)


@pytest.mark.parametrize("stream", [0, 1, 2], ids=["legacy", "per-thread", "non-blocking"])
def test_programs_on_one_stream_record_no_event(stream):
    # A stranger's allocator may reuse memory on any stream, and an upload's source is held until it has been read.
    strangers = steps.wrap_stranger, steps.upload, steps.on_second_thread
    for seed in range(60):
        with simulated_program(frameworks=MUTABLE, gpus=1, streams=[stream]) as program:
            calls = program.machine.driver.calls
            for step, choices in steps.random_steps(seed):
                if step not in strangers:
                    program.run(step, choices)
        assert calls["record"] == 0, "\n".join(program.lines)


def test_a_snapshot_of_shared_host_memory_is_taken_at_the_call():
    """The one wait that concerns the host alone, so it is tried on the real JAX."""
    memory = np.ones(32, np.float32)
    aligned = memory[-memory.ctypes.data % 64 // 4 :]
    shared, square = ud.to(aligned[:16], "jax:cpu", copy=False), ud.to(np.zeros((600, 600), np.float32), "jax:cpu")
    for _ in range(3):
        busy = _slowly(square)
        assert ud.to(shared, "jax", copy=True).is_ready()
        busy.block_until_ready()


def test_autograd_hears_of_a_write_borrow_when_it_ends_too():
    memory, weight = np.ones(2), torch.ones(2, dtype=torch.float64, requires_grad=True)
    with ud.borrow(memory, "numpy", write=True):
        saved = ud.to(memory, "torch")
        loss, version = (saved * weight).sum(), saved._version
    assert saved._version > version
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_autograd_hears_of_an_export_to_mpi():
    saved = torch.ones(2)
    mpi.capsule_for(ud.asarray(saved), (1, 0))
    assert saved._version


_slowly = jax.jit(lambda square: jax.lax.fori_loop(0, 10, lambda _, power: power @ square, square))


def _run_examples():
    groups = [test_ordering.TestOrder, test_ordering.TestJax, test_ordering.TestLifetime, BridgeExamples]
    groups += [test_tree_ordering.TestTrees, test_tree_ordering.TestNonBlocking, test_ordering.TestHostWaits]
    for group in groups:
        for _, example in inspect.getmembers(group(), inspect.ismethod):
            with simulation() as sim:
                example(sim)


@pytest.mark.parametrize("site", mutants.sites(), ids=str)
def test_removing_a_wait_or_a_hold_is_caught(site):
    """If this fails, either the statement is redundant, or it needs an example or a step that depends on it."""

    def check():
        _run_examples()
        test_autograd_hears_of_a_write_borrow_when_it_ends_too()
        test_autograd_hears_of_an_export_to_mpi()
        for seed in range(100):
            run_seed(seed)
        test_a_snapshot_of_shared_host_memory_is_taken_at_the_call()
        for seed in range(100, 1000):
            run_seed(seed)

    with mutants.removed(site), pytest.raises((AssertionError, MemoryError)):
        check()


def test_the_waits_and_holds_are_found():
    found = mutants.sites()
    assert len(found) >= mutants.FEWEST_SITES
    assert {site.module.split(".")[1] for site in found} == {"_array", "_backends", "_bridge", "_core", "_exchange"}


def test_the_checks_pass_with_a_function_recompiled_whole():
    """Otherwise every removal would count as caught."""
    with contextlib.ExitStack() as stack:
        for site in mutants.sites():
            stack.enter_context(mutants.removed(site._replace(statement=site.function)))
        _run_examples()
        for seed in range(100):
            run_seed(seed)


@pytest.mark.gpu
@pytest.mark.parametrize("first", range(0, 2000, 100))
def test_a_hundred_programs_on_the_gpu(first):
    from tests.support.model import on_gpu

    for seed in range(first, first + 100):
        on_gpu.run_seed(seed)


@pytest.mark.gpu
def test_programs_on_the_gpu_go_wrong_when_no_stream_waits(monkeypatch):
    from tests.support.model import on_gpu

    def run_programs():
        for seed in range(200):
            on_gpu.run_seed(seed)

    monkeypatch.setattr(runtime.current.driver, "wait", lambda *_: None)
    with pytest.raises(AssertionError, match="wrong value"):
        run_programs()
