"""An assignment reuses a JAX-backed array's memory, but only if nothing else can reach that."""

import copy

import jax
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, make, param, read
from tests.support.wrapped import check, wrapped

pytestmark = pytest.mark.parametrize("place", [param("jax:cpu"), param("jax:cuda:0")])
GRID = np.zeros((64, 64), np.float32)


def assigned(place):
    x = wrapped(GRID, place)
    x[0, 0] = 0
    return x


WRITES = {
    "element": lambda x, at: x.__setitem__((at, 3), 1),
    "row from a row": lambda x, at: x.__setitem__(at, x[at - 1] + 1),
    "backward steps": lambda x, at: x.__setitem__((slice(None, None, -16), at), 2),
    "increment": lambda x, at: x.__setitem__(at, x[at].__iadd__(1)),
    "through a view": lambda x, at: x[at].__setitem__(slice(at, at + 2), [1, 2]),
    "index arrays": lambda x, at: x.__setitem__((at, [1, at + 9]), x[at - 1, [1, 2]] + 1),
}


@pytest.mark.parametrize("name", WRITES)
def test_a_loop_of_assignments_keeps_its_memory_and_compiles_once(place, name, caplog):
    x, expected = assigned(place), GRID.copy()
    before = x.ptr
    for at in range(1, 6):
        with jax.log_compiles(at > 1):
            WRITES[name](x, at)
        WRITES[name](expected, at)
        x.synchronize()
        assert x.ptr == before
    assert not caplog.records
    check(x, expected, place)


def alias_of(native):
    return jax.device_put(native, native.device, may_alias=True)


WAYS_OUT = {
    "native": lambda x: x.native,
    "alias": lambda x: alias_of(x.native),
    "wrap of an alias": lambda x: ud.asarray(alias_of(x.native)),
    "leaf": lambda x: alias_of(jax.tree.leaves(x)[0]),
    "tree": lambda x: jax.device_put(x, may_alias=True),
    "through jit": lambda x: jax.jit(lambda y: y)(x),
    "torch": lambda x: ud.to(x, "torch"),
    "dlpack": torch.from_dlpack,
    "numpy": lambda x: ud.to(x, "numpy"),
    "positive": lambda x: alias_of((+x).native),
    "power": lambda x: alias_of((x**1).native),
    "whole view": lambda x: alias_of(x[...].native),
    "same shape": lambda x: alias_of(ud.reshape(x, x.shape).native),
    "same dtype": lambda x: alias_of(ud.astype(x, x.dtype, copy=False).native),
    "copy": copy.copy,
}


@pytest.mark.parametrize("name", WAYS_OUT)
def test_what_has_been_let_out_never_changes(place, name):
    x = assigned(place)
    kept = WAYS_OUT[name](x)
    x[1] = 1
    x[2] = 2
    assert_same(kept.native if type(kept) is ud.UniArray else kept, GRID)
    assert read(x.native).sum() == 3 * 64


def test_the_users_array_never_changes(place):
    original = make(GRID, place)
    x, second = ud.asarray(alias_of(original)), ud.asarray(original)
    x[0] = 1
    second[...] = original
    second[0] = 2
    x[...] = second
    x[1] = 3
    assert_same(original, GRID)
    assert [read(y.native).sum() for y in (x, second)] == [5 * 64, 2 * 64]


def test_an_array_may_be_assigned_to_itself(place):
    x = assigned(place)
    x[0] = 1
    x[::-1] = x
    x[:, ::-1] = x[::-1].T
    check(x, GRID + (np.arange(64) == 63), place)


def test_a_failed_assignment_loses_nothing(place):
    x = assigned(place)
    with pytest.raises(ValueError, match=r"shape|broadcast"):
        x[np.arange(64) < 3] = np.ones((2, 64)).tolist()
    check(x, GRID, place)


def test_a_trace_keeps_the_values_that_it_closed_over(place):
    x = assigned(place)
    row = jax.jit(lambda at: x[at])
    row(1)
    x[1] = 1
    assert_same(row(1).native, GRID[1])


def test_a_view_survives_the_donation_of_its_value(place):
    x = wrapped(GRID, place)
    view = x[1:]
    jax.jit(lambda y: y + 1, donate_argnums=0)(view)
    check(view, GRID[1:], place)


@pytest.mark.gpu
def test_positions_may_need_64_bits(place):
    if place == "jax:cpu":
        pytest.skip("it takes 4 GiB")
    x = ud.zeros((3, 2**30), dtype="int8", device=place)
    x[0, 0] = 1
    ud.reshape(x, (-1,))[2**31 + 5 : 2**31 + 7] = 7
    check(x[2, 4:8], np.int8([0, 7, 7, 0]), place)


def test_an_array_made_with_x64_keeps_its_width(place):
    with jax.enable_x64(True):
        x = wrapped([1, 2], place, np.int64)
    x[0] = 2**40
    x[[1]] = x[:1]
    check(x, np.array([2**40, 2**40]), place)
