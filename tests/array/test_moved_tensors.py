"""A wrapper follows its tensor when `data =`, `set_` or a swap gives that other memory."""

import itertools

import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, param
from tests.support.simulated import simulation

MOVES = {
    "data": lambda tensor, other: setattr(tensor, "data", other),
    "set_": lambda tensor, other: tensor.set_(other),
    "swap": lambda tensor, other: torch.utils.swap_tensors(tensor, other.detach()),
}
each_move = pytest.mark.parametrize("move", MOVES.values(), ids=MOVES)
USES = {
    "add": lambda u: (u + 0).native,
    "view": lambda u: (u[:] * 1).native,
    "sum": lambda u: ud.sum(u[None], axis=0).native,
    "to": lambda u: ud.to(u, "cupy", copy=True),
}


@each_move
@pytest.mark.parametrize("device", [param("torch:cpu"), param("torch:cuda:0")])
def test_a_wrapper_is_on_the_new_memory(device, move):
    tensor, other = (ud.to(np.full(16, value, "f"), device, copy=True) for value in (1, 2))
    u, v = ud.asarray(tensor), ud.asarray(other)
    old = ud.asarray(tensor.detach())
    move(tensor, other)
    in_jax = v.to_device("jax")
    assert_same((u + old).native, np.full(16, 3, "f"))
    assert (u.ptr, u._buffer) == (v.ptr, v._buffer)
    u += 1
    assert [float(each[0]) for each in (old, in_jax, v)] == [1, 2, 3]


def test_hand_overs_and_a_move_within_the_memory_leave_the_fast_path_open():
    u = ud.asarray(np.ones(4))
    views = [ud.asarray(ud.to(u, "torch")) for _ in range(2)]
    views[0].native.data = views[0].native[1:]
    assert not u._buffer.deserted


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiled_code_may_move_a_tensor_and_take_its_wrapper(fullgraph):
    def move(tensor, other):
        tensor.data = other
        return tensor + 1

    tensor = torch.ones(2)
    u = ud.asarray(tensor)
    assert torch.compile(move, backend="eager", fullgraph=fullgraph)(tensor, torch.zeros(2)).tolist() == [1, 1]
    assert torch.compile(lambda u: u + 2, backend="eager", fullgraph=fullgraph)(u).native.tolist() == [2, 2]


def test_plain_torch_code_still_compiles_whole():
    def function(x):
        x.__setattr__("scale", 3)
        y = x + 1
        torch.Tensor.set_(y, x * x.scale)
        return y

    ud.asarray(torch.ones(1))
    assert torch.compile(function, backend="eager", fullgraph=True)(torch.ones(2)).tolist() == [3, 3]


def test_another_base_of_a_subclass_still_sees_assignments():
    names = []

    class Logged:
        def __setattr__(self, name, value):
            names.append(name)
            super().__setattr__(name, value)

    class Both(torch.Tensor, Logged):
        pass

    ud.asarray(torch.ones(1))
    tensor = torch.ones(2).as_subclass(Both)
    tensor.label, tensor.data = "a", torch.zeros(2)
    assert names == ["label", "data"]


@pytest.mark.parametrize("is_wrapped", [False, True])
@pytest.mark.parametrize("use", USES)
def test_a_use_follows_the_writer_of_the_new_memory(use, is_wrapped):
    with simulation() as sim:
        tensor = sim.torch.array([1, 1])
        u = ud.asarray(tensor)
        neighbour = u[:]
        with sim.torch.using(sim.driver.new_stream()):
            other = sim.torch.array([2, 2])
            ud.asarray(other) if is_wrapped else tensor.set_(other)
        if is_wrapped:
            tensor.set_(other)
        neighbour += neighbour * 1
        assert USES[use](u).get().tolist() == [2, 2]


def test_a_tensor_that_has_changed_its_device_is_refused_on_the_simulator():
    with simulation() as sim:
        tensor = sim.torch.array([1, 1])
        u = ud.asarray(tensor)
        tensor.set_(sim.torch.array([2, 2], ordinal=1))
        for use in USES.values():
            with pytest.raises(ud.ExchangeError, match="wrap it again"):
                use(u)


@pytest.mark.gpu
@pytest.mark.parametrize(("source", "target"), [("cpu", "cuda"), ("cuda", "cpu")])
def test_a_tensor_that_has_changed_its_device_is_refused(source, target):
    module = torch.nn.Linear(2, 2, device=source).requires_grad_(False)
    u = ud.asarray(module.bias)
    module.to(target)
    for use in (*USES.values(), lambda u: u.ptr, lambda u: ud.to(u, "numpy")):
        with pytest.raises(ud.ExchangeError, match="wrap it again"):
            use(u)


@pytest.mark.gpu
@each_move
def test_races_on_the_old_and_the_new_memory(move):
    from tests.support import races

    reader, writer, values = races.Lane("torch"), races.Lane("torch"), itertools.count(1.0)

    def attempt():
        value = next(values)
        tensor, other = torch.full((2**16,), value, device="cuda"), torch.zeros(2**16, device="cuda")
        u, v = ud.asarray(tensor), ud.asarray(other)
        with reader.current():
            reader.stall(2 * races.SPIN_MS)
            before = u + u
        with writer.current():
            writer.stall()
            v -= value
        move(tensor, other)
        reused = [torch.zeros_like(tensor) for _ in range(8)]
        after = u + u
        races.drain()
        del reused
        return bool(ud.all(before == 2 * value)), bool(ud.all(after == -2 * value))

    assert races.outcomes(attempt) == [(True, True)] * 3
