"""What each rank runs for `tests/interop/test_sharded.py`. Those named `check_` need four ranks."""

import contextlib
import datetime
import functools
import gc
import itertools
import re
import threading
import time
import weakref

import jax
import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
from jax import P
from jax.sharding import AxisType, Mesh, NamedSharding
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.placement_types import _StridedShard

import unidev as ud
from tests.support.pages import ROOT
from tests.support.ranks import LOOPBACK, jax_process_of
from unidev._exchange.request import Request
from unidev._interop.sharded import meeting

GRID = np.arange(64, dtype=np.float32).reshape(8, 8)
LINE, SQUARE = [0, 1, 2, 3], [[0, 1], [2, 3]]
SPECS = {
    1: {P("a"): [Shard(0)], P(None, "a"): [Shard(1)], P(): [Replicate()]},
    2: {
        P("a", "b"): [Shard(0), Shard(1)],
        P("b", "a"): [Shard(1), Shard(0)],
        P("b"): [Replicate(), Shard(0)],
        P(None, "a"): [Shard(1), Replicate()],
        P(): [Replicate(), Replicate()],
        P(("a", "b")): [Shard(0), Shard(0)],
        P(None, ("b", "a")): None,
    },
}


def jax_mesh(ranks, names="ab", axis_type=AxisType.Auto):
    ranks = np.array(ranks)
    first = {device.process_index: device for device in reversed(jax.devices())}
    devices = np.reshape([first[jax_process_of(rank, 4)] for rank in ranks.flat], ranks.shape)
    return Mesh(devices, tuple(names[: ranks.ndim]), (axis_type,) * ranks.ndim)


@functools.cache
def torch_mesh(*shape, names="ab"):
    return init_device_mesh("cpu", shape, mesh_dim_names=names and tuple(names[: len(shape)]))


def spread(values=GRID, ranks=LINE, spec=P("a"), **options):  # noqa: B008
    sharding = NamedSharding(jax_mesh(ranks, **options), spec)
    return jax.make_array_from_callback(values.shape, sharding, lambda index: jax.numpy.array(values[index]))


def distributed(values=GRID, *placements, mesh=None):
    return distribute_tensor(torch.tensor(values), mesh or torch_mesh(4), placements or [Shard(0)])


def assert_holds(array, values):
    if isinstance(array, DTensor):
        np.testing.assert_array_equal(array.full_tensor().numpy(), values, strict=True)
    else:
        assert (array.shape, array.dtype) == (values.shape, values.dtype)
        (shard,) = array.addressable_shards
        np.testing.assert_array_equal(shard.data, values[shard.index])


def address(array):
    return (
        array.to_local().data_ptr() if isinstance(array, DTensor) else array.addressable_data(0).unsafe_buffer_pointer()
    )


def assert_refused(x, target, error, words, **options):
    """In the same words on every rank, and by `explain` too."""
    with pytest.raises(error, match=re.escape(words)) as caught:
        ud.to(x, target, **options)
    messages = [None] * dist.get_world_size()
    dist.all_gather_object(messages, str(caught.value))
    assert len(set(messages)) == 1, messages
    plan = ud.explain(x, target, **options)
    assert plan.action == "refuse"
    assert words in plan.reason


def check_jax_arrays_become_dtensors_and_come_back():
    for ranks, axis_type in itertools.product([LINE, SQUARE], [AxisType.Auto, AxisType.Explicit]):
        for spec, placements in SPECS[np.ndim(ranks)].items():
            x = spread(GRID, ranks, spec, axis_type=axis_type)
            tensor = ud.to(x, "torch")
            assert tensor.device_mesh == torch_mesh(*np.shape(ranks))
            assert list(tensor.placements) == (placements or [_StridedShard(1, split_factor=2), Shard(1)])
            assert_holds(tensor, GRID)
            back = ud.to(tensor, "jax")
            assert back.sharding.mesh == x.sharding.mesh
            assert back.sharding.is_equivalent_to(x.sharding, 2)
            assert_holds(back, GRID)


def check_dtensors_become_jax_arrays_and_come_back():
    for shape, names in itertools.product([(4,), (2, 2), (4, 1)], ["xy", None]):
        mesh = torch_mesh(*shape, names=names)
        for placements in filter(None, SPECS[len(shape)].values()):
            tensor = distributed(GRID, *placements, mesh=mesh)
            x = ud.to(tensor, "jax")
            assert x.sharding.mesh.axis_names == tuple(names or ["dim_0", "dim_1"])[: len(shape)]
            assert_holds(x, GRID)
            back = ud.to(x, "torch")
            assert (back.device_mesh, back.placements) == (mesh, tensor.placements)
            assert_holds(back + tensor, 2 * GRID)


def check_both_frameworks_compute_with_the_result():
    x = ud.to(distributed(GRID, Shard(1), Shard(0), mesh=torch_mesh(2, 2, names="pq")), "jax")
    assert_holds(ud.to(x @ x.T, "torch"), GRID @ GRID.T)
    tensor = ud.to(spread(), "torch")
    assert_holds(ud.to((tensor @ tensor.T).redistribute(placements=[Shard(1)], async_op=True), "jax"), GRID @ GRID.T)


def check_a_jax_mesh_of_permuted_ranks():
    for ranks in ([2, 0, 3, 1], [[0, 2], [1, 3]], [[3, 0], [1, 2]]):
        for spec in SPECS[np.ndim(ranks)]:
            x = spread(GRID, ranks, spec)
            tensor = ud.to(x, "torch")
            assert tensor.device_mesh.mesh.tolist() == ranks
            assert_holds(tensor, GRID)
            assert_holds(tensor.redistribute(placements=[Shard(1)] * np.ndim(ranks)), GRID)
            assert ud.to(tensor, "jax").sharding.is_equivalent_to(x.sharding, 2)
    assert sorted(dist.get_process_group_ranks(tensor.device_mesh.get_group("a"))) in ([1, 3], [0, 2])


def check_a_torch_mesh_of_permuted_ranks_gives_what_full_tensor_does():
    for ranks in ([3, 1, 0, 2], [[0, 2], [1, 3]], [[3, 2], [1, 0]]):
        mesh = DeviceMesh("cpu", ranks)
        shard = torch.tensor(GRID) + 100 * dist.get_rank()
        tensor = DTensor.from_local(shard, mesh, [Shard(0), Shard(1)][: mesh.ndim])
        x, whole = ud.to(tensor, "jax"), tensor.full_tensor().numpy()
        assert_holds(x, whole)
        assert_holds(ud.to(x, "torch"), whole)
    crossed = DTensor.from_local(shard, DeviceMesh("cpu", [[0, 3], [2, 1]]), [Shard(0), Shard(1)])
    assert_refused(crossed, "jax", ud.ExchangeError, "ambiguous")


def check_a_slice_of_a_mesh():
    mesh = torch_mesh(2, 2)["b"]
    values = GRID + dist.get_rank() // 2
    x = ud.to(distributed(values, Shard(1), mesh=mesh), "jax")
    assert len(x.sharding.device_set) == 2
    assert_holds(x, values)
    if dist.get_rank() < 2:  # The other slice need not take part.
        back = ud.to(x, "torch")
        assert back.device_mesh is mesh
        assert_holds(back, values)


def check_the_mesh_in_force_is_used():
    mesh = jax_mesh(LINE, "m", AxisType.Explicit)
    with jax.set_mesh(mesh):
        x = ud.to(distributed(mesh=torch_mesh(4, names="m")), "jax")
        assert x.sharding.mesh == mesh
        assert_holds(ud.to(x + jax.numpy.ones((8, 8)), "torch"), GRID + 1)
        whole = jax.reshard(x, P())
        assert_holds(ud.to(whole, "torch", out=distributed(0 * GRID)), GRID)
        meshes = []
        with pytest.MonkeyPatch.context() as patch:  # On a GPU, JAX itself may copy the shard.
            native_to = Request.native_to
            patch.setattr(
                Request, "native_to", lambda *given: meshes.append(jax.sharding.get_mesh()) or native_to(*given)
            )
            ud.to(x, "torch")
        assert [each.empty for each in meshes] == [True]
        assert jax.sharding.get_mesh() == mesh


def check_scalars_empty_arrays_and_other_dtypes():
    for values, spec in [(np.array(3, "int32"), P()), (np.zeros((0, 4), "float32"), P(None, "a")), (GRID > 9, P("a"))]:
        assert_holds(ud.to(ud.to(spread(values, spec=spec), "torch"), "jax"), values)
    narrow = ud.to(spread(), "torch", dtype="bfloat16")
    assert narrow.dtype == narrow.to_local().dtype == torch.bfloat16
    assert_holds(ud.to(narrow, "jax", dtype="int8"), GRID.astype("int8"))
    assert_holds(ud.to(distributed(GRID.astype("int64")), "jax"), GRID.astype("int32"))


def check_views_of_a_dtensor():
    tensor = distributed(GRID, Shard(1))
    for view, values in [(tensor.T, GRID.T), (tensor[1:], GRID[1:]), (tensor[::2], GRID[::2])]:
        assert_holds(ud.to(view, "jax"), values)
        assert_refused(view, "numpy", ud.ExchangeError, "full_tensor")
    assert_refused(tensor.T, "jax", ud.CopyNeededError, "row-major", copy=False)


def check_shards_are_copied_unless_copy_is_false():
    for x, target in [(spread(), "torch"), (distributed(), "jax")]:
        for copy, action in [(None, "copy"), (True, "copy"), (False, "share")]:
            assert ud.explain(x, target, copy=copy).action == action
            with ud.trace() as trace:
                result = ud.to(x, target, copy=copy)
            assert [(event.kind, event.nbytes) for event in trace.events] == [(action, GRID.nbytes // 4)]
            assert (address(result) == address(x)) == (copy is False)
            assert_holds(result, GRID)


def check_a_jax_array_never_changes():
    x, tensor = spread(), distributed()
    ud.to(x, "torch").zero_()
    taken = ud.to(tensor, "jax")
    tensor.zero_()
    assert_holds(x, GRID)
    assert_holds(taken, GRID)
    with pytest.raises(ud.ReadOnlyError):
        ud.asarray(ud.to(x, "torch", copy=False).to_local())[...] = 0
    jax.jit(lambda x: x + 1, donate_argnums=0)(taken)
    assert taken.is_deleted()


def check_a_write_to_a_shared_shard_ends_the_share():
    for placement in (Shard(0), Replicate()):
        tensor = distributed(GRID, placement)
        bare, wrapped = ud.to(tensor, "jax", copy=False), ud.asarray(ud.to(tensor, "jax", copy=False))
        doubled = bare * 2
        ud.asarray(tensor.to_local())[...] = 0
        assert bare.is_deleted()
        assert_holds(doubled, 2 * GRID)
        assert_holds(wrapped.native, GRID)
        unused = ud.to(tensor, "jax", copy=False)
        ud.asarray(tensor.to_local())[...] = 1
        assert unused.is_deleted()


def check_a_shared_shard_lives_as_long_as_its_user_and_no_longer():
    gc.disable()
    try:
        tensor = distributed()
        storage, x = weakref.ref(tensor.to_local().untyped_storage()), ud.to(tensor, "jax", copy=False)
        del tensor
        assert storage() is not None
        assert_holds(x, GRID)
        del x
        ud.asarray(np.zeros(1)).synchronize()
        assert storage() is None
    finally:
        gc.enable()


def check_trees_and_wrapped_arrays():
    x = spread()
    tree = {"w": x, "tied": x, "wrapped": ud.asarray(x) + 1, "count": np.arange(3, dtype="int32"), "name": "net"}
    there = ud.to(tree, "torch", dtype={"real floating": "float16"})
    assert there["tied"] is there["w"]
    assert (type(there["count"]), there["count"].dtype, there["name"]) == (torch.Tensor, torch.int32, "net")
    assert_holds(there["wrapped"], GRID.astype("float16") + 1)
    assert ud.explain(there, "jax").action == "copy"
    assert_holds(ud.to(there, "jax", dtype={"float16": "float32"})["w"], GRID)
    assert_holds(ud.asarray(there["w"]).to("jax"), GRID.astype("float16"))
    assert_holds(ud.to(ud.asarray(x) * 2, "torch"), 2 * GRID)
    assert_holds(ud.to(ud.asarray(x).T, "torch"), GRID.T)
    for batch in ud.prefetch([{"x": x}] * 3, "torch"):
        assert_holds(batch["x"], GRID)


def check_a_stock_model_under_fsdp_and_tensor_parallelism():
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    torch.manual_seed(0)
    model, mesh = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 8)), torch_mesh(2, 2)
    expected = {name: value.numpy().copy() for name, value in model.state_dict().items()}
    parallelize_module(model, mesh["b"], {"0": ColwiseParallel(), "1": RowwiseParallel()})
    fully_shard(model, mesh=mesh["a"])
    params = ud.to(model.state_dict(), "jax")
    for name, values in expected.items():
        assert_holds(params[name], values)
    model.load_state_dict(ud.to(jax.tree.map(lambda x: x * 2, params), "torch"))
    for name, value in model.state_dict().items():
        assert_holds(value, 2 * expected[name])
    ud.to(params, "torch", out=model.state_dict())
    for name, value in model.state_dict().items():
        assert_holds(value, expected[name])
    assert_refused(
        dict(model.named_parameters()), "jax", ud.ExchangeError, "on rank 0, x['0.weight']: this tensor needs"
    )


def check_partial_and_uneven_shards_are_refused():
    rank, mesh = dist.get_rank(), torch_mesh(4)
    assert_refused(DTensor.from_local(torch.ones(4), mesh, [Partial()]), "jax", ud.UnsupportedTypeError, "Partial")
    for length in (7, 2):
        assert_refused(distributed(GRID[:length]), "jax", ud.UnsupportedTypeError, "uneven")
    shard = torch.ones([3, 1, 2, 2][rank])
    assert_refused(DTensor.from_local(shard, mesh, [Shard(0)]), "jax", ud.ExchangeError, "uneven")
    assert_refused(DTensor.from_local(shard, mesh, [Shard(0)], shape=(8,), stride=(1,)), "jax", TypeError, "uneven")
    strided = DTensor.from_local(torch.ones(4), mesh, [_StridedShard(0, split_factor=2)], shape=(16,), stride=(1,))
    assert_refused(strided, "jax", ud.UnsupportedTypeError, "no counterpart")
    x = spread(spec=P(None, "a"), axis_type=AxisType.Explicit)
    with jax.set_mesh(x.sharding.mesh):
        unreduced = jax.numpy.matmul(x, x.T, out_sharding=P(unreduced={"a"}))
    assert_refused(unreduced, "torch", ud.UnsupportedTypeError, "unreduced")


def check_what_fails_on_one_rank_fails_on_all():
    rank, values = dist.get_rank(), np.arange(8)
    values[5] = 2**40
    assert_refused(distributed(values), "jax", ud.NarrowingError, "on rank 2, JAX has x64 off")
    assert_refused(spread(np.arange(8, dtype="int32") * 20), "torch", ud.NarrowingError, "on rank 3, 140", dtype="int8")
    shifted = DTensor.from_local(torch.ones(32)[int(rank == 1) :][:16], torch_mesh(4), [Shard(0)])
    assert_refused(shifted, "jax", ud.CopyNeededError, "on rank 1, copy=False", copy=False)
    x = spread()
    if rank == 3:
        x.delete()
    assert_refused(x, "torch", ud.ExchangeError, "on rank 3, this JAX array has been deleted")
    assert_refused([x], "torch", ud.ExchangeError, "on rank 3, x[0]: this JAX array has been deleted")
    steps, square = np.array([2**40 if rank == 1 else 1]), torch_mesh(2, 2)
    for tree in (
        [steps, distributed()],
        [distributed(), steps],
        [distributed(mesh=square["a"]), steps, distributed(mesh=square["b"])],
    ):
        assert_refused(tree, "jax", ud.NarrowingError, "on rank 1, x[")
    with jax.enable_x64(rank == 0), pytest.raises(ud.ExchangeError, match="differ"):
        ud.to(distributed(np.arange(8)), "jax")


def check_meshes_that_have_no_counterpart_are_refused():
    crowded = NamedSharding(Mesh(jax.devices(), "a"), P("a"))
    x = jax.make_array_from_callback(GRID.shape, crowded, GRID.__getitem__)
    assert_refused(x, "torch", ud.ExchangeError, "several shards in one process")
    half = NamedSharding(jax_mesh([0, 3]), P("a"))
    x = jax.make_array_from_callback(GRID.shape, half, GRID.__getitem__, GRID.dtype)
    for options in ({}, {"dtype": "float16"}):
        assert_refused(x, "torch", ud.ExchangeError, "has 2 devices", **options)
    tensor = DTensor.from_local(torch.ones(2), DeviceMesh("cpu", [0, 3]), [Shard(0)])
    assert_refused(tensor, "jax", ud.ExchangeError, "leaves out some ranks")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dist, "is_initialized", lambda: False)
        assert_refused(spread(), "torch", ud.ExchangeError, "init_process_group")


def check_other_targets_never_gather_between_ranks():
    x, tensor = spread(), distributed()
    for target in ("numpy", "torch:cpu", "jax:cpu:0"):
        np.testing.assert_array_equal(ud.to(spread(spec=P()), target), GRID)
        assert_refused(x, target, ud.ExchangeError, "process_allgather")
    for target in ("numpy", "jax:cpu"):
        assert_refused(tensor, target, ud.ExchangeError, "full_tensor")
    assert ud.to(x, "jax") is x
    assert ud.to(tensor, "torch") is tensor
    for given, target, words in [(x, "torch", "sharded"), (tensor, "jax", "to_local")]:
        with pytest.raises(ud.ExchangeError, match=words), ud.borrow(given, target):
            pass


@contextlib.contextmanager
def exchanges():
    """The thread of each exchange between the hosts."""
    threads, gathered = [], meeting._Channel._gathered

    def counted(*arguments):
        threads.append(threading.current_thread())
        return gathered(*arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(meeting._Channel, "_gathered", counted)
        yield threads


def check_the_ranks_meet_once_for_a_tree():
    tree = {f"w{at}": spread(GRID + at) for at in range(30)}
    with exchanges() as threads:
        tensors = ud.to(tree, "torch")
        ud.explain(tensors, "jax")
        ud.to(tree, "torch", out=tensors)
        back = ud.to(tensors, "jax")
    assert len(threads) == 4
    assert_holds(back["w7"], GRID + 7)
    tied = ud.to([tensors["w1"], tensors["w1"].detach()], "jax")  # As a `state_dict()` has them.
    assert tied[0] is tied[1]


def check_ranks_may_order_a_dict_differently_but_not_make_other_calls():
    rank = dist.get_rank()
    items = [("u", spread(GRID, [1, 2, 3, 0])), ("v", spread(GRID + 1, [3, 2, 0, 1], P(None, "a")))]
    tensors = ud.to(dict(items[:: 1 if rank % 2 else -1]), "torch")
    assert_holds(tensors["u"], GRID)
    assert_holds(tensors["v"], GRID + 1)
    x = spread()
    for given in ([x] * (1 + (rank == 2)), {"u" if rank else "v": x}):
        assert_refused(given, "torch", ud.ExchangeError, "same calls")
    if rank:
        with pytest.raises(ud.ExchangeError, match="same calls"):
            ud.to(x, "torch")
    else:
        assert ud.explain(x, "torch").action == "refuse"
    assert_holds(ud.to(x, "torch"), GRID)


def check_prefetch_meets_the_other_ranks_only_as_it_yields():
    def source():
        for at in range(9):
            time.sleep(0.02 * dist.get_rank())
            yield {"x": spread(GRID + at), "n": np.array([at if at < 3 or dist.get_rank() else 999])}

    with exchanges() as threads:
        for at, batch in zip(range(2), ud.prefetch(source(), "torch", depth=4), strict=False):
            assert_holds(batch["x"], GRID + at)
            assert_holds(ud.to(distributed(GRID[:4]), "jax"), GRID[:4])
        with pytest.raises(ud.NarrowingError, match="on rank 0"):
            list(ud.prefetch(source(), "torch", dtype={"int64": "int8"}))
    assert set(threads) == {threading.current_thread()}


def check_out_fills_each_ranks_shard():
    square = torch_mesh(2, 2)
    for ranks, mesh in [(LINE, torch_mesh(4)), (SQUARE, square)]:
        for spec in SPECS[mesh.ndim]:
            for source in (spread(GRID, ranks, spec), spread(GRID, ranks, P()), GRID, distributed(GRID, Replicate())):
                out = ud.to(spread(0 * GRID, ranks, spec), "torch")
                before = address(out)
                assert ud.to(source, "torch", out=out) is out
                assert address(out) == before
                assert_holds(out, GRID)
    for length, mesh in itertools.product((7, 5, 1), (torch_mesh(4), square)):  # FSDP makes such shards.
        out = distributed(0 * GRID[:length], *[Shard(0)] * mesh.ndim, mesh=mesh)
        assert_holds(ud.to(spread(GRID[:length], spec=P()), "torch", out=out), GRID[:length])
    out = {"whole": torch.zeros(8, 8), "cast": ud.asarray(distributed(GRID.astype("int8") * 0)), "n": torch.zeros(())}
    tree = {"whole": spread(spec=P()), "cast": ud.asarray(spread()), "n": np.ones((), "float32")}
    ud.to(tree, "torch", out=out, dtype="int8")
    np.testing.assert_array_equal(out["whole"], GRID)
    assert_holds(out["cast"].native, GRID.astype("int8"))
    assert out["n"] == 1


def check_autograd_notices_that_out_was_filled():
    weight = torch.nn.Parameter(distributed())
    for out in (weight, weight.detach()):
        loss = (weight * weight).sum()
        ud.to(spread(GRID + 1), "torch", out=out)
        assert_holds(weight.detach(), GRID + 1)
        with pytest.raises(RuntimeError, match="modified by an inplace"):
            loss.backward()


def check_out_is_refused_on_all_ranks_before_any_writes():
    partial = DTensor.from_local(torch.zeros(8, 8), torch_mesh(4), [Partial()])
    for source, second, words in [
        (spread(ranks=[0, 1, 3, 2]), distributed(), r"on rank 2, out\[1\].*lacks values"),
        (spread(), torch.zeros(8, 8), "lacks values"),
        (spread(GRID[:4]), distributed(), r"shape \(8, 8\)"),
        (spread(), partial, "Partial"),
        (spread(), ud.asarray(spread()), "cannot be filled"),
    ]:
        first = distributed(0 * GRID)
        with pytest.raises(ud.ExchangeError, match=words):
            ud.to([spread(), source], "torch", out=[first, second])
        assert not first.to_local().any()


def check_later_calls_open_nothing_and_send_no_values():
    def opened():
        return dist.get_pg_count(), psutil.Process().num_fds()

    def convert():
        return ud.to(ud.to(spread(GRID, [[1, 3], [2, 0]], P("u", "v"), names="uv"), "torch"), "jax")

    first = ud.to(convert(), "torch")
    dist.barrier()
    before = opened()
    with CommDebugMode() as collectives:
        for _ in range(10):
            assert ud.to(convert(), "torch").device_mesh is first.device_mesh
        assert collectives.get_total_counts() == 0
        assert opened() == before
        first.full_tensor()
        assert collectives.get_total_counts() == 2


def check_the_manuals_example():
    page = (ROOT / "docs" / "clusters.md").read_text(encoding="utf-8")
    source = page.partition("```python\n")[2].partition("```")[0]
    with pytest.MonkeyPatch.context() as patch:  # The ranks have been started, and each has a spare device.
        patch.setattr(jax.distributed, "initialize", lambda: None)
        patch.setattr(dist, "init_process_group", lambda: None)
        patch.setattr(jax, "make_mesh", lambda shape, names: jax_mesh(SQUARE, names, AxisType.Explicit))
        exec(source, names := {})
    assert_holds(names["tensor"], np.ones((8, 8), "float32"))


def check_the_ranks_listen_only_on_the_loopback_address():
    connections = psutil.Process().net_connections("tcp")
    assert {each.laddr.ip.removeprefix("::ffff:") for each in connections} == {LOOPBACK}


def without_jax_ranks():
    world = dist.group.WORLD
    assert meeting._timeout_of(world) == datetime.timedelta(seconds=90)
    meeting._timeout_of = lambda world: datetime.timedelta(seconds=5)
    tensor = distribute_tensor(torch.tensor(GRID), init_device_mesh("cpu", (2,)), [Shard(0)])
    assert_refused(tensor, "jax", ud.ExchangeError, "jax.distributed.initialize")
    if dist.get_rank() == 0:  # A call on one rank alone waits no longer than torch's own would.
        with pytest.raises(RuntimeError, match="every rank of the mesh must"):
            ud.to(tensor, "jax")


def on_one_gpu():
    from tests.support.races import Lane, outcomes

    torch.cuda.set_device(0)
    lane, mesh = Lane("torch"), DeviceMesh.from_group(dist.group.WORLD, "cuda")

    def attempt(copy):
        with lane.current():
            shard = torch.zeros(GRID.shape, device="cuda")
            tensor = DTensor.from_local(shard, mesh, [Shard(0)])
            lane.stall(200)
            shard.fill_(1)
            x = ud.to(tensor, "jax", copy=copy)
            return lane.busy, float(x.sum()), address(x) == shard.data_ptr()

    for copy in (None, False):
        assert outcomes(functools.partial(attempt, copy)) == [(True, GRID.size, copy is False)] * 3


def check_a_write_to_a_wrapped_dtensor_changes_no_jax_array():
    array = spread()
    with pytest.raises(ud.ReadOnlyError):
        ud.asarray(ud.to(array, "torch", copy=False)).__iadd__(1)
    assert_holds(array, GRID)
    tensor = distributed().clone()
    share = ud.to(tensor, "jax", copy=False)
    ud.asarray(tensor).__iadd__(1)
    assert share.is_deleted()
    assert_holds(tensor, GRID + 1)


def check_a_cast_within_a_framework_never_wraps():
    values = GRID.astype("int32") + 300
    for array, target in ((spread(values), "jax"), (distributed(values), "torch")):
        with pytest.raises(ud.NarrowingError, match="does not fit"):
            ud.to(array, target, dtype="int8")
