"""`to` never lets a plain write change an immutable array, and shares wherever that cannot happen."""

import sys
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, make, param, pointer
from tests.support.producers import COPIED, CPU, DLPackOnly, OldDLPackOnly, dlpack_only
from tests.support.programs import run_program

MUTABLE = [param("torch:cpu"), param("torch:cuda:0"), param("cupy:cuda:0")]
ONES = np.ones(64, np.float32)


def jax_beside(device):
    return "jax:cuda:0" if "cuda" in device else "jax:cpu"


@pytest.mark.parametrize("mutable", MUTABLE)
class TestBetweenJaxAndAMutableFramework:
    def test_a_write_to_the_result_leaves_the_jax_array(self, mutable):
        original = make(ONES, jax_beside(mutable))
        wrapped = ud.asarray(original)
        for source in (original, wrapped, wrapped.to_device(mutable), ud.to(original, mutable, copy=False)):
            assert "could write" in ud.explain(source, mutable).reason
            result = ud.to(source, mutable)
            result += 1
            ud.asarray(result)[0] = 2
            assert_same(result, ONES + 1)
        assert_same(original + 0, ONES)

    def test_no_write_to_the_source_reaches_the_result(self, mutable):
        original = make(ONES, mutable)
        sources = original, ud.asarray(original), ud.to_device(original, "jax"), ud.to(original, "jax", copy=False)
        assert all("owner can write" in ud.explain(source, "jax").reason for source in sources)
        results = [ud.to(source, "jax") for source in sources]
        original += 1
        ud.asarray(original)[...] = 5
        for result in results:
            assert_same(result + 0, ONES)

    def test_donating_the_result_leaves_the_source(self, mutable):
        original = make(ONES, mutable)
        assert_same(jax.jit(lambda x: x + 1, donate_argnums=0)(ud.to(original, "jax")), ONES + 1)
        assert_same(original, ONES)

    def test_the_owner_decides_and_a_copy_is_its_targets_own(self, mutable):
        original = make(ONES, jax_beside(mutable))
        assert pointer(ud.to(ud.to(original, mutable, copy=False), "jax")) == pointer(original)
        in_jax, in_mutable = ud.to(make(ONES, mutable), "jax"), ud.to(original, mutable)
        assert ud.to(in_jax, "jax") is in_jax
        assert ud.to(in_mutable, mutable) is in_mutable
        assert (ud.explain(in_jax, mutable).action, ud.explain(in_mutable, "jax").action) == ("copy", "copy")

    def test_what_unidev_watches_and_requests_for_the_memory_itself_share(self, mutable):
        for source, target in ((mutable, "jax"), (jax_beside(mutable), mutable)):
            x = make(ONES, source)
            with ud.borrow(x, target) as view:
                assert pointer(view) == pointer(x)
            wrapped = ud.asarray(x, device=target)
            assert wrapped.ptr == pointer(wrapped.native) == pointer(ud.to(x, target, copy=False)) == pointer(x)

    def test_a_temporary_changes_owner_with_no_copy_and_a_named_result_keeps_its_value(self, mutable):
        if (lambda x: sys.getrefcount(x))(object()) > 2:
            pytest.skip("a failed torch.compile has left its frame hook, under which a caller keeps its temporaries")
        for source, target in ((mutable, "jax"), (jax_beside(mutable), mutable)):
            x = ud.asarray(make(ONES, source))
            with ud.trace() as trace:
                given = ud.to(x + 1, target)
            assert trace.totals["copy"].events == 0
            assert ud.to(given, target) is given
            named = x + 1
            result = ud.to(named, target)
            assert pointer(result) != named.ptr
            if target != "jax":
                given += 1
                result += 1
            assert_same(named.native, ONES + 1)
            assert_same(x.native, ONES)

    def test_a_function_that_gives_its_operand_back_makes_no_temporary(self, mutable):
        original = make(ONES, jax_beside(mutable))
        result = ud.to(ud.concat([ud.asarray(original)]), mutable)
        result += 1
        assert_same(original + 0, ONES)


def test_a_tensor_of_a_read_only_memory_map_can_be_written(tmp_path):
    ONES.tofile(tmp_path / "ones")
    mapped = np.memmap(tmp_path / "ones", np.float32, "r")
    assert_same(ud.to(mapped, "torch").add_(1), ONES + 1)
    assert_same(np.asarray(mapped), ONES)


def test_jax_goes_to_numpy_read_only_with_no_copy():
    x = make(ONES, "jax:cpu")
    view = ud.to(x, "numpy")
    assert (pointer(view), view.flags.writeable) == (pointer(x), False)


@pytest.mark.gpu
def test_a_host_batch_does_not_draw_a_computation_off_the_gpu():
    weights, step = jnp.ones(64), jax.jit(lambda w, x: w * x)
    tensor = torch.ones(64)
    for batch in (ud.to(ONES, "jax"), ud.to({"x": ONES}, "jax")["x"], ud.to(tensor, "jax", copy=False)):
        assert batch.device.platform == "cpu"
        assert step(weights, batch).device.platform == "gpu"
        doubled = ud.asarray(batch) + ud.asarray(batch)
        assert (doubled.device, doubled.native.device.platform) == ("jax:cpu", "cpu")
    with ud.borrow(tensor, "jax") as batch:
        assert step(weights, batch).device.platform == "gpu"
    assert batch.is_deleted()
    assert step(weights, ud.to(ONES, "jax:cpu")).device.platform == "cpu"


class Forwarding:
    def __init__(self, array):
        self.array = array

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class TestProducers:
    def test_a_legacy_capsule_is_read_only(self, device):
        original = make(ONES, jax_beside(device))
        for source in (Forwarding(original), original.__dlpack__()):
            with pytest.raises(ud.ReadOnlyError):
                ud.from_dlpack(source)[...] = 7
        assert_same(original + 0, ONES)
        assert ud.asarray(dlpack_only(ONES.copy(), OldDLPackOnly)).readonly

    def test_one_that_can_only_copy_is_not_taken_for_its_memory(self):
        class Refusing(DLPackOnly):
            def __dlpack__(self, *, copy=None, **options):
                if copy is False:
                    raise BufferError("it lives on disk")
                return super().__dlpack__(**options)

        for producer in (dlpack_only(ONES.copy(), flags=COPIED), dlpack_only(ONES.copy(), Refusing)):
            assert_same(ud.to(producer, "torch"), ONES)
            assert ud.explain(producer, "torch").action == "copy"
            with pytest.raises(ud.CopyNeededError):
                ud.to(producer, "torch", copy=False)
            with pytest.raises(ud.CopyNeededError), ud.borrow(producer, "numpy", write=True):
                pass

    def test_one_on_an_unknown_device_is_asked_to_move_its_array(self):
        class Elsewhere(DLPackOnly):
            def __dlpack_device__(self):
                return 10, 0

            def __dlpack__(self, *, dl_device=None, **options):
                assert dl_device == (CPU, 0)
                return super().__dlpack__(**options)

        for target in ("numpy", "torch", "jax:cpu"):
            assert_same(ud.from_dlpack(dlpack_only(ONES, Elsewhere), device=target).native, ONES)

    @pytest.mark.parametrize("dtype", ["Int64", "UInt8", "Float32", "boolean", "int64[pyarrow]"])
    def test_pandas_loses_no_missing_value(self, dtype):
        column = pd.Series([1, None], dtype=dtype)
        for holder in (column, column.array, column.to_frame(), pd.Index(column)):
            with pytest.raises(ud.UnsupportedTypeError, match="missing"):
                ud.asarray(holder)
        assert ud.to(column[:1], "numpy").tolist() == [1]

    @pytest.mark.gpu
    def test_a_snapshot_is_not_overtaken_by_a_stream_that_the_producer_never_names(self):
        from tests.support import races

        producer, consumer = races.Lane("cupy"), races.Lane("cupy")

        def attempt(snapshot):
            x = make(ONES, "cupy:cuda:0")
            with consumer.current():
                consumer.stall()
                seen = snapshot(dlpack_only(x, stream=producer.stream))
            with producer.current():
                x[...] = -1
            races.drain()
            return bool((seen == 1).all())

        assert all(races.outcomes(lambda: attempt(lambda x: ud.to(x, "cupy", copy=True))))
        assert not all(races.outcomes(lambda: attempt(lambda x: races.cupy.from_dlpack(x).copy())))


class TestConsumers:
    @pytest.mark.parametrize("source", [param("numpy"), param("cupy:cuda:0")])
    def test_a_class_that_forwards_gets_the_same_guarantees(self, source):
        values = np.arange(64, dtype=np.float32)
        x = ud.asarray(make(values, source))
        assert_same(torch.from_dlpack(Forwarding(x[::-1])), values[::-1])
        assert_same(torch.from_dlpack(x[::-1].__dlpack__()), values[::-1])
        assert_same(jax.dlpack.from_dlpack(Forwarding(x[::2])) + 0, values[::2])
        with pytest.raises(BufferError, match="x64"):
            jax.dlpack.from_dlpack(Forwarding(ud.asarray(make([2**40], source, "int64"))))

    @pytest.mark.parametrize("source", MUTABLE)
    def test_a_write_ends_a_share_that_jax_took_through_such_a_class(self, source):
        x = ud.asarray(make(ONES, source))
        imported = jax.dlpack.from_dlpack(Forwarding(x))
        x += 1
        assert imported.is_deleted()

    @pytest.mark.parametrize("dl_device", [(3, 0), (13, 0), (10, 0), (2, 99), (1, 5)])
    def test_a_device_that_cannot_be_served_is_refused(self, device, dl_device):
        with pytest.raises(BufferError, match="DLPack device type"):
            ud.asarray(make(ONES, device)).__dlpack__(max_version=(1, 0), dl_device=dl_device)

    def test_a_capsule_says_what_the_specification_asks(self):
        from tests.support.producers import managed_tensor

        float8 = ud.asarray(ONES.astype("float8_e4m3fn")).__dlpack__(max_version=(1, 1))
        empty = ud.asarray(ONES[:0]).__dlpack__(max_version=(1, 0))
        assert (managed_tensor(float8).minor >= 1, managed_tensor(empty).tensor.data) == (True, 0)

    def test_a_view_leads_to_no_memory_but_its_own(self):
        view = ud.to(make(ONES.astype("bfloat16"), "jax:cpu"), "numpy")
        while isinstance(view, np.ndarray):
            assert view.nbytes == 128
            with pytest.raises(ValueError, match="WRITEABLE"):
                view.setflags(write=True)
            view = view.base
        with pytest.raises(TypeError):
            memoryview(view)

    @pytest.mark.gpu
    def test_torchs_constructors_follow_a_write_on_a_side_stream(self):
        from tests.support import races

        side = races.Lane("cupy")

        def attempt(wrap):
            with side.current():
                x = wrap(make(ONES, "cupy:cuda:0"))
                side.stall()
                x += 1
            return bool((torch.as_tensor(x, device="cuda") == 2).all())

        assert all(races.outcomes(lambda: attempt(ud.asarray)))
        assert not all(races.outcomes(lambda: attempt(lambda x: x)))


WAYS_TO_TORCH = {
    "detach": lambda x: ud.to(x, "torch").detach(),
    "a second loan": lambda x: [ud.to(x, "torch"), ud.to(x, "torch")[:].detach()][1],
    "from_dlpack": torch.from_dlpack,
    "a forwarding class": lambda x: torch.from_dlpack(Forwarding(x)),
    "a capsule": lambda x: torch.from_dlpack(x.__dlpack__()),
}


@pytest.mark.parametrize("way", WAYS_TO_TORCH)
@pytest.mark.parametrize("source", [param("numpy"), *MUTABLE])
def test_autograd_hears_of_a_write_however_the_tensor_came(source, way):
    x = ud.asarray(make(ONES, source))
    weight = make(ONES, "torch:cuda:0" if "cuda" in source else "torch:cpu").requires_grad_()
    loss = (weight * WAYS_TO_TORCH[way](x)).sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_tensor_whose_storage_has_moved_is_its_own_memory():
    tensor = ud.to(np.ones(1 << 20, np.float32), "torch")
    tensor.share_memory_()
    view, address = ud.to(tensor, "numpy"), tensor.data_ptr()
    wrapped, in_jax = ud.asarray(tensor), ud.to(tensor, "jax", copy=False)
    del tensor
    assert (view.sum(), float(in_jax.sum()), pointer(view), wrapped.ptr) == (1 << 20, 1 << 20, address, address)


def test_a_write_waits_for_the_jax_work_of_another_thread():
    from tests.exchange.test_sharing import slow_sum

    weights = make(np.ones((400, 400)), "jax:cpu", "float32")

    def results(share, wrap):
        totals = []
        for _ in range(4):
            x = wrap(torch.ones(2**16))
            thread = threading.Thread(target=lambda x=x: totals.append(slow_sum(weights, share(x))))
            thread.start()
            thread.join()
            x += 1
        return set(map(float, totals))

    assert results(lambda x: ud.to(x, "jax", copy=False), ud.asarray) == {2**16}
    assert results(jax.dlpack.from_dlpack, lambda x: x) != {2**16}


@pytest.mark.parametrize("source", [param("numpy"), param("cupy:cuda:0")])
def test_the_exit_code_is_the_programs_while_jax_is_still_at_work(source):
    program = """
    import sys, jax, numpy as np, unidev as ud

    slow = jax.jit(lambda w, x: jax.lax.fori_loop(0, 8, lambda _, w: jax.numpy.tanh(w @ w), w)[0, 0] + x)
    size = 2048 if "cuda" in sys.argv[1] else 300
    weights = ud.to(np.ones((size, size), "f"), "jax:cuda" if "cuda" in sys.argv[1] else "jax:cpu")
    for _ in range(25):
        slow(weights, ud.to(ud.to(np.ones(1000, "f"), sys.argv[1]), "jax"))
    sys.exit(7)
    """
    assert [run_program(program, source).returncode for _ in range(4)] == [7] * 4


@pytest.mark.parametrize("target", ["torch", "jax", "numpy"])
def test_a_finished_hand_over_leaves_a_numpy_array_free_to_resize(target):
    x = np.ones(16, np.float32)
    ud.to(x, target).sum()
    ud.asarray(x).__dlpack__()
    with ud.borrow(x, target):
        pass
    x.resize(32)
    assert x.sum() == 16


@pytest.mark.gpu
def test_synchronize_frees_memory_that_went_through_two_frameworks():
    import cupy

    other, pool = ud.asarray(make(ONES, "cupy:cuda:0")), cupy.get_default_memory_pool()
    other.synchronize()
    before = pool.used_bytes()
    for copy in (False, None):
        total = ud.to(ud.to(cupy.ones(2**20, "float32"), "jax", copy=copy), "torch", copy=copy).sum()
        assert float(total) == 2**20
        cupy.cuda.Device().synchronize()
        other.synchronize()
        assert pool.used_bytes() == before


class TestGrowth:
    @pytest.mark.parametrize(("source", "target"), [("numpy", "torch"), ("torch:cpu", "numpy"), ("torch:cpu", "jax")])
    def test_a_write_has_no_more_listeners_to_tell_after_many_row_views(self, source, target):
        x = ud.asarray(make(np.ones((500, 16)), source, "float32"))
        rows = [ud.to(x[at], target, copy=False) for at in range(500)]
        x += 1
        assert len(x._buffer.listeners) <= 1 < len(rows)

    def test_a_write_does_not_look_through_jaxs_arrays_once_jax_has_let_go(self, monkeypatch):
        x = ud.asarray(torch.ones(16))
        kept = ud.to(x, "jax", copy=False)
        ud.to(x, "jax", copy=False)
        monkeypatch.setattr(jax, "live_arrays", None)
        x += 1
        assert kept.is_deleted()

    @pytest.mark.parametrize("dtype", ["float32", "int32"])
    @pytest.mark.parametrize("source", [param("numpy"), *MUTABLE])
    def test_an_update_of_a_slice_makes_no_temporary(self, source, dtype, monkeypatch):
        x = ud.asarray(make(ONES, source, dtype))
        monkeypatch.setattr(type(x._device.backend), "copy", None)
        monkeypatch.setitem(x._device.ops, "add", None)
        x[1:] += 1
        assert_same(x.native, np.array([1] + [2] * 63, dtype))


def test_errors_have_public_names():
    with pytest.raises(ud.CopyNeededError) as caught:
        ud.to(ONES[::-1], "torch", copy=False)
    assert caught.exconly().startswith("unidev.CopyNeededError")


@pytest.mark.gpu
@pytest.mark.parametrize("with_unidev", [True, False], ids=["unidev", "control"])
@pytest.mark.parametrize(("source", "target"), [("cupy", "torch"), ("torch", "cupy")])
@pytest.mark.parametrize("seen_on", ["side", "default"])
def test_an_array_first_seen_under_another_stream_is_kept_while_it_is_read(source, target, seen_on, with_unidev):
    import cupy

    from tests.support import races

    home, lane, twin = races.Lane(source), races.Lane(source), races.Lane(target)
    twin.stream = lane.stream = lane.stream if seen_on == "side" else cupy.cuda.Stream.null

    def attempt():
        with home.current():
            zeros = make(np.zeros(2**16, np.float32), f"{source}:cuda:0")
            x = zeros + 1
        races.drain()
        with lane.current(), twin.current():
            view = ud.to(x, target) if with_unidev else {"cupy": cupy, "torch": torch}[target].from_dlpack(x)
            assert pointer(view) == pointer(x)
            lane.stall()
            result = view + 0
        del x, view
        with home.current():
            others = [zeros + 2 for _ in range(8)]
        races.drain()
        del others
        return bool((result == 1).all())

    assert all(races.outcomes(attempt)) == with_unidev


def test_a_view_of_a_copy_that_jax_was_given_outlives_its_donation():
    given = ud.to(np.ones(1024, np.float32), "jax:cpu")
    view = ud.to(given, "numpy")
    jax.jit(lambda x: x + 1, donate_argnums=0)(given).block_until_ready()
    assert (view == 1).all()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "share",
    [
        lambda x: ud.asarray(x, device="jax:cpu"),
        lambda x: ud.to(x, "jax:cpu", copy=False),
        lambda x: ud.to(x, "numpy"),
        lambda x: jax.numpy.from_dlpack(ud.asarray(x)),
    ],
)
def test_a_host_tensor_cannot_grow_under_a_share(share, dtype):
    for x in (make(np.ones(64), "torch:cpu", dtype), (ud.ones(64, dtype=dtype, device="torch:cpu") * 1).native):
        ud.to(x, "jax:cpu")
        view = share(x.resize_(128).fill_(1))  # A copy has left it free to grow.
        with pytest.raises(RuntimeError, match="not resizable"):
            x.resize_(2**20)
        assert float(view.sum()) == 128


def test_a_batch_for_a_bare_jax_meets_sharded_weights():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("rows",))
    weights = jax.device_put(np.ones(16, "f"), jax.NamedSharding(mesh, jax.P("rows")))
    for batch in (np.ones(16, "f"), torch.ones(16)):
        assert jax.jit(jax.numpy.add)(weights, ud.to(batch, "jax")).tolist() == [2] * 16
    with pytest.raises(ud.NarrowingError, match="300"):
        ud.to((weights * 300).astype("int32"), "jax", dtype="int8")


def test_a_transpose_for_a_bare_jax_keeps_its_values():
    values = np.arange(48, dtype="float32").reshape(3, 16)
    x = make(values, "torch:cpu").T
    with ud.borrow(x, "jax") as borrowed:
        assert_same(borrowed + 0, values.T)
    assert_same(ud.to(x, "jax", copy=False) + 0, values.T)
    assert_same(ud.to(ud.asarray(x) + 0, "jax") + 0, values.T)
    assert_same(ud.runs_on("jax", copy=False)(lambda x: x + 0)(x), values.T)
