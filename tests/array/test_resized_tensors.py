"""A tensor's memory is not reallocated under a view."""

import gc
import pickle
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, make, param

pytestmark = pytest.mark.filterwarnings("ignore:TypedStorage is deprecated")

ONES, LARGE = np.ones(64, "f"), 2**12
REALLOCATIONS = {
    "resize_": lambda x: x.resize_(LARGE),
    "by keyword": lambda x: x.resize_(size=(65,)),
    "of a slice": lambda x: x[60:].resize_(5),
    "of other bytes": lambda x: x.view(torch.uint8).resize_(257),
    "resize_as_": lambda x: x.resize_as_(x.new_empty(LARGE)),
    "function": lambda x: torch.resize_as_(x, x.new_empty(LARGE)),
    "set_": lambda x: x.new_empty(0).set_(x.untyped_storage(), 0, (LARGE,), (1,)),
    "storage": lambda x: x.untyped_storage().resize_(4 * LARGE),
    "storage to 0": lambda x: x.untyped_storage().resize_(0),
    "typed storage": lambda x: x.storage().resize_(LARGE),
    "compiled": lambda x: torch.compile(lambda x: x.resize_(LARGE), backend="eager")(x),
}


@pytest.fixture(params=[param("torch:cpu"), param("torch:cuda:0")])
def tensor(request, monkeypatch):
    """On the host it stays resizable when lent, as on a GPU."""
    monkeypatch.setattr("unidev._backends.torch.resizes._forbid_resizing", lambda keeper: None)
    return make(ONES, request.param)


def views_of(tensor):
    yield lambda: ud.to(tensor, "jax", copy=False)
    yield lambda: ud.asarray(tensor).__dlpack__()
    if tensor.is_cuda:
        yield lambda: ud.to(tensor, "cupy")[1:]


@pytest.mark.parametrize("name", REALLOCATIONS)
def test_it_is_refused_until_the_view_is_gone(tensor, name):
    ptr = tensor.data_ptr()
    for make_view in views_of(tensor):
        view = make_view()
        with pytest.raises(RuntimeError, match="not resizable while a view"):
            REALLOCATIONS[name](tensor)
        assert tensor.data_ptr() == ptr
        assert_same(tensor, ONES)
        del view
    REALLOCATIONS[name](tensor)
    assert tensor.untyped_storage().nbytes() != ONES.nbytes


def test_what_stays_within_the_memory_is_allowed(tensor):
    view, ptr = ud.to(tensor, "jax", copy=False), tensor.data_ptr()
    assert tensor.resize_(0).resize_(4, 8).resize_as_(tensor.new_empty(64)) is tensor
    assert tensor[60:].resize_(4).shape == (4,)
    assert tensor[:1].expand(LARGE).resize_(LARGE).shape == (LARGE,)
    assert tensor.new_empty(0).set_(tensor.untyped_storage(), 0, (8, 8), (8, 1)).data_ptr() == ptr
    assert tensor.new_empty(0).resize_as_(tensor).shape == (64,)
    assert_same(view, ONES)


def test_a_wrapper_a_copy_and_a_view_in_garbage_do_not_count(tensor):
    wrapper, copy = ud.asarray(tensor), ud.to(tensor, "jax", copy=True)
    gc.disable()
    try:
        cycle = [ud.to(tensor, "jax", copy=False)]
        cycle.append(cycle)
        del cycle
        tensor.resize_(LARGE)
    finally:
        gc.enable()
    assert wrapper.shape == (LARGE,)
    assert_same(jax.block_until_ready(copy), ONES)


def test_plain_torch_code_that_frees_a_storage_still_compiles_whole():
    def function(x):
        y = x + 1
        z = y * 2
        y.untyped_storage().resize_(0)
        return z

    ud.asarray(torch.ones(1))
    assert torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(2)).tolist() == [4, 4]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_the_guarded_functions_can_still_be_scripted_and_pickled():
    def function(x, y):
        return torch.resize_as_(x, y).resize_as_(y).resize_(3)

    ud.asarray(torch.ones(1))
    assert torch.jit.script(function)(torch.ones(1), torch.ones(2)).shape == (3,)
    for each in (torch.resize_as_, torch.Tensor.resize_, torch.UntypedStorage.resize_):
        assert pickle.loads(pickle.dumps(each)) is each


@pytest.mark.parametrize("tensor", ["torch:cpu"], indirect=True)
def test_pending_work_alone_costs_no_collection(tensor, monkeypatch):
    """A sharded model frees storages in each step, and a collection takes tenths of a second."""
    views = [ud.asarray(tensor).__dlpack__()]

    class Busy:
        synchronize = views.clear

    monkeypatch.setattr(tensor.untyped_storage()._unidev, "pending_streams", lambda: {Busy})
    monkeypatch.setattr(
        "unidev._backends.torch.resizes.gc", SimpleNamespace(collect=lambda: pytest.fail("it collected"))
    )
    tensor.untyped_storage().resize_(0)


@pytest.mark.gpu
def test_the_work_of_a_dropped_view_ends_before_its_memory_is_reused():
    import cupy

    from tests.support import races

    lane = races.Lane("cupy")

    def attempt(share):
        tensor = torch.ones(2**16, device="cuda")
        races.drain()
        with lane.current():
            view = share(tensor)
            lane.stall()
            read = view + 0
        del view
        tensor.untyped_storage().resize_(0)
        reused = [torch.zeros(2**16, device="cuda") for _ in range(64)]
        races.drain()
        del reused
        return float(read.min())

    torch.cuda.empty_cache()  # The freed block must be among the first to be reused.
    assert races.outcomes(lambda: attempt(lambda x: ud.to(x, "cupy"))) == [1] * 3
    assert 0 in races.outcomes(lambda: attempt(cupy.from_dlpack))
