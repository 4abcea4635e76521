"""Indexing and assignment have NumPy's meaning on every backend."""

import numpy as np
import pytest

import unidev as ud
from tests.support.arrays import HOST_NAMES, make
from tests.support.wrapped import GPU_AND_HOST, PAIRS, check, wrapped

s_ = np.s_
CUBE = np.arange(60, dtype=np.float32).reshape(3, 4, 5)
ROWS, COLUMNS = np.array([True, False, True]), np.array([False, True, True, False, True])

KEYS = [
    1,
    (),
    ...,
    None,
    s_[-1, -2, -3],
    s_[np.int8(1), np.uint64(2)],
    s_[::-1],
    s_[2:0:-1, None, ::-3, 1],
    s_[..., 4::-2],
    s_[-100:100, 100:-100:-1],
    s_[1:1, ::-1],
    s_[0, 0, 0, ...],
    s_[[2, -3]],
    s_[[]],
    s_[range(2), 1],
    s_[0, :, [1, 2]],
    s_[:, 0, [1, 2]],
    s_[::-1, [[0], [3]], [1, -1]],
    s_[[0, 2], ::-2, [4, 1]],
    s_[:, [0, 2], ..., [4, 1]],
    s_[:, [0, 2], None, [4, 1]],
    s_[np.array(1), ::-1],
    s_[np.array(1), 2, np.array(-1)],
    s_[np.array([2, 0], np.uint8)],
    s_[ROWS],
    s_[ROWS.tolist(), 1],
    s_[None, ::-1, 1:3, COLUMNS],
    s_[ROWS, :, [1, 3]],
    s_[ROWS, :, np.array([True, False, False, False, True])],
    s_[:, CUBE[0] % 3 == 0],
    s_[CUBE > 20],
    s_[CUBE < 0],
    True,
    False,
    s_[1, np.array(True), ::-1],
    s_[:, True, :, [0, 1]],
]


def key_on(key, device):
    parts = key if isinstance(key, tuple) else (key,)
    narrow = {np.dtype("int64"): np.int32}
    return tuple(make(p, device, narrow.get(p.dtype)) if isinstance(p, np.ndarray) else p for p in parts)


@pytest.mark.parametrize("key", KEYS, ids=range(len(KEYS)))
def test_a_key_selects_and_assigns_what_it_does_in_numpy(device, key):
    for native_key in (key, key_on(key, device)):
        x, expected = wrapped(CUBE, device), CUBE.copy()
        check(x[native_key], CUBE[key], device)
        shape = CUBE[key].shape
        full = -np.arange(CUBE[key].size, dtype=np.float32).reshape(shape)
        for value in (full, 7, *([full[(0,) * (len(shape) - 1)]] if len(shape) > 1 and full.size else [])):
            x[native_key] = value if isinstance(value, int) else wrapped(value, device)
            expected[key] = value
            check(x, expected, device)


@pytest.mark.parametrize(
    "key",
    [3, -4, s_[0, 4], s_[::-1, 0, 5], s_[0, 0, 0, 0], s_[::-1, ..., ...], 1.0, "a", 2**70, [0.5], [3], [[-4]],
     np.array(3), np.array([2**32]), np.array([2**63], np.uint64),
     s_[[0, 1], [0, 1, 2]], ROWS[:2],],
    ids=lambda key: " ".join(repr(key).split()),
)  # fmt: skip
def test_a_bad_key_raises_and_changes_nothing(device, key):
    x = wrapped(CUBE, device)
    with pytest.raises(IndexError):
        x[key]
    with pytest.raises(IndexError):
        x[key] = 0
    check(x, CUBE, device)


def test_a_mask_must_fit_the_other_index_arrays(device):
    with pytest.raises(IndexError):
        wrapped(CUBE, device)[ROWS, [0, 1, 2]]


@pytest.mark.parametrize("source", HOST_NAMES)
def test_a_host_index_array_is_checked(device, source):
    with pytest.raises(IndexError):
        wrapped(CUBE, device)[make([0, 3], source, np.int32)]


@pytest.mark.parametrize(("device", "source"), PAIRS + GPU_AND_HOST)
def test_an_index_array_may_be_of_any_framework(device, source):
    values = np.arange(300, dtype=np.float32)
    x = wrapped(values, device)
    for dtype in ("int8", "uint8", "uint32", *(() if "jax" in source else ("int64", "uint64"))):
        index = np.array([5, 0 if dtype[0] == "u" else -1], dtype)
        for given in (make(index, source), wrapped(index, source)):
            check(x[given], values[index], device)
            x[given] += 1
            values[index] += 1
    x[make(values < 3, source)] = -1
    check(x, np.where(values < 3, np.float32(-1), values), device)


@pytest.mark.parametrize(("gpu", "host"), GPU_AND_HOST)
def test_only_indices_and_scalars_pass_from_the_host_to_a_gpu(gpu, host):
    with pytest.raises(ValueError, match="to_device"):
        wrapped(CUBE, host)[make([0], gpu, np.int32)]
    with pytest.raises(ValueError, match="to_device"):
        wrapped(CUBE, gpu)[0] = make(CUBE[0], host)
    with pytest.raises(ValueError, match="to_device"):
        wrapped(CUBE, host)[0] = make(CUBE[0], gpu)


@pytest.mark.parametrize(
    "dtype", ["bool", "uint8", "uint16", "uint32", "uint64", "float16", "bfloat16", "float8_e4m3fn", "complex64"]
)
def test_every_dtype_is_indexed_and_assigned(device, dtype, x64):
    if "cupy" in device and "float8" in dtype:
        pytest.skip("CuPy has no float8")
    expected = np.arange(6).astype(dtype)
    x, top = wrapped(expected, device), np.iinfo(dtype).max if dtype[0] == "u" else 1
    for key in (s_[::-2], [4, 1], np.arange(6) > 3, 0):
        check(x[key], expected[key], device)
        x[key] = expected[key] = top
        check(x, expected, device)
    x[4:] = expected[4:] = [0, 1]
    x[[0, 1]], expected[[0, 1]] = x[3:1:-1], expected[3:1:-1]
    check(x, expected, device)


@pytest.mark.parametrize(("device", "source"), PAIRS)
@pytest.mark.parametrize("key", [s_[:3], s_[2::-1], [3, 0, 1]], ids=str)
def test_a_value_of_another_dtype_or_framework_is_cast(device, source, key):
    wide = "32" if "jax" in source else "64"
    for dtype, other in (("int32", "float" + wide), ("float32", "int" + wide), ("bool", "float32")):
        expected, value = np.zeros(4, dtype), np.array([[1.75, -2.5, 0]]).astype(other)
        x = wrapped(expected, device)
        x[key], expected[key] = make(value, source), value
        check(x, expected, device)


def test_scalars_and_lists_convert_as_in_numpy(device):
    x = wrapped(np.zeros(5), device, np.uint8)
    x[0], x[1], x[2:4], x[[4]] = 2.9, True, [[7, 8]], np.float64(200.5)
    for key in (0, s_[::-1], [0, 1]):
        for value, error in ((256, OverflowError), (-1, OverflowError), (1j, TypeError), (None, TypeError)):
            with pytest.raises(error):
                x[key] = value
    with pytest.raises(TypeError, match="real"):
        x[:1] = make([1j], device, np.complex64)
    check(x, np.array([2, 1, 7, 8, 200], np.uint8), device)


@pytest.mark.parametrize("key", [s_[:2], s_[1::-1], [0, 1], np.arange(4) < 2], ids=str)
def test_a_value_of_the_wrong_shape_raises(device, key):
    x = wrapped(np.zeros(4), device, np.float32)
    for shape in ((3,), (4,), (2, 2)):
        with pytest.raises(ValueError, match=r"shape|broadcast|assign"):
            x[key] = wrapped(np.ones(shape), device, np.float32)
    check(x, np.zeros(4, np.float32), device)


@pytest.mark.parametrize(
    ("target", "source"),
    [(s_[1:], s_[:-1]), (s_[:-1], s_[1:]), (s_[::-1], None), (s_[:], s_[::-1]), (s_[::2], s_[:2048]),
     (s_[5:9], s_[5:9]), (np.arange(4096)[::-1], None), (np.arange(4096) > 0, s_[:-1])],
    ids=range(8),
)  # fmt: skip
def test_an_overlapping_value_is_read_before_it_is_written(device, target, source):
    expected = np.arange(4096, dtype=np.float32)
    x = wrapped(expected, device)
    x[target] = x if source is None else x[source]
    expected[target] = (expected if source is None else expected[source]).copy()
    check(x, expected, device)


def test_a_list_may_hold_arrays(device):
    x = wrapped([2, 0, 3, 1], device, np.int32)
    x[[x[0], x[1]]] = [x[3], 9]
    check(x, np.array([9, 0, 1, 1], np.int32), device)


def test_an_array_may_be_its_own_index(device):
    x = wrapped([2, 0, 3, 1], device, np.int32)
    x[x] = [10, 20, 30, 40]
    check(x, np.array([20, 40, 10, 30], np.int32), device)


def test_one_element_is_a_copy_so_swaps_work(device):
    x = wrapped([1, 2, 3], device, np.int32)
    x[0], x[2] = x[2], x[0]
    items, view = list(x), x[1, ...]
    x[1] = 9
    check(x, np.array([3, 9, 1], np.int32), device)
    assert [int(item) for item in items] == [3, 2, 1]
    assert int(view) == 9


def test_a_read_only_array_refuses_assignment():
    values = np.arange(4.0)
    values.flags.writeable = False
    for device in ("numpy", "torch"):
        x = ud.asarray(values, device=device)
        for view, key in ((x, 0), (x, [0]), (x[::-1], 0), (x[::-1], [0])):
            with pytest.raises(ValueError, match="read-only"):
                view[key] = 9
    assert values.tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("key", [[], CUBE < 0, False, s_[1:1]], ids=["list", "mask", "false", "slice"])
def test_an_empty_selection_stays_off_jaxs_default_device(key):
    x = ud.asarray(CUBE, device="jax:cpu:1")
    assert x[key].device == x[key].copy().device == "jax:cpu:1"
