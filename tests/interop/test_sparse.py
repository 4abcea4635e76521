"""Sparse arrays between SciPy, CuPy, torch and JAX."""

import subprocess
import sys
import warnings

import jax
import numpy as np
import pytest
import scipy.sparse
import torch
from jax.experimental.sparse import BCOO, BCSR

import unidev as ud
from tests.support.arrays import GPU_NAMES, HOST_NAMES, assert_same, backend_of, device_of, make, param, pointer, read

pytestmark = pytest.mark.filterwarnings("ignore:Sparse .* is in beta state")

SHAPE = (3, 4)
# The row, the column and the value of each entry, in the order in which they are stored for each major index.
ENTRIES = {
    "canonical": [(0, 1, 1.0), (0, 3, 2.0), (2, 0, 3.0), (2, 1, 4.0)],
    "unsorted": [(2, 1, 4.0), (0, 3, 2.0), (0, 1, 1.0), (2, 0, 3.0)],
    "duplicates": [(0, 1, 0.75), (0, 3, 2.0), (0, 1, 0.75), (2, 0, 3.0), (2, 0, -3.0)],
    "none": [],
}
NAMES = HOST_NAMES + GPU_NAMES
pairs = pytest.mark.parametrize(("source", "target"), [param(a, b) for a in NAMES for b in NAMES])
formats = pytest.mark.parametrize("form", ["coo", "csr", "csc"])


def expected(entries="canonical"):
    dense = np.zeros(SHAPE, np.float32)
    for row, column, value in ENTRIES[entries]:
        dense[row, column] += value
    return dense


def sparse(form, device, entries="canonical", index_dtype=np.int32):
    """Made by its own library, from buffers that hold the entries as they are."""
    backend, major = backend_of(device), int(form == "csc")
    if (backend, form) == ("jax", "csc"):
        pytest.skip("JAX has no CSC")
    listed = ENTRIES[entries] if form == "coo" else sorted(ENTRIES[entries], key=lambda entry: entry[major])
    table = np.array(listed).reshape(-1, 3)
    values, where = make(table[:, 2], device, np.float32), table[:, :2].astype(index_dtype)
    pointers = np.searchsorted(where[:, major], np.arange(SHAPE[major] + 1))
    minor, pointers = (make(each, device, index_dtype) for each in (where[:, 1 - major], pointers))
    if backend == "jax":
        return (
            BCOO((values, make(where, device)), shape=SHAPE)
            if form == "coo"
            else BCSR((values, minor, pointers), shape=SHAPE)
        )
    if backend == "torch":
        indices = [make(where.T, device, np.int64)] if form == "coo" else [pointers, minor]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sparse invariant checks")  # torch 2.11 overlooks the argument.
            return getattr(torch, f"sparse_{form}_tensor")(*indices, values, SHAPE, check_invariants=False)
    module = scipy.sparse if backend == "numpy" else pytest.importorskip("cupyx.scipy.sparse")
    buffers = (values, tuple(make(each, device) for each in where.T)) if form == "coo" else (values, minor, pointers)
    return getattr(module, f"{form}_array")(buffers, shape=SHAPE)


def format_of(x):
    return str(x.layout)[-3:] if isinstance(x, torch.Tensor) else getattr(x, "format", type(x).__name__[1:].lower())


def buffers_of(x):
    """The values first."""
    if not isinstance(x, torch.Tensor):
        names = ("data", "row", "col") if hasattr(x, "row") else ("data", "indices", "indptr")
        return [getattr(x, name) for name in names if hasattr(x, name)]
    if format_of(x) == "coo":
        return [x._values(), *x._indices()]
    return [
        x.values(),
        *((x.col_indices(), x.crow_indices()) if format_of(x) == "csr" else (x.row_indices(), x.ccol_indices())),
    ]


def dense_of(x):
    return x.to_dense() if isinstance(x, torch.Tensor) else x.toarray() if hasattr(x, "toarray") else x.todense()


@pairs
@formats
def test_entries_keep_their_meaning_and_their_format(source, target, form):
    for entries in ENTRIES:
        is_invalid = backend_of(source) == "torch" and form != "coo" and entries in ("unsorted", "duplicates")
        if is_invalid and ("cuda" in source or backend_of(target) == "torch"):
            continue  # torch forbids these, and unidev looks for them only where that is free.
        x = sparse(form, source, entries)
        before = [read(each) for each in buffers_of(x)]
        result = ud.to(x, target)
        assert format_of(result) == ("coo" if (backend_of(target), form) == ("jax", "csc") else form)
        assert {device_of(each) for each in buffers_of(result)} == {target}
        assert_same(dense_of(result), expected(entries))
        if entries != "none":
            assert_same(result @ make(np.eye(4), target, np.float32), expected(entries))
        if backend_of(target) == "torch" and form != "coo":
            values, minor, pointers = buffers_of(result)
            getattr(torch, f"sparse_{form}_tensor")(pointers, minor, values, SHAPE, check_invariants=True)
        if result is not x and hasattr(result, "sum_duplicates"):
            result.sum_duplicates()  # In SciPy and CuPy this works in place.
            for buffer, values in zip(buffers_of(x), before, strict=True):
                assert_same(buffer, values)


@pytest.mark.parametrize(
    ("source", "target"),
    [param(*pair) for a, b in [HOST_NAMES[:2], GPU_NAMES[:2]] for pair in [(a, b), (b, a)]]
    + [param("jax:cpu", "numpy")],
)
@formats
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
def test_each_buffer_that_the_target_can_hold_is_shared(source, target, form, index_dtype, x64):
    x = sparse(form, source, index_dtype=index_dtype)
    count = 1 if form == "coo" and backend_of(source) != "torch" else 3
    shared = [pointer(a) == pointer(b) for a, b in zip(buffers_of(x), buffers_of(ud.to(x, target)), strict=False)]
    assert shared[:count] == [True] * count
    assert ud.explain(x, target).action == ("share" if count == 3 else "copy")
    assert not {*map(pointer, buffers_of(x))} & {*map(pointer, buffers_of(ud.to(x, target, copy=True)))}


@pytest.mark.parametrize(("source", "target"), [param("torch:cpu", "jax:cpu"), param("cupy:cuda:0", "jax:cuda:0")])
def test_jax_shares_only_on_request(source, target):
    x = sparse("csr", source)
    kept, shared = ud.to(x, target), ud.to(x, target, copy=False)
    assert list(map(pointer, buffers_of(shared))) == list(map(pointer, buffers_of(x)))
    buffers_of(x)[0][...] = 0
    buffers_of(ud.to(kept, source))[0][...] = 0
    assert_same(dense_of(kept), expected())


@pytest.mark.parametrize(
    ("form", "entries", "target"),
    [("csr", "unsorted", "torch"), ("coo", "canonical", "torch"), ("csc", "canonical", "jax")],
)
def test_copy_false_refuses_whatever_needs_a_copy(form, entries, target):
    x = sparse(form, "numpy", entries)
    assert (ud.explain(x, target).action, ud.explain(x, target, copy=False).action) == ("copy", "refuse")
    with pytest.raises(ud.CopyNeededError):
        ud.to(x, target, copy=False)


@pytest.mark.parametrize("cls", [BCOO, BCSR])
@pytest.mark.parametrize(
    ("source", "target"), [param("jax:cpu", "numpy"), param("jax:cpu", "torch:cpu"), param("jax:cuda:0", "cupy:cuda:0")]
)
@pytest.mark.parametrize("entries", ["canonical", "none"])
def test_jaxs_padding_is_dropped(cls, source, target, entries):
    result = ud.to(cls.fromdense(make(expected(entries), source), nse=9), target)
    assert len(buffers_of(result)[0]) == len(ENTRIES[entries])
    assert_same(dense_of(result), expected(entries))


def test_jaxs_small_and_negative_indices():
    x = BCOO((make([1, 2], "jax:cpu", "f4"), make([[-1, 100], [0, -2]], "jax:cpu", "i1")), shape=(2, 120))
    assert_same(dense_of(ud.to(x, "numpy")), read(x.todense()))


@formats
def test_a_cast_is_for_the_values_and_follows_the_sum_of_duplicates(host_device, form):
    x = sparse(form, host_device, "duplicates")
    for target in HOST_NAMES:
        result = ud.to({"x": x}, target, dtype={"real floating": "int16", "integral": "int8"})["x"]
        assert_same(dense_of(result), expected("duplicates").astype(np.int16))
        assert read(buffers_of(result)[1]).itemsize >= 4


def test_64_bit_values_and_indices_are_checked_for_jax():
    x = scipy.sparse.csr_array(np.array([[0.1]]))
    with pytest.raises(ud.NarrowingError, match="dtype="):
        ud.to(x, "jax")
    assert_same(ud.to(x, "jax", dtype="float32").todense(), np.float32([[0.1]]))
    assert ud.to(sparse("csr", "numpy", index_dtype=np.int64), "jax").indices.dtype == np.int32
    huge = scipy.sparse.coo_array((np.float32([1]), ([2**40], [0])), shape=(2**41, 1))
    assert ud.explain(huge, "jax").action == "refuse"
    assert ud.to(ud.to(huge, "torch"), "numpy").row.tolist() == [2**40]


def test_sparse_arrays_are_leaves_and_tied_ones_stay_one(host_device):
    x = sparse("csr", host_device)
    result = ud.to({"a": x, "b": [x, np.ones(2, "f")]}, "torch", copy=True)
    assert result["a"] is result["b"][0]
    assert_same(dense_of(result["a"]), expected())


def test_a_matrix_stays_a_matrix_and_coo_has_any_rank():
    assert type(ud.to(scipy.sparse.csr_matrix(expected()), "numpy", copy=True)) is scipy.sparse.csr_matrix
    for values in (expected().ravel(), expected().reshape(3, 2, 2)):
        assert_same(dense_of(ud.to(ud.to(ud.to(scipy.sparse.coo_array(values), "jax"), "torch"), "numpy")), values)


@pytest.mark.parametrize("form", ["coo", "csr"])
def test_a_gradient_is_kept_or_refused(form):
    x = sparse(form, "torch:cpu").requires_grad_()
    with pytest.raises(BufferError, match="detach"):
        ud.to(x, "numpy")
    assert ud.to(x, "torch") is x
    ud.to(x, "torch", dtype="float64").to_dense().sum().backward()
    assert_same(x.grad.to_dense(), np.float32(expected() != 0))
    with pytest.raises(BufferError, match="tracer"):
        jax.jit(lambda x: ud.to(x, "numpy"))(sparse(form, "jax:cpu"))
    assert jax.jit(lambda x: ud.to(x, "jax", dtype="float16"))(sparse(form, "jax:cpu")).dtype == np.float16


REFUSED = {
    "diagonals": (lambda: scipy.sparse.eye_array(2), "torch", "tocoo"),
    "blocks": (lambda: torch.eye(2).to_sparse_bsr((1, 1)), "numpy", "sparse_bsr"),
    "dense axes": (lambda: torch.eye(2).to_sparse(1), "numpy", "1 sparse axes"),
    "batches": (lambda: BCOO.fromdense(np.eye(2), n_batch=1), "numpy", "update_layout"),
    "dtype": (lambda: torch.eye(2).half().to_sparse(), "numpy", "dtype="),
    "target": (lambda: sparse("csr", "numpy"), "numba", "buffers"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_has_no_counterpart_is_refused(name):
    build, target, words = REFUSED[name]
    with pytest.raises(ud.UnsupportedTypeError, match=words):
        ud.to(build(), target)
    assert ud.explain(build(), target).action == "refuse"


def test_a_sparse_array_is_neither_wrapped_nor_borrowed(host_device):
    for use in (ud.asarray, ud.borrow):
        with pytest.raises(ud.UnsupportedTypeError, match=r"sparse.*(to_dense|toarray)"):
            use(sparse("csr", host_device))


@pytest.mark.gpu
def test_a_hand_over_follows_a_write_on_a_busy_stream_without_a_wait():
    from tests.support import races

    lane = races.Lane("torch")

    def attempt(take):
        x = sparse("csr", "torch:cuda:0")
        races.drain()
        with lane.current():
            lane.stall()
            x.values().zero_()
            values = take(x)
        return lane.busy, bool(read(values).any())

    def unordered(x):
        import cupy

        return cupy.asarray(x.values())

    assert races.outcomes(lambda: attempt(lambda x: ud.to(x, "cupy").data)) == [(True, False)] * 3
    assert races.outcomes(lambda: attempt(unordered)) == [(True, True)] * 3


def test_scipy_is_imported_only_for_its_own_arrays():
    program = (
        "import sys, numpy, unidev; unidev.to({'x': numpy.ones(2)}, 'numpy', copy=True);"
        "assert not [name for name in sys.modules if name.startswith('scipy')]"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


def test_the_first_tensor_of_a_process_comes_with_no_warning():
    program = """if True:
        import scipy.sparse, unidev as ud
        for form in ("coo", "csr", "csc"):
            ud.to(scipy.sparse.eye_array(2, format=form), "torch")
    """
    child = subprocess.run([sys.executable, "-W", "error::UserWarning", "-c", program], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
