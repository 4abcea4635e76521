"""Errors that depend on values: at once on the host, and on a GPU when the host next waits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import GPU_NAMES, assert_same, make, param
from tests.support.wrapped import PAIRS, check, wrapped
from unidev._core import runtime

JAX_DEVICES = [param("jax:cpu"), param("jax:cuda:0")]
VALUES = np.arange(12, dtype="f4").reshape(3, 4)
READS = {
    "rows": lambda x, at: x[at],
    "columns": lambda x, at: x[::-1, at + 1],
    "pairs": lambda x, at: x[at * 0, at + 1],
    "take": lambda x, at: np.take(x, at, axis=0),
    "take_along_axis": lambda x, at: np.take_along_axis(x, at[:, None], axis=0),
}


@pytest.mark.parametrize(("device", "other"), PAIRS)
@pytest.mark.parametrize("name", READS)
def test_a_read_out_of_bounds_raises(device, other, name):
    x = wrapped(VALUES, device)
    for outside in 3, -6:
        with pytest.raises(IndexError, match="out of bounds"):
            ud.to(READS[name](x, wrapped([0, outside], other, "i4")), "numpy")
    inside = np.array([2, -3], "i4")
    assert_same(ud.to(READS[name](x, wrapped(inside, other)), "numpy"), READS[name](VALUES, inside))


@pytest.mark.parametrize(("device", "other"), PAIRS)
def test_an_assignment_out_of_bounds_raises_and_changes_nothing(device, other):
    def assign(value, *rows):
        x[wrapped(rows, other, "i4"), wrapped([1, 1], other, "u1")] = value
        x.synchronize()

    x, expected = wrapped(VALUES, device), VALUES.copy()
    for number, value in enumerate([-1, [-2, -2], wrapped([-3], device, "i1")], 1):
        with pytest.raises(IndexError, match="out of bounds"):
            assign(value, 0, 3)
        check(x, expected, device)
        assign(value, 0, -1)
        expected[[0, -1], 1] = -number
        check(x, expected, device)


@pytest.mark.parametrize(("device", "other"), [param("jax:cpu", "torch:cpu"), param("jax:cuda:0", "cupy:cuda:0")])
def test_a_wide_index_is_checked_before_it_is_narrowed(device, other):
    with pytest.raises(IndexError, match="out of bounds"):
        ud.to(wrapped(VALUES, device)[wrapped([2**32 + 1], other)], "numpy")


def test_an_empty_axis_has_no_index(device):
    with pytest.raises(IndexError):
        wrapped([], device, "f4")[wrapped([0], device, "i4")]


@pytest.mark.parametrize("device", [param(name) for name in GPU_NAMES])
def test_one_bad_index_among_many_is_reported_once_and_no_sooner_than_a_wait(device):
    x, good, bad = wrapped(VALUES, device), wrapped([1], device, "i4"), wrapped([7], device, "i4")
    with ud.trace(strict=True):
        results = [x[bad if step == 20 else good] for step in range(50)]
    assert len(runtime.current.pending_checks) == 1
    with pytest.raises(IndexError, match="earlier operation"):
        float(results[0][0, 0])
    assert float(results[0][0, 0]) == 4


@pytest.mark.parametrize("device", JAX_DEVICES)
def test_under_a_trace_jaxs_rule_holds(device):
    def read_and_write(x, at):
        row = x[at]
        x[at] = -1
        return row, x

    row, x = jax.jit(read_and_write)(wrapped(VALUES, device), make([7], device, "i4"))
    check(row, VALUES[2:], device)
    check(x, VALUES, device)


@pytest.mark.parametrize("device", [param("torch:cpu"), param("torch:cuda:0")])
def test_torchs_stand_ins_for_an_index_leave_no_check(device):
    x = wrapped(VALUES, device)
    assert_same(torch.vmap(lambda at: x[ud.asarray(at)].native)(make([[2], [0]], device)), VALUES[[[2], [0]]])
    assert not runtime.current.pending_checks


# Each makes an array of 64 bits from a number, on a device that has only 32.
MAKERS = {
    "number": lambda xp, number, dtype: xp.asarray(number),
    "list": lambda xp, number, dtype: xp.asarray([number]),
    "typed list": lambda xp, number, dtype: xp.asarray([number], dtype=dtype),
    "list with an array": lambda xp, number, dtype: xp.asarray([xp.zeros((), dtype=dtype), number]),
    "list of arrays": lambda xp, number, dtype: xp.asarray([np.array(number)], dtype=dtype),
    "array": lambda xp, number, dtype: xp.asarray(np.array([number])),
    "typed array": lambda xp, number, dtype: xp.asarray(np.array([number]), dtype=dtype),
    "astype": lambda xp, number, dtype: xp.astype(ud.asarray([float(number)]), dtype, device=xp.ones(1).device),
    "full": lambda xp, number, dtype: xp.full(2, number, dtype=dtype),
    "full of an array": lambda xp, number, dtype: xp.full(2, np.array(number), dtype=dtype),
    "full_like": lambda xp, number, dtype: xp.full_like(xp.ones(2), number, dtype=dtype),
    "arange": lambda xp, number, dtype: xp.arange(0, number + number // 2 + number / 4, number, dtype=dtype),
    "linspace": lambda xp, number, dtype: xp.linspace(0, number, 2, dtype=dtype),
    "scalar operand": lambda xp, number, dtype: xp.zeros(1, dtype=dtype) + np.dtype(dtype).type(number),
}


@pytest.mark.parametrize("device", JAX_DEVICES)
@pytest.mark.parametrize("name", MAKERS)
def test_without_x64_floats_round_quietly_and_nothing_overflows(device, name):
    xp = ud.namespace(device)
    for dtype, fits, too_large in ("float64", np.float32(0.1), 1e300), ("int64", np.int32(2**24 + 1), 2**40):
        made = MAKERS[name](xp, 0.1 if dtype == "float64" else int(fits), dtype)
        check(xp.reshape(made, (-1,))[-1], fits, device)
        with pytest.raises(OverflowError, match="x64"):
            MAKERS[name](xp, too_large, dtype)


def test_a_float_becomes_infinite_only_in_a_dtype_that_is_named(device):
    xp = ud.namespace(device)
    with np.errstate(over="ignore"):
        assert float(xp.full((), 1e300, dtype=xp.float32)) == float(xp.asarray([np.inf, np.nan])[0]) == np.inf


def test_torchs_default_float_does_not_overflow():
    for value in 1e300, [1e300]:
        with pytest.raises(OverflowError, match="float32"):
            ud.asarray(value, device="torch:cpu")


@pytest.mark.parametrize("device", JAX_DEVICES)
def test_without_x64_an_integer_result_that_does_not_fit_raises(device):
    large = wrapped([2**30, 2**30, -(2**30)], device, "i4")
    too_large = [
        lambda: ud.sum(large[:2]),
        lambda: ud.sum(large[:2], dtype=ud.int64),
        lambda: ud.sum(ud.full(2**17, 2**16 - 1, dtype=ud.uint16, device=device)),
        lambda: ud.cumulative_sum(large),
        lambda: ud.prod(large[:2]),
        lambda: ud.astype(large * 4.0, ud.int64),
        lambda: ud.astype(-large, ud.uint64),
    ]
    for compute in too_large:
        with pytest.raises(OverflowError, match="x64"):
            compute().synchronize()
    check(ud.sum(large), np.int32(2**30), device)
    check(ud.sum(large[:2], dtype=ud.int32), np.int32(-(2**31)), device)
    assert_same(jax.jit(jax.vmap(ud.sum))(jnp.ones((2, 3), "i4")).native, np.array([3, 3], "i4"))
