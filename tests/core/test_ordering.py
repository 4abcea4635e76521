"""Order, lifetime and no waiting, one example at a time, on the simulated GPUs.

The fixture fails a test in which two conflicting accesses are unordered or memory is freed early, so most tests
here are just the program and its value. The controls show that it does so when unidev is left out.
"""

import concurrent.futures
import gc
import sys

import numpy as np
import pytest

import unidev as ud
from tests.support.simulated import simulation, treat_transfers_as_large
from unidev._array import mpi
from unidev._bridge import buffers
from unidev._core.errors import CudaError

ONES = [1.0] * 8


@pytest.fixture
def sim():
    with simulation() as running:
        yield running


def on_side_streams(sim):
    """Give CuPy and torch a non-blocking stream each."""
    streams = sim.driver.new_stream(name="CuPy's stream"), sim.driver.new_stream(name="torch's stream")
    sim.cupy.use(streams[0])
    sim.torch.use(streams[1])
    return streams


def values(array):
    return (ud.to(array, "numpy") if isinstance(array, ud.UniArray) else array.get()).tolist()


def every(value):
    return [value] * 8


class TestControls:
    def test_from_dlpack_misses_a_write_on_a_stream_that_was_left(self, sim):
        with sim.cupy.using(sim.driver.new_stream()):
            source = sim.cupy.array(ONES)
        sim.torch.from_dlpack(source).get()
        assert "race" in sim.take_faults()[0]

    def test_from_dlpack_lets_a_write_overtake_a_read(self, sim):
        on_side_streams(sim)
        source = sim.cupy.array(ONES)
        view = sim.torch.from_dlpack(source)
        view + 0
        source += 1
        view.get()
        assert "race" in sim.take_faults()[0]

    def test_from_dlpack_lets_memory_be_reused_under_a_read(self, sim):
        on_side_streams(sim)
        sim.torch.from_dlpack(sim.cupy.array(ONES)) + 0
        assert "freed early" in sim.take_faults()[0]


class TestOrder:
    def test_read_after_a_write_on_a_stream_that_was_left(self, sim):
        for source in (sim.cupy, sim.torch):
            for target in sim.frameworks:
                with source.using(sim.driver.new_stream()):
                    x = ud.asarray(source.array(ONES))
                assert values(ud.to(x, target)) == ONES

    def test_write_after_read(self, sim):
        for target in ("torch", "jax"):
            on_side_streams(sim)
            x = ud.asarray(sim.cupy.array(ONES))
            before = ud.to(x, target, copy=False) + 0
            x += 1
            assert (values(before), values(x)) == (ONES, every(2))

    def test_write_after_a_loan_that_wrote_and_was_dropped(self, sim):
        on_side_streams(sim)
        x = ud.asarray(sim.cupy.array(ONES))
        tensor = ud.to(x, "torch")
        tensor += 1
        del tensor
        assert values(x + x) == every(4)

    def test_an_open_loan_follows_later_writes(self, sim):
        on_side_streams(sim)
        x = ud.asarray(sim.cupy.array(ONES))
        tensor = ud.to(x, "torch")
        x[4:] = 5
        assert values(tensor) == [1, 1, 1, 1, 5, 5, 5, 5]

    def test_the_owner_follows_a_borrow(self, sim):
        on_side_streams(sim)
        own = sim.cupy.array(ONES)
        with ud.borrow(own, "torch", write=True) as tensor:
            tensor += 1
        assert values(own) == every(2)

    def test_an_open_loan_follows_a_borrow(self, sim):
        on_side_streams(sim)
        own = sim.cupy.array(ONES)
        tensor = ud.to(own, "torch")
        with ud.borrow(own, "cupy", write=True) as borrowed:
            borrowed += 1
        assert values(tensor) == every(2)

    def test_an_open_loan_follows_a_mixed_operation(self, sim):
        on_side_streams(sim)
        x, other = ud.asarray(sim.cupy.array(ONES)), sim.torch.array(ONES)
        native = x.native
        total = x + other
        native += 1
        assert values(total) == every(2)

    def test_the_owner_of_a_bare_operand_follows_the_operation(self, sim):
        on_side_streams(sim)
        own = sim.cupy.array(ONES)
        total = ud.asarray(sim.torch.array(ONES)) + own
        own += 1
        assert values(total) == every(2)

    def test_the_owner_follows_a_snapshot_on_another_stream(self, sim):
        on_side_streams(sim)
        own = sim.cupy.array(ONES)
        x = ud.asarray(own)
        with sim.cupy.using(sim.driver.new_stream()):
            snapshot = ud.asarray(x, copy=True)
        own += 1
        assert values(snapshot) == ONES

    def test_the_owner_follows_a_snapshot_of_a_view_that_its_framework_cannot_hold(self, sim):
        on_side_streams(sim)
        own = sim.torch.array(ONES)
        backwards = ud.asarray(own)[::-1]
        with sim.torch.using(sim.driver.new_stream()):
            snapshot = ud.asarray(backwards, copy=True)
        own += 1
        assert values(snapshot) == ONES

    def test_handing_a_loan_over_again_orders_it_both_ways(self, sim):
        on_side_streams(sim)
        own = sim.cupy.array(ONES)
        first, second = ud.to(own, "torch"), ud.to(own, "torch", stream=(side := sim.driver.new_stream()))
        with sim.torch.using(side):
            second += 1
        assert ud.to(first, "torch") is first
        assert values(first) == every(2)

    def test_a_hand_over_follows_the_current_stream_as_from_dlpack_does(self, sim):
        _, torch_stream = on_side_streams(sim)
        tensor = ud.to(sim.cupy.array(ONES), "torch")
        ud.asarray(tensor).synchronize()
        with sim.torch.using(sim.driver.new_stream()):
            tensor += 1
            assert ud.to(tensor, "torch", stream=torch_stream) is tensor
        assert values(tensor) == every(2)

    def test_an_array_that_has_moved_to_another_stream_is_followed_there(self, sim):
        own = sim.cupy.array(ONES)
        ud.asarray(own).synchronize()
        on_side_streams(sim)
        own += 1
        assert values(ud.to(own, "torch")) == every(2)

    def test_an_open_loan_follows_a_body_that_runs_on_another_framework(self, sim):
        on_side_streams(sim)
        x, side = ud.asarray(sim.cupy.array(ONES)), sim.driver.new_stream()
        native = ud.to(x, "cupy", stream=side)
        result = ud.runs_on("torch")(lambda tensor: tensor + 0)(x)
        with sim.cupy.using(side):
            native += 1
        assert values(result) == ONES

    def test_a_write_follows_more_readers_than_a_buffer_remembers(self, sim):
        x, sums = ud.asarray(sim.cupy.array(ONES)), []
        for _ in range(40):
            with sim.cupy.using(sim.driver.new_stream()):
                sums.append(x + x)
        x += 1
        assert [values(each) for each in sums] == [every(2)] * 40

    def test_a_tensor_that_needs_a_gradient_is_ordered_without_a_view(self, sim):
        tensor, side = sim.torch.array(ONES), sim.driver.new_stream()
        tensor.requires_grad = True
        assert ud.to(tensor, "torch", stream=side) is tensor
        with sim.torch.using(side):
            result = tensor + 0
            del tensor
            assert values(result) == ONES

    def test_the_host_follows_a_stream_that_wrote_pinned_memory(self, sim):
        host, side = sim.pinned(every(0)), sim.driver.new_stream()
        with sim.cupy.using(side):
            source = sim.cupy.array(ONES)
        sim.driver.copy(host.ctypes.data, source.ptr, host.nbytes, side.handle, 0)
        assert host.tolist() == every(0)
        assert values(ud.asarray(host, stream=side)) == ONES

    def test_a_small_result_in_pinned_memory_is_read_before_its_step_ends(self, sim):
        result, out = sim.pinned(ONES), sim.cupy.array(every(0))
        buffers._store(result, out.described(), ud.asarray(out).stream)
        result[...] = 2
        assert values(out) == ONES

    def test_the_stream_of_an_array_follows_an_unknown_consumer_that_wrote_it(self, sim):
        own = sim.cupy.array(ONES)
        x = ud.asarray(own)
        theirs = sim.driver.new_stream()
        capsule = x.__dlpack__(stream=theirs.handle, max_version=(1, 0))
        sim.driver.memory.touch(theirs, "a write by the consumer", writes=[own.extent])
        del capsule
        with sim.cupy.using(sim.driver.stream(x.stream.handle)):
            assert values(own) == ONES

    def test_a_consumer_that_ignores_the_stream_of_the_interface(self, sim):
        on_side_streams(sim)
        x = ud.asarray(sim.cupy.array(ONES))
        assert x.__cuda_array_interface__["stream"] == sim.cupy.current().handle
        sim.driver.memory.touch(sim.torch.current(), "a read by pointer", [x._native.extent])
        sim.driver.block_until(sim.torch.current().clock)

    def test_a_thread_reads_after_another_threads_default_stream(self, sim):
        def write():
            sim.cupy.use(sim.driver.stream(2))
            x[...] = 2

        x = ud.asarray(sim.cupy.array(ONES))
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            pool.submit(write).result()
            with sim.cupy.using(sim.driver.stream(x.stream.handle)):
                assert values(x._native) == every(2)

    def test_a_copy_to_another_gpu(self, sim):
        for target in sim.frameworks:
            on_side_streams(sim)
            x = ud.asarray(sim.cupy.array(ONES))
            copy = ud.to(x, f"{target}:cuda:1")
            x += 1
            assert (copy.ordinal, values(copy)) == (1, ONES)


class TestJax:
    def test_a_copy_that_jax_was_given_is_read_before_it_is_donated(self, sim):
        on_side_streams(sim)
        given = ud.to(sim.cupy.array(ONES), "jax")
        snapshot = ud.to(given, "torch")
        sim.jax.compute(np.add, given, 1, donate=True)
        assert values(snapshot) == ONES

    def test_a_write_follows_a_move_of_shared_memory(self, sim):
        x = ud.asarray(sim.cupy.array(ONES))
        moved = ud.to(ud.to(x, "jax", copy=False), "jax:cuda:1")
        x += 1
        assert values(moved) == ONES

    def test_a_wrapper_keeps_its_value_when_another_share_has_come_and_gone(self, sim):
        x = ud.asarray(sim.cupy.array(ONES))
        imported = sim.jax.from_dlpack(x)
        ud.to(x, "jax", copy=False)
        wrapper = ud.asarray(imported)
        x += 1
        assert values(wrapper) == ONES

    def test_jax_follows_the_stream_that_filled_its_array(self, sim):
        result, side = sim.jax.array(every(0)).block_until_ready(), sim.driver.new_stream()
        with sim.cupy.using(side):
            sim.cupy.from_dlpack(result)[...] = 1
        assert values(ud.asarray(result, stream=side).native + 0) == ONES

    def test_a_view_of_a_view_follows_an_upload(self, sim):
        first, second = sim.driver.new_stream(), sim.driver.new_stream()
        uploaded = ud.to(np.ones(8, np.float32), "jax")
        ud.asarray(uploaded, stream=sim.driver.new_stream())
        view = ud.to(ud.to(uploaded, "torch", copy=False, stream=first), "cupy", copy=False, stream=second)
        with sim.cupy.using(second):
            assert values(view) == ONES

    def test_a_new_value_follows_all_that_wrote_it_inside_the_borrow(self, sim):
        on_side_streams(sim)
        x = ud.asarray(sim.jax.array(ONES))
        with ud.borrow(x, "cupy", write=True) as borrowed:
            tensor = ud.to(borrowed, "torch")
            tensor += 1
        assert values(x.native) == every(2)

    def test_an_array_is_borrowed_and_then_donated_in_a_loop(self, sim):
        on_side_streams(sim)
        state, seen = sim.jax.array(ONES), []
        for _ in range(3):
            with ud.borrow(state, "cupy") as borrowed:
                seen.append(borrowed + 0)
            state = sim.jax.compute(np.add, state, 1, donate=True)
        assert [values(each) for each in seen] == [every(1), every(2), every(3)]


@pytest.mark.parametrize("target", ["torch", "torch:cuda"])
def test_each_upload_goes_to_the_gpu_that_is_current_then(sim, target):
    for ordinal in (0, 1, 0):
        sim.torch.current_gpu = lambda ordinal=ordinal: ordinal
        assert ud.to(np.ones(8, np.float32), target).ordinal == ordinal
        assert ud.to(np.ones(8, np.float32), "torch:cuda:1").ordinal == 1


class TestLifetime:
    def test_memory_that_a_tensor_has_left_outlives_a_read_on_another_stream(self, sim):
        tensor = sim.torch.array([1, 1])
        u = ud.asarray(tensor)
        with sim.torch.using(sim.driver.new_stream()):
            doubled = u + u
        tensor.set_(sim.torch.array([2, 2]))
        sim.torch.array([3, 3])
        assert doubled.native.get().tolist() == [2, 2]

    def test_memory_is_held_until_the_reader_has_run_and_no_longer(self, sim):
        _, torch_stream = on_side_streams(sim)
        other = ud.asarray(sim.cupy.array(ONES))
        releases = [
            lambda: ud.to(other, "cupy"),
            lambda: ud.borrow(other, "cupy").__enter__(),
            lambda: other.__dlpack__(stream=-1),
            lambda: ud.asarray(np.zeros(1)).synchronize(),
        ]
        for release in releases:
            source = sim.cupy.array(ONES)
            block = sim.driver.memory.block_at(source.ptr)
            result = ud.to(source, "torch") + 0
            del source
            release()
            assert block.in_use
            sim.driver.finish(torch_stream)
            release()
            assert not block.in_use
            assert values(result) == ONES

    def test_a_view_of_a_loan_keeps_the_loan_open(self, sim):
        on_side_streams(sim)
        half = ud.to(sim.cupy.array(range(8)), "torch")[4:]
        sim.driver.finish()
        ud.to(sim.cupy.array(ONES), "torch")
        assert values(half) == [4, 5, 6, 7]

    def test_jax_takes_its_memory_back_after_the_reader_with_no_hold(self, sim):
        on_side_streams(sim)
        source = sim.jax.array(ONES)
        block = sim.driver.memory.block_at(source.ptr)
        result = ud.to(source, "torch", copy=False) + 0
        del source
        assert not block.in_use
        assert values(result) == ONES

    def test_a_loan_that_ends_during_a_capture_is_held_for_the_work_before_it(self, sim):
        _, torch_stream = on_side_streams(sim)
        for source in (sim.cupy, sim.jax):
            tensor = ud.to(source.array(ONES), "torch", copy=False, stream=torch_stream)
            block, result = sim.driver.memory.block_at(tensor.ptr), tensor + 0
            torch_stream.capturing = True
            del tensor
            ud.to(np.zeros(1), "numpy")
            torch_stream.capturing = False
            ud.to(np.zeros(1), "numpy")
            assert block.in_use
            assert values(result) == ONES
            ud.to(np.zeros(1), "numpy")
            assert not block.in_use

    def test_held_memory_is_waited_for_when_memory_runs_out(self, sim):
        on_side_streams(sim)
        x = ud.asarray(sim.cupy.array(ONES))
        result = ud.to(sim.cupy.array(ONES), "torch") + 0
        sim.driver.memory.capacity = sim.driver.memory.nbytes_in_use
        assert values(ud.to(x, "cupy", copy=True)) == values(result) == ONES

    def test_a_failed_upload_keeps_its_pinned_memory_until_the_gpu_has_read_it(self, sim):
        with pytest.MonkeyPatch.context() as patch:
            treat_transfers_as_large(patch)
            sim.driver.fail("copy", nth=2)
            with pytest.raises(CudaError):
                ud.to(np.ones(8, np.float32), "cupy")
            gc.collect()
            assert values(ud.to(np.full(8, 2, np.float32), "cupy")) == every(2)

    def test_a_failed_copy_between_gpus_keeps_its_result_until_it_is_written(self, sim):
        source = sim.cupy.array(ONES)
        sim.driver.fail("wait", nth=2)
        with pytest.raises(CudaError):
            ud.to(source, "cupy:cuda:1")
        assert values(ud.to(source, "cupy:cuda:1")) == ONES


class TestNoWaiting:
    def test_the_host_does_not_wait_between_frameworks(self, sim):
        on_side_streams(sim)
        for source in sim.frameworks.values():
            for target in sim.frameworks:
                x = ud.asarray(source.array(ONES))
                ud.to(x, target, copy=False) + 0
                ud.to(x, f"{target}:cuda:1", copy=True)
                x += x
                with ud.borrow(x, target, write=target != "jax") as borrowed:
                    borrowed + 0
        assert sim.driver.calls["wait"]
        assert sim.driver.host_waits == 0

    def test_one_stream_needs_no_event(self, sim):
        stream = sim.driver.new_stream()
        sim.cupy.use(stream)
        sim.torch.use(stream)
        x = ud.asarray(sim.cupy.array(ONES))
        x += ud.to(x, "torch")
        with ud.borrow(x, "torch", write=True) as tensor:
            tensor += 1
        assert values(x) == every(3)
        assert sim.driver.calls["record"] == 0

    def test_events_are_reused(self, sim):
        on_side_streams(sim)
        x = ud.asarray(sim.cupy.array(ONES))
        for _ in range(100):
            ud.to(x, "torch") + 0
            x += 1
            sim.driver.finish()
        assert sim.driver.calls["record"] >= 200
        assert sim.driver.calls["create_event"] <= 3

    def test_a_busy_stream_is_seldom_asked_and_needs_no_event_once_it_is_idle(self, sim):
        on_side_streams(sim)
        arrays = [sim.cupy.array(ONES) for _ in range(96)]
        shares = [ud.to(array, "jax", copy=False) for array in arrays[:32]]
        assert sim.driver.calls["is_idle"] == 2
        sim.driver.finish()
        shares += [ud.to(array, "jax", copy=False) for array in arrays[32:64]]
        events = sim.driver.calls["record"]
        shares += [ud.to(array, "jax", copy=False) for array in arrays[64:]]
        assert sim.driver.calls["record"] == events
        assert [values(share) for share in shares] == [ONES] * 96

    def test_a_view_is_dropped_during_a_capture_on_a_blocking_stream(self, sim):
        with sim.cupy.using(sim.driver.new_stream()):
            view = ud.to(sim.cupy.array(ONES), "torch")
        view + 0
        captured = sim.driver.new_stream()
        captured.blocking = captured.capturing = True
        del view
        captured.capturing = False
        sim.check_all_released()

    def test_nothing_breaks_a_graph_capture(self, sim):
        on_side_streams(sim)
        x, capture = ud.asarray(sim.cupy.array(ONES)), sim.driver.new_stream()
        ud.to(sim.cupy.array(ONES), "torch") + 0
        capture.capturing = True
        with sim.cupy.using(capture), sim.torch.using(capture):
            x += ud.to(x, "torch") + 0
        capture.capturing = False
        assert values(x) == ONES


class TestHostWaits:
    """Where no stream can be made to wait."""

    def test_mpi_gets_memory_whose_work_has_finished(self, sim):
        sim.cupy.use(sim.driver.new_stream())
        x, reader = sim.cupy.array([1, 2]), sim.driver.new_stream()
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "mpi4py.MPI", None)
            patch.setattr(mpi, "_lacks_cuda", lambda module: False)
            capsule = mpi.capsule_for(ud.asarray(x), (1, 0))
        sim.driver.memory.touch(reader, "MPI", [x.extent], [])
        sim.driver.synchronize(reader.handle, 0)
        del capsule

    def test_a_retry_waits_for_the_pools_freed_blocks(self, sim):
        x, waits = ud.asarray(sim.cupy.array([1, 2])), sim.driver.host_waits
        sim.driver.pools[0] = 0, 4096
        sim.driver.fail("allocate", error=MemoryError())
        x + x
        assert sim.driver.host_waits == waits + 1
