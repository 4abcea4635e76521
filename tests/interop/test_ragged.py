"""`Ragged`, and the arrays of Awkward and PyArrow."""

import contextlib
import pickle

import awkward as ak
import jax
import jax.numpy as jnp
import numba
import numpy as np
import pyarrow as pa
import pytest
import torch

import unidev as ud
from tests.support.arrays import GPU_NAMES, assert_same, backend_of, make, param, pointer, read

LISTS = [[1.0, 2.0], [], [3.0], [4.0, 5.0, 6.0]]
NESTED = [[[4, 1], [2, -1]], [[0, -1], [1, 1], [3, -1]], [[4, 0]]]
VALUES, OFFSETS = np.arange(1, 7, dtype=np.float32), np.array([0, 2, 2, 3, 6])
REORDER = ak.index.Index(np.array([1, 0, 1]))
each_awkward_backend = pytest.mark.parametrize("backend", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def lists_of(ragged):
    items = read(ragged.values.native).tolist()
    for level in reversed(ragged.offsets):
        offsets = read(level.native).tolist()
        assert (offsets[0], offsets[-1]) == (0, len(items))
        items = [items[start:stop] for start, stop in zip(offsets, offsets[1:], strict=False)]  # noqa: RUF007
    return items


def ragged_on(device):
    return ud.Ragged(make(VALUES, device), make(OFFSETS, device, np.int32))


@each_awkward_backend
def test_an_awkward_array_is_shared(backend):
    array = ak.to_backend(NESTED, backend)
    ragged, node = ud.Ragged.of(array), array.layout
    buffers = [node.content.content.data, node.offsets.data, node.content.offsets.data]
    assert [part.ptr for part in (ragged.values, *ragged.offsets)] == [pointer(buffer) for buffer in buffers]
    assert (len(ragged), lists_of(ragged)) == (3, NESTED)


@each_awkward_backend
@pytest.mark.parametrize(
    "key",
    [
        np.s_[1:],
        np.s_[:1],
        np.s_[1:1],
        np.s_[::-1],
        [2, 0, 2],
        [True, False, True],
        np.s_[:, 1:],
        np.s_[:, :, :1],
        np.s_[:, :, 0],
    ],
    ids=str,
)
def test_sliced_and_indexed_awkward_arrays(backend, key):
    # It is indexed first, since Awkward's own GPU kernels are not what is tested.
    array = ak.Array(NESTED)[key]
    assert lists_of(ud.Ragged.of(ak.to_backend(array, backend))) == array.tolist()


@pytest.mark.parametrize(
    "array",
    [
        ak.Array([[], []]),
        ak.Array([[1, None], [2], [3, 4]])[1:],
        ak.Array([[1], None, [2, 3]])[[2, 0]],
        ak.from_arrow(pa.array(LISTS)),
        ak.to_regular(ak.Array(NESTED), axis=2),
        ak.to_regular(ak.Array([[[1], []], [[2, 3], [4]]]), axis=1),
        ak.Array(np.arange(12).reshape(2, 3, 2)),
        ak.unflatten(np.arange(12)[::2], [1, 5]),
    ],
    ids=[
        "unknown",
        "None sliced off",
        "None indexed off",
        "option",
        "inner regular",
        "outer regular",
        "3-d",
        "strided",
    ],
)
@each_awkward_backend
def test_other_awkward_layouts(array, backend):
    for part in (array, array[1:], array[::-1], ak.Array(ak.contents.IndexedArray.simplified(REORDER, array.layout))):
        assert lists_of(ud.Ragged.of(ak.to_backend(part, backend))) == part.tolist()


@pytest.mark.parametrize("kind", [pa.list_, pa.large_list])
def test_an_arrow_array_is_shared_read_only(kind):
    array = pa.array(LISTS, kind(pa.float32()))
    ragged = ud.Ragged.of(array)
    assert (ragged.offsets[0].ptr, ragged.values.ptr) == (array.buffers()[1].address, array.buffers()[3].address)
    assert (ragged.values.readonly, lists_of(ragged)) == (True, LISTS)
    assert ud.Ragged.of(array[2:]).values.ptr == ragged.values.ptr + 8


@pytest.mark.parametrize(
    "array",
    [
        pa.array(NESTED)[1:],
        pa.array(NESTED)[3:],
        pa.array(NESTED).take([2, 0]),
        pa.array([[None], [1], [2, 3]])[1:],
        pa.array([[], []]),
        pa.array([[True], [False, True]]),
        pa.chunked_array([LISTS, LISTS[2:]]),
        pa.chunked_array([], pa.list_(pa.int8())),
        pa.array(NESTED, pa.list_(pa.list_(pa.int64(), 2)))[1:],
        pa.ListViewArray.from_arrays([2, 0], [1, 3], [1, 2, 3]),
        ak.to_arrow(ak.Array(NESTED)),
    ],
    ids=[
        "slice",
        "empty",
        "take",
        "None sliced off",
        "null",
        "bool",
        "chunks",
        "no chunks",
        "fixed",
        "view",
        "extension",
    ],
)
def test_other_arrow_layouts(array):
    assert lists_of(ud.Ragged.of(array)) == array.to_pylist()


@pytest.mark.parametrize("device", [param("torch:cpu"), param("torch:cuda:0")])
def test_jagged_tensors(device):
    values, offsets = make(np.arange(12.0).reshape(6, 2), device), make(OFFSETS, device)
    whole = torch.nested.nested_tensor_from_jagged(values, offsets)
    assert [part.ptr for part in (ud.Ragged.of(whole).values, *ud.Ragged.of(whole).offsets)] == [
        pointer(values),
        pointer(offsets),
    ]
    part = torch.nested.nested_tensor_from_jagged(values, offsets[1:-1])
    holes = torch.nested.nested_tensor_from_jagged(values, offsets, make([1, 0, 1, 2], device))
    rows = values.tolist()
    assert lists_of(ud.Ragged.of(whole)) == [rows[:2], [], rows[2:3], rows[3:]]
    assert lists_of(ud.Ragged.of(part)) == [[], rows[2:3]]
    assert lists_of(ud.Ragged.of(holes)) == [rows[:1], [], rows[2:3], rows[3:5]]
    with pytest.raises(TypeError, match="transposed"):
        ud.Ragged.of(whole.transpose(1, 2))


def test_a_jagged_tensors_gradient_is_kept_or_refused():
    values = torch.ones(6, requires_grad=True)
    ragged = ud.Ragged.of(torch.nested.nested_tensor_from_jagged(values, torch.tensor(OFFSETS)))
    with pytest.raises(BufferError, match="detach"):
        ud.to(ragged, "awkward")
    (ragged.values * 2).native.sum().backward()
    assert values.grad.tolist() == [2] * 6


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (ak.Array([[{"a": 1}], []]), "records"),
        (ak.Array([{"a": [1]}])[0], "records"),
        (pa.array([[{"a": 1}], []]), "records"),
        (ak.Array([[1, None], []]), "missing values"),
        (ak.Array([[1], None]), "missing values"),
        (ak.mask(ak.Array([[1], [2]]), [True, False]), "missing values"),
        (pa.array([[1, None], []]), "missing values"),
        (pa.array([[1], None]), "missing values"),
        (ak.Array([["a"], []]), "strings"),
        (pa.array([["a"], []]), "string"),
        (ak.Array([[1, [2]]]), "union"),
        (ak.Array([1, 2]), "flat"),
        (pa.array([1, 2]), "flat"),
        (torch.ones(2, 2), "not nested"),
        (LISTS, "not list"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__module__.partition(".")[0],
)
def test_what_is_not_lists_of_numbers_is_refused(x, words):
    with pytest.raises(TypeError, match=words):
        ud.Ragged.of(x)


def test_parts_of_any_frameworks_are_wrapped_where_they_are(device, host_device):
    values, offsets = make(VALUES, device), make(OFFSETS, host_device, np.int32)
    ragged = ud.Ragged(values, offsets)
    assert (ragged.values.ptr, ragged.offsets[0].ptr) == (pointer(values), pointer(offsets))
    assert ud.to(ragged, "awkward").tolist() == LISTS


@pytest.mark.parametrize(
    "offsets",
    [
        OFFSETS.tolist(),
        [OFFSETS],
        (OFFSETS.tolist(),),
        list(OFFSETS),
        OFFSETS.astype(">u2"),
        np.repeat(OFFSETS, 2)[::2],
    ],
    ids=["numbers", "one level", "one level of numbers", "NumPy scalars", "big-endian uint16", "strided"],
)
def test_offsets_as_users_bring_them(offsets):
    assert ud.to(ud.Ragged(VALUES, offsets), "awkward").tolist() == LISTS


@pytest.mark.parametrize(
    ("offsets", "error", "words"),
    [
        ([0, 4, 2, 6], ValueError, "must not decrease, but entry 2 is 2"),
        ([0, -1, 6], ValueError, "must not decrease"),
        ([2, 6], ValueError, "must start at 0"),
        ([0, 7], ValueError, "must end at 6"),
        ([0, 2, 3], ValueError, "must end at 6"),
        ([0.0, 6.0], TypeError, "integers"),
        ([[0, 6]], ValueError, "one dimension"),
        ([], ValueError, "at least one entry"),
    ],
)
def test_bad_offsets_are_refused(device, offsets, error, words):
    with pytest.raises(error, match=words):
        ud.Ragged(make(VALUES, device), make(offsets, device) if offsets else np.array([], int))


def test_the_level_at_fault_is_named():
    with pytest.raises(ValueError, match=r"offsets\[0\] must end at 4"):
        ud.Ragged(VALUES, [[0, 6], OFFSETS])


@pytest.mark.parametrize("offsets", [[0, 9], [-1, 3], [0, 5, 2, 6]])
def test_bad_offsets_inside_an_awkward_array_are_refused(offsets):
    layout = ak.contents.ListOffsetArray(ak.index.Index(np.array(offsets)), ak.contents.NumpyArray(VALUES))
    for node in (layout, ak.contents.ListArray(layout.starts, layout.stops, layout.content)):
        with pytest.raises(ValueError, match="offsets"):
            ud.Ragged.of(node)


def test_to_and_borrow_give_an_awkward_array_on_the_same_memory(device):
    ragged = ragged_on(device)
    copy = False if device == "jax:cuda:0" else None  # CuPy has no read-only arrays.
    assert ud.explain(ragged, "awkward").action == ("share" if copy is None else "copy")
    with ud.borrow(ragged, "awkward") as borrowed:
        for array in (
            borrowed,
            ud.to({"lists": ragged}, "Awkward", copy=copy)["lists"],
            ud.to(ragged, "numba", copy=copy),
        ):
            assert (array.tolist(), ak.backend(array)) == (LISTS, "cuda" if "cuda" in device else "cpu")
            assert pointer(array.layout.content.data) == ragged.values.ptr


def test_a_plain_array_goes_to_awkward(device):
    assert ud.to(make(VALUES.reshape(2, 3), device), "awkward").tolist() == VALUES.reshape(2, 3).tolist()
    with pytest.raises(TypeError, match="Awkward has no dtype bfloat16"):
        ud.to(make(VALUES, device, "bfloat16"), "awkward")


def test_to_a_backend_gives_a_ragged_there(device):
    ragged = ud.to(ud.Ragged(VALUES, OFFSETS), device, dtype="int16")
    assert {ragged.values.device, ragged.offsets[0].device} == {ud.Device(device)}
    assert (ragged.values.dtype, lists_of(ragged)) == (np.int16, LISTS)


def test_copy_is_honoured():
    ragged = ud.Ragged(VALUES.copy(), OFFSETS)
    snapshot = ud.to(ragged, "awkward", copy=True)
    ragged.values[0] = 9
    assert snapshot.tolist() == LISTS
    assert ud.explain(ragged, "jax", copy=False).action == "refuse"
    with pytest.raises(BufferError, match="copy=False"):
        ud.to(ragged, "jax:cpu", copy=False)


@pytest.mark.parametrize("target", [None, "torch"])
def test_a_borrow_for_writing_commits_the_values(device, target):
    ragged = ragged_on(device)
    with ud.borrow(ragged, target, write=True) as view:
        view.values[0] = 9
    assert (ragged.values.backend, lists_of(ragged)) == (backend_of(device), [[9, 2], *LISTS[1:]])


@pytest.mark.parametrize("part", [lambda x: x[:, 0], lambda x: x[0, ::-1], lambda x: x.T], ids=["column", "flip", "T"])
def test_awkward_borrows_strided_values_for_writing(device, part):
    expected = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    whole = ud.asarray(make(expected.copy(), device))
    with ud.borrow(ud.Ragged(part(whole), [0, 1, 3]), "awkward", write=True) as lists:
        ak.to_buffers(lists)[2]["node1-data"][...] *= -1
    part(expected)[...] *= -1
    assert_same(whole.native, expected)


@jax.jit
def list_sums(ragged):
    values, offsets = ragged.values.native, ragged.offsets[0].native
    segments = jnp.repeat(jnp.arange(len(ragged)), jnp.diff(offsets), total_repeat_length=len(values))
    return jax.ops.segment_sum(values, segments, len(ragged))


@each_awkward_backend
def test_segment_sums_in_jax(backend):
    array = ak.to_backend(ak.values_astype([[7.0], *LISTS], np.float32), backend)[1:]
    ragged = ud.to(ud.Ragged.of(array), "jax")
    assert (ragged.values.device.kind, ragged.offsets[0].dtype) == (backend, np.int32)
    assert_same(list_sums(ragged), np.float32([3, 0, 3, 15]))


def test_it_is_a_pytree():
    ragged = ragged_on("jax:cpu")
    assert [isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ragged)] == [True, True]
    doubled = jax.jit(lambda r: ud.Ragged(r.values + r.values, r.offsets))(ragged)
    assert lists_of(doubled) == [[2 * value for value in items] for items in LISTS]
    gradient = jax.grad(lambda r: list_sums(r)[3], allow_int=True)(ragged)
    assert_same(gradient.values.native, np.float32([0, 0, 0, 1, 1, 1]))
    assert_same(list_sums(ragged_on("torch:cpu")), np.float32([3, 0, 3, 15]))
    assert "float32" in repr(jax.eval_shape(lambda r: r, ragged))


def test_it_is_a_container_and_no_array():
    ragged = ud.Ragged.of(ak.Array(NESTED))
    assert repr(ragged) == "Ragged(3 * var * var * int64, device='numpy')"
    assert lists_of(pickle.loads(pickle.dumps(ragged))) == NESTED
    for use in (ud.asarray, np.asarray):
        with pytest.raises(TypeError, match="not one array"):
            use(ragged)


@each_awkward_backend
@pytest.mark.parametrize(
    "array", [ak.Array([1, 2]), ak.Array([[1, 2], [3, 4]]), ak.Array(np.ones((2, 3))), ak.Array([[], []])], ids=str
)
def test_a_regular_awkward_array_goes_through_asarray(array, backend):
    array, expected = ak.to_backend(array, backend), np.asarray(array)
    wrapped = ud.asarray(array, copy=False)
    assert_same(wrapped.native, expected)
    *_, values = ak.to_buffers(array, backend=backend)[2].values()
    assert not expected.size or wrapped.ptr == pointer(values)


def test_a_flat_arrow_array_goes_through_asarray():
    array = pa.array(VALUES)[1:]
    wrapped = ud.asarray(array, copy=False)
    assert (wrapped.ptr, wrapped.readonly) == (pointer(VALUES) + 4, True)
    assert_same(ud.to(pa.array([[1, 2], [3, 4]], pa.list_(pa.int8(), 2)), "torch"), np.int8([[1, 2], [3, 4]]))
    assert_same(ud.to(pa.FixedShapeTensorArray.from_numpy_ndarray(np.ones((2, 3, 4))), "numpy"), np.ones((2, 3, 4)))


@pytest.mark.parametrize(
    "array",
    [
        pa.array([True, False]),
        pa.chunked_array([[1], [2]]),
        pa.array([5, 5]).dictionary_encode(),
        ak.Array([[1], [2], [3]])[[2, 0]],
    ],
    ids=["bits", "chunks", "dictionary", "indexed"],
)
def test_values_that_must_be_gathered_are_a_copy(array):
    assert ud.to(array, "numpy").tolist() == (array.tolist() if isinstance(array, ak.Array) else array.to_pylist())
    with pytest.raises(BufferError, match="copy=False"):
        ud.asarray(array, copy=False)


@pytest.mark.parametrize("library", [ak.Array, pa.array])
def test_asarray_refuses_ragged_and_missing_values(library):
    with pytest.raises(TypeError, match=r"Ragged\.of"):
        ud.asarray(library(LISTS))
    with pytest.raises(TypeError, match="missing values"):
        ud.asarray(library([1.0, None]))


TYPED_FROM = [[[0, 1], [2, 3]], [[4, 5]]]


def test_the_type_is_awkwards_own_and_serves_njit():
    kind = ud.numba_type(ud.Ragged.of(ak.Array(TYPED_FROM)))
    assert kind == ak.Array(NESTED).numba_type == ud.numba_type(ak.Array(NESTED))
    last = numba.njit((kind,))(lambda lists: lists[1][2][0])
    assert last(ud.to(ud.Ragged.of(ak.Array(NESTED)), "numba")) == 3


def zero_first(lists):
    np.asarray(lists[0])[0] = 0


def first(lists):
    return lists[0][0]


@pytest.mark.parametrize("source", ["jax", "arrow", "read-only", "further axes"])
def test_a_compiled_function_cannot_change_read_only_lists(source):
    frozen = VALUES.copy()
    frozen.flags.writeable = False
    ragged = {
        "jax": lambda: ragged_on("jax:cpu"),
        "arrow": lambda: ud.Ragged.of(pa.array(LISTS, pa.list_(pa.float32()))),
        "read-only": lambda: ud.Ragged(frozen, OFFSETS),
        "further axes": lambda: ud.Ragged(frozen[:, None], OFFSETS),
    }[source]()
    write = numba.njit(zero_first)
    with ud.borrow(ragged, "numba") as borrowed:
        for lists in (borrowed, ud.to(ragged, "awkward"), ud.to(ragged, "numba", copy=False)):
            for part in (lists, lists[2:]):
                with pytest.raises(numba.TypingError, match="readonly"):
                    write(part[0] if source == "further axes" else part)
    assert_same(ragged.values.native.reshape(-1), VALUES)


def test_a_compiled_function_writes_inside_a_borrow_for_writing_and_to_writable_lists(host_device):
    ragged, write = ragged_on(host_device), numba.njit(zero_first)
    with ud.borrow(ragged, "numba", write=True) as lists:
        write(lists)
    assert lists_of(ragged) == [[0, 2], *LISTS[1:]]
    with pytest.raises(numba.TypingError) if "jax" in host_device else contextlib.nullcontext():
        write(ud.to(ragged, "numba")[2:])
    assert lists_of(ragged)[2] == ([3] if "jax" in host_device else [0])


def test_only_a_function_that_cannot_write_compiles_for_unwritable_lists():
    from unidev._interop.numba.lists import unwritable

    kind = unwritable(ud.numba_type(ragged_on("numpy")))
    numba.njit(first).compile((kind,))
    with pytest.raises(numba.TypingError, match="readonly"):
        numba.njit(zero_first).compile((kind,))


def test_a_compiled_function_reads_read_only_lists_where_they_are():
    ragged = ragged_on("jax:cpu")
    lists = ud.to(ragged, "numba")
    read = numba.njit(lambda lists: (np.asarray(lists[0]).ctypes.data, np.array(lists[0]).sum(), lists[1:]))
    address, total, rest = read(lists)
    assert (address, total, rest.tolist()) == (ragged.values.ptr, sum(LISTS[0]), LISTS[1:])
    with pytest.raises(numba.TypingError, match="readonly"):
        numba.njit(zero_first)(rest[1:])
    typed = numba.njit((ud.numba_type(ragged),))(first)
    writable = ud.to(ud.Ragged(VALUES.copy(), ragged.offsets), "numba")
    assert typed(lists) == typed(writable) == numba.njit(lambda lists: typed(lists))(writable) == LISTS[0][0]


def test_only_the_read_only_field_of_records_is_refused():
    records = ak.Array({"fixed": ud.to(ragged_on("jax:cpu"), "numba"), "free": LISTS})
    write = numba.njit(zero_first)
    numba.njit(lambda records: write(records.free))(records)
    assert records.free[0, 0] == 0
    with pytest.raises(numba.TypingError, match="readonly"):
        numba.njit(lambda records: write(records.fixed))(records)


def test_a_single_record_is_as_read_only_as_its_array():
    record = ak.Array({"fixed": ud.to(ragged_on("jax:cpu"), "numba"), "free": LISTS})[0]
    fill = numba.njit(lambda values: np.asarray(values).fill(0))
    numba.njit(lambda record: fill(record.free))(record)
    with pytest.raises(numba.TypingError, match="readonly"):
        numba.njit(lambda record: fill(record.fixed))(record)
    assert record.tolist() == {"fixed": LISTS[0], "free": [0, 0]}


@pytest.mark.gpu
def test_a_kernel_cannot_change_jaxs_lists():
    from tests.support.numba_kernels import cuda

    ak.numba.register_and_check()  # Until then Awkward has no `numba.cuda`.
    ragged, write = ragged_on("jax:cuda:0"), cuda.jit(zero_first, extensions=[ak.numba.cuda])[1, 1]
    original = ragged.values.native
    plain = ud.numba_type(ud.Ragged(VALUES.copy(), ragged.offsets))
    typed = cuda.jit((plain,), extensions=[ak.numba.cuda])(zero_first)[1, 1]
    with ud.borrow(ragged, "awkward") as borrowed:
        for lists in (ragged, borrowed, ud.to(ragged, "numba", copy=False)):
            with pytest.raises(Exception, match="readonly"):
                write(lists)
            with pytest.raises(ud.ReadOnlyError):
                typed(lists)
        with pytest.raises(Exception, match="readonly"):
            write(borrowed[2:])
    write(ud.to(ragged, "numba"))  # That is a copy.
    cuda.synchronize()
    assert lists_of(ragged) == LISTS
    with ud.borrow(ragged, "numba", write=True) as lists:
        write(lists)
    assert lists_of(ragged) == [[0, 2], *LISTS[1:]]
    assert_same(original + 0, VALUES)


@pytest.mark.gpu
def test_a_launch_is_a_write_only_if_the_kernel_can_write(typed_kernel, x64):
    from tests.support.numba_kernels import cuda

    ragged = ragged_on("cupy:cuda:0")
    in_jax = ragged.values.to_device("jax")
    cuda.jit(zero_first)[1, 1](ragged)
    assert lists_of(ragged) == [[0, 2], *LISTS[1:]]
    assert_same(in_jax.native, VALUES)
    lists, totals = on_gpu(NESTED, "jax:cuda:0"), ud.asarray(make([0, 0, 0], GPU_NAMES[0]))
    with ud.trace() as trace:
        typed_kernel[1, 4](lists, totals)
    assert_same(totals.native, [6, 3, 4])
    assert not [event for event in trace.events if event.kind == "copy"]


@pytest.fixture(scope="module")
def typed_kernel():
    from tests.support.numba_kernels import cuda, sum_lists

    signature = (ud.numba_type(ud.Ragged.of(ak.Array(TYPED_FROM))), numba.int64[::1])
    return cuda.jit(signature, extensions=[ak.numba.cuda])(sum_lists)


def on_gpu(lists, device=GPU_NAMES[0]):
    return ud.to(ud.Ragged.of(ak.Array(lists)), device)


@pytest.mark.parametrize("side_stream", [False, True])
@pytest.mark.parametrize("way", ["as it is", "to", "borrow"])
def test_a_typed_kernel_takes_any_array_of_its_type(typed_kernel, gpu_device, way, side_stream, x64):
    stream = numba.cuda.stream() if side_stream else 0
    for lists in (NESTED, TYPED_FROM, NESTED[1:]):
        ragged, totals = on_gpu(lists, gpu_device), ud.asarray(make([0] * len(lists), GPU_NAMES[0]))
        with ud.borrow(ragged, "awkward", stream=stream) as borrowed:
            argument = {"as it is": ragged, "to": ud.to(ragged, "awkward", stream=stream), "borrow": borrowed}[way]
            typed_kernel[1, 4, stream](argument, totals)
        assert_same(totals.native, [sum(map(sum, outer)) for outer in lists])


@pytest.mark.gpu
def test_a_ragged_argument_needs_no_signature_or_extension():
    from tests.support.numba_kernels import cuda, sum_lists

    totals = make([0, 0, 0], GPU_NAMES[0])
    cuda.jit(sum_lists)[1, 4](ud.Ragged.of(ak.to_backend(NESTED, "cuda")), totals)
    assert_same(totals, [6, 3, 4])


@pytest.mark.gpu
@pytest.mark.parametrize("lists", [[[[0.5]]], [[1], [2, 3]]], ids=["dtype", "depth"])
def test_a_wrong_type_is_refused(typed_kernel, lists):
    totals = make([0, 0], GPU_NAMES[0])
    for argument in (on_gpu(lists), ud.to(on_gpu(lists), "awkward"), ud.asarray(totals)):
        with pytest.raises((TypeError, numba.core.errors.NumbaTypeError), match="does not match"):
            typed_kernel[1, 2](argument, totals)


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["as it is", "borrow"])
def test_a_kernel_on_a_side_stream_follows_the_write_of_the_values(typed_kernel, way):
    from tests.support import numba_kernels, races

    writer, side = races.Lane("cupy"), races.Lane("cupy")
    launch = typed_kernel[1, 4, numba_kernels.on(side.stream)]

    def attempt(way):
        array, totals = ak.to_backend(NESTED, "cuda"), numba.cuda.device_array(3, np.int64)
        ragged = ud.Ragged.of(array)
        assert array.numba_type  # Its tables of pointers are made now, so that only the values race.
        races.drain()
        writer.stall()
        with writer.current():
            ragged.values[...] = 1
        if way == "borrow":
            with ud.borrow(ragged, "awkward", stream=side.stream) as borrowed:
                launch(borrowed, totals)
        else:
            launch(ragged if way == "as it is" else array, totals)
        races.drain()
        return totals.copy_to_host().tolist()

    assert races.outcomes(lambda: attempt(way)) == [[4, 6, 2]] * 3
    assert races.outcomes(lambda: attempt("Awkward's own")) == [[6, 3, 4]] * 3
