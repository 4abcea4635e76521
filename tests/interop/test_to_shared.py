"""`to_shared` in one process, where a message is pickled and read back, and between real ones."""

import dataclasses
import os
import pickle
import stat
import sys
from multiprocessing.reduction import ForkingPickler

import jax
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import GPU_NAMES, HOST_NAMES, assert_same, make, read
from tests.support.processes import VALUES, eventually, message_of, segments
from tests.support.programs import output_of
from unidev._interop.processes.parts import loan_under

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="to_shared needs Linux")
METHODS = ["spawn", "forkserver", "fork"]


def sent(x):
    return ForkingPickler.loads(message_of(x))


def run(program, *arguments):
    return output_of(f"from tests.support.processes import *; {program}(*{arguments})", timeout=300)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "bfloat16", "float32", "complex64"])
def test_the_copy_keeps_values_dtype_and_device_and_is_sent_by_handle(device, dtype):
    values = np.arange(6000).reshape(2, 3000).astype(dtype)
    source = ud.asarray(make(values, device))
    x = ud.to_shared(source)
    assert x.ptr != source.ptr
    message = message_of(x)
    received = ForkingPickler.loads(message)
    assert len(message) < 1500
    assert (type(received), received.device, received.ptr) == (ud.UniArray, source.device, x.ptr)
    assert_same(received.native, values)


VIEWS = {
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-2],
    "column": lambda x: x[:, 1],
    "element": lambda x: x[1, 2, ...],
    "empty": lambda x: x[:0],
    "broadcast": lambda x: x.__array_namespace__().broadcast_to(x, (2, 3, 4)),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_layout_is_copied_and_any_view_is_sent(device, view):
    source = ud.asarray(make(VALUES, device))
    assert_same(ud.to_shared(view(source)).native, view(VALUES))
    x = ud.to_shared(source)
    parent, received = sent((x, view(x)))
    parent += 1
    assert_same(received.native, view(VALUES + 1))


def test_input_as_users_bring_it():
    frozen = VALUES.copy()
    frozen.flags.writeable = False
    for source in (frozen, VALUES.astype(">f4"), memoryview(VALUES), torch.from_numpy(-VALUES)._neg_view()):
        x = ud.to_shared(source)
        x += 1
        assert_same(sent(x).native, VALUES + 1)
    assert float(sent(ud.to_shared(np.float32(2)))) == 2
    assert_same(ud.to_shared(ud.to(np.asfortranarray(VALUES), "torch").to(torch.complex64).conj()).native, VALUES + 0j)
    transposed = ud.to(torch.from_numpy(VALUES).clone().T, "jax", copy=False)
    assert_same(sent(ud.to_shared(transposed)).native, VALUES.T)


def test_the_copy_is_a_snapshot_and_is_made_once(device):
    source = ud.asarray(make(VALUES, device))
    with ud.trace() as trace:
        x = ud.to_shared(source)
        sent(x)
    assert [event.nbytes for event in trace.events if event.kind in ("copy", "transfer")] == [VALUES.nbytes]
    source += 1
    assert_same(x.native, VALUES)


@dataclasses.dataclass
class State:
    weights: dict
    step: int
    lists: ud.Ragged


def test_a_tree_keeps_its_form_and_its_ties():
    model = torch.nn.Sequential(torch.nn.Embedding(5, 3), torch.nn.Linear(3, 5), torch.nn.BatchNorm1d(5))
    model[1].weight = model[0].weight
    lists = ud.Ragged(jax.numpy.arange(3.0), np.array([0, 1, 3]))
    state = ud.to_shared(State(model.state_dict(), 7, lists))
    received = sent(state)
    assert received.step == 7
    assert received.weights["0.weight"] is received.weights["1.weight"]
    assert (received.lists.values.ptr, received.lists.offsets[0].ptr) == (
        state.lists.values.ptr,
        state.lists.offsets[0].ptr,
    )
    assert_same(received.lists.values.native, np.arange(3, dtype=np.float32))
    torch.testing.assert_close(ud.to(received.weights, "torch"), model.state_dict())


def test_autograd_hears_of_a_write_through_a_received_alias_and_not_of_one_to_another_leaf():
    x, other = ud.to_shared([torch.ones(3), torch.ones(3)])
    weight = torch.ones(3, requires_grad=True)
    loss = (weight * x.native).sum()
    sent(other)[0] = 2
    loss.backward(retain_graph=True)
    sent(x)[0] = 2
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_what_would_be_lost_is_refused_by_name():
    with pytest.raises(ud.ExchangeError, match=r"x\['w'\]: this tensor needs a gradient"):
        ud.to_shared({"w": torch.ones(2, requires_grad=True)})
    with pytest.raises(ud.ExchangeError, match="this tensor needs a gradient"):
        sent(ud.asarray(torch.nn.Parameter(ud.to_shared(torch.ones(2)).native)))
    with pytest.raises(ud.ExchangeError, match="tracer"):
        jax.jit(ud.to_shared)(VALUES)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "x")
    with pytest.raises(ud.ExchangeError, match="sharded"):
        ud.to_shared(jax.device_put(np.ones(8, "f"), jax.NamedSharding(mesh, jax.P("x"))))
    with pytest.raises(ud.UnsupportedTypeError, match="masked"):
        ud.to_shared(np.ma.masked_less(VALUES, 2))
    with pytest.raises(ud.UnsupportedTypeError, match="sparse"):
        ud.to_shared([torch.eye(2).to_sparse()])
    with pytest.raises(MemoryError, match="more than this machine has"):
        ud.to_shared(np.broadcast_to(np.ones(1), 2**42))
    with pytest.raises(TypeError, match="not an array"):
        ud.to_shared("text")


def test_another_system_is_refused(monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(NotImplementedError, match="needs Linux"):
        ud.to_shared(VALUES)


def test_a_receiver_with_x64_off_is_told_to_turn_it_on():
    with jax.enable_x64(True):
        message = message_of(ud.to_shared(make([2**40], "jax:cpu", np.int64)))
    with pytest.raises(ud.UnsupportedTypeError, match="jax_enable_x64"):
        ForkingPickler.loads(message)


def test_plain_pickle_stores_the_values_and_other_arrays_still_go_by_value(device):
    x = ud.to_shared(make(VALUES, device))
    stored, results = pickle.dumps(x), sent([x + 0, ud.asarray(x, copy=True)])
    assert b"processes" not in stored
    x += 1
    for result in (pickle.loads(stored), *results):
        assert_same(result.native, VALUES)


def test_a_message_is_good_once_unless_its_memory_is_here_anyway():
    x = ud.to_shared(VALUES)
    message, before = message_of(x), segments()
    assert ForkingPickler.loads(message).ptr == ForkingPickler.loads(message).ptr == x.ptr
    del x
    eventually(lambda: segments() < before)
    with pytest.raises(ud.ExchangeError, match="read before"):
        ForkingPickler.loads(message)


def test_a_segment_is_its_owners_alone_and_is_not_left_to_other_programs():
    number = loan_under(x := ud.to_shared(VALUES)).keeper.segment.descriptor.number
    assert stat.S_IMODE(os.fstat(number).st_mode) == 0o600, x
    assert not os.get_inheritable(number)


# Bare tensors


class Subclass(torch.Tensor):
    pass


TENSORS = {
    "native": lambda x: ud.to(x, "torch"),
    "view": lambda x: ud.to(x, "torch").T[1:],
    "dlpack": torch.from_dlpack,
    "parameter": lambda x: torch.nn.Parameter(ud.to(x, "torch")),
    "leaf": lambda x: ud.to(x, "torch").detach().requires_grad_(),
    "subclass": lambda x: ud.to(x, "torch").as_subclass(Subclass),
    "share_memory_": lambda x: ud.to(x, "torch").share_memory_(),
}


@pytest.mark.parametrize("source", ["numpy", "torch:cpu"])
@pytest.mark.parametrize("tensor_of", TENSORS.values(), ids=TENSORS)
def test_a_bare_tensor_goes_by_handle_and_stays_in_the_shared_memory(source, tensor_of):
    x = ud.to_shared(make(VALUES, source))
    tensor, ptr = tensor_of(x), x.ptr
    received = sent(tensor)
    assert (type(received), received.requires_grad) == (type(tensor), tensor.requires_grad)
    assert (x.ptr, received.data_ptr(), tensor.is_shared()) == (ptr, tensor.data_ptr(), True)
    x += 1
    torch.testing.assert_close(received, tensor)
    assert float(received.detach().max()) == 12


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
def test_other_tensors_go_as_torch_sends_them():
    x = ud.to_shared(torch.ones(2))
    with pytest.raises(RuntimeError, match="non-leaf"):
        sent(x.native.detach().requires_grad_()[1:])
    plain = torch.ones(2)
    assert not plain.is_shared()
    sent(plain).add_(1)
    assert (plain.tolist(), plain.is_shared()) == ([2, 2], True)
    assert sent(torch.ones(2, device="meta")).is_meta
    assert sent(torch.sparse_coo_tensor([[0, 2]], x.native, check_invariants=True)).to_dense().tolist() == [1, 0, 1]
    assert loan_under(x)


@pytest.mark.parametrize("name", ["torch:cpu", pytest.param("torch:cuda:0", marks=pytest.mark.gpu)])
def test_a_model_on_shared_memory_is_trained_by_another_process(name):
    run("a_shared_model", name)


# A jax.Array never changes


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def place(request):
    return request.param


def test_jax_never_shares_memory_that_another_process_can_write(place):
    x = ud.to_shared(make(VALUES, f"torch:{place}"))
    wrapped = x.to_device(f"jax:{place}")
    values = [wrapped.native, ud.to(x, f"jax:{place}"), jax.dlpack.from_dlpack(x)]
    with ud.borrow(x, f"jax:{place}") as view:
        assert view.unsafe_buffer_pointer() != x.ptr
    with pytest.raises(ud.CopyNeededError, match="shared between processes"):
        ud.to(x, f"jax:{place}", copy=False)
    assert x.ptr not in [value.unsafe_buffer_pointer() for value in values]


def test_no_write_or_donation_reaches_shared_jax_memory(place):
    x = ud.to_shared(make(VALUES, f"jax:{place}"))
    sent(x)[0] = -1
    sent(x)[1][...] = -1
    ud.to(sent(x), "torch").zero_()
    with ud.borrow(sent(x), "torch", write=True) as tensor:
        tensor.zero_()
    with pytest.raises(ud.ReadOnlyError):
        sent(x.to_device("torch"))[0] = -1
    donating = jax.jit(lambda array: array + 1, donate_argnums=0)
    if place == "cpu":
        donating(sent(x).native).block_until_ready()
    else:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError)):
            donating(sent(x).native).block_until_ready()
    np.testing.assert_array_equal(read(ud.to(x, "torch")), VALUES)


# Real processes


@pytest.mark.parametrize("method", METHODS)
def test_arguments_queues_and_forwarding(method):
    run("through_queues", method, "numpy")


@pytest.mark.parametrize("method", METHODS)
def test_pools_and_executors(method):
    run("through_pools", method)


@pytest.mark.parametrize("names", [HOST_NAMES, pytest.param(GPU_NAMES, marks=pytest.mark.gpu)], ids=["host", "gpu"])
def test_each_backend_and_its_views(names):
    pytest.importorskip("torch")
    run("views_and_backends", *names)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_a_data_loader(method):
    pytest.importorskip("torch")
    run("through_a_data_loader", method)


def test_memory_lives_until_the_last_process_drops_it_or_is_killed():
    run("lifetime")


def test_a_dead_sender_gives_the_data_or_an_error():
    run("dead_senders")


def test_an_array_that_cannot_arrive_does_not_hang_a_pool():
    run("pools_never_hang")


def test_thousands_of_leaves_and_long_queues_under_a_low_limit_of_open_files():
    run("few_descriptors")


@pytest.mark.skipif(sys.platform != "linux" or os.geteuid() != 0, reason="only root can become another user")
def test_another_user_gets_nothing():
    run("other_users")


def test_a_program_may_end_right_after_it_has_sent():
    assert run("sent_at_the_last_line") == "132\n"


def test_tensors_go_by_handle_when_unidev_is_the_first_to_import_torch():
    torch.zeros(1)  # Without torch, this skips the test.
    program = """
import warnings, numpy, unidev as ud
from multiprocessing.reduction import ForkingPickler
ud.to_shared(numpy.zeros(1))
with warnings.catch_warnings():
    warnings.filterwarnings("error", "unidev")
    x = ud.to_shared(ud.zeros(1, device="torch:cpu"))
view = ud.to(x, "numpy")
ForkingPickler.loads(ForkingPickler.dumps(x.native)).fill_(7)
print(view[0])
"""
    assert output_of(program).strip() == "7.0"
