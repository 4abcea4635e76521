"""Host arrays as arguments of `numba.njit` functions."""

import contextlib
import subprocess
import sys

import jax
import jax.numpy as jnp
import numba
import numpy as np
import pytest
import torch
from numba.core.errors import TypingError

import unidev as ud
from tests.support.arrays import assert_same, make, pointer

VALUES = np.array([3, -1, 4, -1], np.float32)


@numba.njit
def sum_positive(values, total):
    for value in values:
        if value > 0:
            total[0] += value


@numba.njit
def first(array):
    return array[0]


def test_a_function_sums_a_wrapped_array_into_a_borrowed_one(host_device):
    original = make([0, 0], host_device, np.float32)
    res = ud.asarray(original)
    with ud.borrow(res, "numba", write=True) as total:
        sum_positive(ud.asarray(make(VALUES, host_device)), total)
    assert_same(res.native, np.float32([7, 0]))
    assert_same(original, np.float32([0 if host_device == "jax:cpu" else 7, 0]))


def test_an_array_off_jaxs_default_device_stays_there():
    with jax.default_device(jax.devices("cpu")[1]):
        res = ud.asarray(jnp.zeros(2))
    with ud.borrow(res, "numba", write=True) as total:
        sum_positive(VALUES, total)
    assert (res.device, res.native.tolist()) == ("jax:cpu:1", [7, 0])


def test_to_gives_a_numpy_array_on_the_same_memory(host_device):
    native = make(VALUES, host_device)
    array = ud.to(native, " Numba ")
    assert (type(array), pointer(array), first(array)) == (np.ndarray, pointer(native), 3)
    assert [ud.explain(native, "numba", copy=copy).action for copy in (None, True)] == ["share", "copy"]


@pytest.mark.parametrize("wrap", [ud.asarray, lambda x: ud.to(x, "numba")], ids=["wrapped", "to"])
def test_a_write_to_jax_memory_fails(wrap):
    original = make([0, 0], "jax:cpu", np.float32)
    with pytest.raises(TypingError, match="readonly"):
        sum_positive(VALUES, wrap(original))
    assert_same(original, np.float32([0, 0]))


def test_a_call_counts_as_a_write():
    tensor = torch.zeros(2)
    shared = ud.asarray(tensor, device="jax")
    assert shared.ptr == tensor.data_ptr()
    sum_positive(VALUES, ud.asarray(tensor))
    assert tensor.tolist() == [7, 0]
    assert tensor._version > 0
    assert_same(shared.native, np.float32([0, 0]))


def test_views_and_pending_negations_are_read_rightly(host_device):
    assert first(ud.asarray(make(VALUES, host_device))[-2::-2]) == 4
    assert first(ud.asarray(torch.tensor([2j]).conj().imag)) == -2


def test_an_array_that_is_returned_or_computed_is_numpys():
    both = numba.njit(lambda x: (x, x + 1))
    same, computed = both(ud.asarray(torch.tensor(VALUES)))
    assert_same(same, VALUES)
    assert_same(computed, VALUES + 1)


def test_a_wrapped_array_goes_on_to_a_function_with_a_signature():
    typed = numba.njit("float32(float32[::1])")(first.py_func)
    assert numba.njit(lambda x: typed(x))(ud.asarray(VALUES)) == 3


def test_parallel_loops_tuples_and_branches_take_wrapped_arrays():
    @numba.njit(parallel=True)
    def add(sources, destination, fresh):
        source = np.ones(4, np.float32) if fresh else sources[0]
        for at in numba.prange(4):
            destination[at] += source[at]

    out = torch.zeros(4)
    for fresh in (False, True):
        add((ud.asarray(VALUES),), ud.asarray(out), fresh)
    assert_same(out, VALUES + 1)


@pytest.mark.parametrize("target", ["numba", "awkward"])
def test_a_capsule_is_taken_in_once(target):
    assert ud.to(VALUES.__dlpack__(), target).tolist() == VALUES.tolist()


def test_a_call_keeps_no_reference():
    native = VALUES.copy()
    array = ud.asarray(native)
    first(array)
    counts = sys.getrefcount(native), sys.getrefcount(array)
    first(array)
    assert (sys.getrefcount(native), sys.getrefcount(array)) == counts


def test_a_gradient_is_not_dropped():
    with pytest.raises(BufferError, match="detach"):
        first(ud.asarray(torch.ones(2, requires_grad=True)))


@pytest.mark.parametrize(
    "array",
    [
        np.zeros(3),
        np.zeros((2, 3), np.int8).T,
        np.zeros((4, 4), bool)[::2, ::2],
        np.broadcast_to(1j, (2, 2)),
        np.zeros(()),
    ],
    ids=["row-major", "column-major", "gapped", "read-only", "0-d"],
)
def test_numba_type_agrees_with_numba(array):
    assert ud.numba_type(array) == numba.typeof(array)


def test_a_function_typed_from_one_array_takes_others_of_that_type(host_device):
    typed = numba.njit((ud.numba_type(ud.asarray(make([0], "jax:cpu", np.float32))),))(first.py_func)
    native = make(VALUES, host_device)
    assert typed(ud.asarray(native)) == typed(ud.to(native, "numba")) == 3
    with pytest.raises(TypeError, match=r"No matching definition.*int32"):
        typed(ud.asarray(make(VALUES, host_device, np.int32)))


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float8_e5m2])
def test_a_dtype_that_numba_lacks_is_named(dtype):
    with pytest.raises(TypeError, match=f"Numba has no dtype {np.dtype(dtype)}"):
        ud.numba_type(np.zeros(2, dtype))


@pytest.mark.parametrize("imports", ["numba, unidev", "unidev, numba"])
def test_either_may_be_imported_first(imports):
    script = f"import {imports}; print(numba.typeof(unidev.asarray([1.5])).dtype)"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "float64\n"


def test_a_broadcast_is_read_only(host_device):
    broadcast = ud.broadcast_to(ud.asarray(make(VALUES[:1], host_device)), (4,))
    assert first(broadcast) == 3
    with pytest.raises(TypingError, match="readonly"):
        sum_positive(VALUES, broadcast)


@numba.njit
def negate_lists(lists):
    for items in lists:
        np.asarray(items)[:] *= -1


@numba.njit
def negate_rows(lists):
    for rows in lists:
        negate_lists(rows)


@pytest.mark.parametrize("target", ["numba", "awkward"])
@pytest.mark.parametrize(
    ("part", "kernel"),
    [(lambda x: x[:, 0], negate_lists), (lambda x: x[0, ::-1], negate_lists), (lambda x: x.T, negate_rows)],
    ids=["column", "reversed", "transposed"],
)
def test_a_kernel_writes_strided_ragged_values(host_device, target, part, kernel):
    expected = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    whole = ud.asarray(make(expected.copy(), host_device))
    with ud.borrow(ud.Ragged(part(whole), [0, 1, 3]), target, write=True) as lists:
        kernel(lists)
    part(expected)[...] *= -1
    assert_same(whole.native, expected)


@pytest.mark.parametrize("write", [False, True])
def test_only_a_borrow_for_writing_lets_a_kernel_change_jaxs_ragged_values(write):
    original = jnp.ones(3)
    ragged = ud.Ragged(original, [0, 1, 3])
    # Numba's typing of `*=` fails with an AttributeError for any read-only array.
    refusal = contextlib.nullcontext() if write else pytest.raises((TypingError, AttributeError))
    with ud.borrow(ragged, "numba", write=write) as lists, refusal:
        negate_lists(lists)
    assert (ragged.values.native.tolist(), original.tolist()) == ([-1 if write else 1] * 3, [1] * 3)
