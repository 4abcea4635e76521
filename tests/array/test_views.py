"""Writes pass between an array and its views as in NumPy, whatever the backend can express."""

import gc
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import basic_indices

import unidev as ud
from tests.support.arrays import assert_same, make, param, pointer
from tests.support.wrapped import check, wrapped

GRID = np.arange(12, dtype=np.float32).reshape(3, 4)
TORCH = [param("torch:cpu"), param("torch:cuda:0")]

VIEWS = {
    "row": lambda xp, x: x[1],
    "column": lambda xp, x: x[:, -1],
    "backwards": lambda xp, x: x[::-1, ::-2],
    "twice backwards": lambda xp, x: x[::-1][::-1, 1:],
    "T": lambda xp, x: x.T,
    "mT": lambda xp, x: x[None, ::-1].mT,
    "flat diagonal": lambda xp, x: xp.reshape(x, (-1,))[::5],
    "reshaped slice": lambda xp, x: xp.reshape(xp.reshape(x, (-1,))[1:11], (2, 5)).T[::-2],
    "flat backwards": lambda xp, x: xp.reshape(x[::-1, ::-1], (-1,)),
    "split backwards": lambda xp, x: xp.reshape(x[::-1], (3, 2, 2)),
    "flip": lambda xp, x: xp.flip(x, axis=1),
    "moveaxis": lambda xp, x: xp.squeeze(xp.moveaxis(xp.expand_dims(x, axis=0), 0, 2), axis=2),
    "unstack": lambda xp, x: xp.unstack(x, axis=1)[2],
    "copy: reshaped transpose": lambda xp, x: xp.reshape(x.T, (-1,)),
    "copy: reshaped reversal": lambda xp, x: xp.reshape(x[::-1], (-1,)),
    "copy: index array": lambda xp, x: x[[0, 1]],
}


@pytest.mark.parametrize("name", VIEWS)
def test_writes_pass_both_ways_where_numpy_makes_a_view(device, name):
    results = []
    for xp, x in ((np, GRID.copy()), (ud, wrapped(GRID, device))):
        view, sibling = VIEWS[name](xp, x), x[1:]
        view += 100
        view[..., -1] = -1
        view[view > 105] = -2
        view[[0]] = view[[-1]]
        x *= 2
        x[1] = 7
        results.append((x, view, sibling))
    for expected, actual in zip(*results, strict=True):
        check(actual, expected, device)


def test_real_and_imaginary_parts_are_views(device):
    values = (GRID + 1j * GRID[::-1]).astype(np.complex64)
    results = []
    for xp, z in ((np, values.copy()), (ud, wrapped(values, device))):
        real, imag = xp.real(z[::-1]), xp.imag(z.T)[1:]
        real[0] = -1
        imag[::-1, 0] += real[1, 1:]
        z[1] = 5j
        results.append((z, real, imag))
    for expected, actual in zip(*results, strict=True):
        check(actual, expected, device)


def test_a_broadcast_follows_its_parent_and_is_read_only(device):
    x = wrapped(GRID[0], device)
    for step in (1, -1):
        rows = ud.broadcast_to(x[::step], (3, 4))
        for key in (0, [1], ...):
            with pytest.raises(ValueError, match="read-only"):
                rows[key] = 9
        with pytest.raises(ValueError, match="read-only"):
            rows += 1
        x += step
        check(rows, np.tile(GRID[0, ::step] + (step > 0), (3, 1)), device)


def test_mt_needs_a_matrix(device):
    with pytest.raises(ValueError, match="2 dimensions"):
        wrapped(GRID[0], device).mT  # noqa: B018


def test_a_long_chain_of_views_keeps_only_its_ends(device):
    x = wrapped(GRID, device)
    view = x.T[::-1]
    middle = weakref.ref(view)
    for _ in range(600):
        view = view.T[::-1]
    gc.collect()
    assert middle() is None
    view[0, 0] = -1
    check(x, np.where(GRID == 3, np.float32(-1), GRID), device)


def test_a_view_is_handed_over_with_its_present_values(device):
    x = wrapped(GRID, device)
    view = x[::-1, 1:]
    x += 1
    expected = GRID[::-1, 1:] + 1
    for target in ("numpy", "torch", "jax"):
        assert_same(ud.to(view, target), expected)
    assert_same(np.from_dlpack(view, device="cpu"), expected)


@pytest.mark.parametrize("target", [None, "torch"])
def test_a_borrow_of_a_view_writes_to_its_parent(device, target):
    x, expected = wrapped(GRID, device), GRID.copy()
    with ud.borrow(x[::-1, 1:], target, write=True) as native:
        native[0] = -1
    expected[::-1, 1:][0] = -1
    check(x, expected, device)


@pytest.mark.parametrize("place", TORCH)
def test_a_reversed_tensor_shows_its_memory_and_does_not_pretend_to_share(place):
    x = wrapped(GRID, place)
    view = x[::-1]
    assert (view.ptr, view.strides, view.readonly) == (x.ptr + 32, (-16, 4), False)
    assert pointer(view[::-1].native) == x.ptr
    assert ud.explain(view, "torch").action == "copy"
    for share in (lambda: ud.to(view, "torch", copy=False), lambda: view.__dlpack__(copy=False)):
        with pytest.raises(BufferError, match="negative strides"):
            share()
    if place == "torch:cpu":
        np.asarray(view)[0] = 0
    else:
        interface = view.__cuda_array_interface__
        assert (interface["data"][0], interface["strides"]) == (view.ptr, view.strides)
        view[0] = 0
    check(x, GRID * np.float32([[1], [1], [0]]), place)


@pytest.mark.parametrize("place", TORCH)
def test_views_of_a_jax_array_on_shared_memory_keep_their_values(place):
    source, device = wrapped(GRID, place), place.replace("torch", "jax")
    shared = source.to_device(device)
    assert shared.ptr == source.ptr
    whole, row = ud.reshape(shared, (3, 4)), shared[1]
    source[::-1][1] = -1
    check(whole, GRID, device)
    row[0] = 50
    check(whole, np.where(GRID == 4, np.float32(50), GRID), device)
    check(source, np.where(GRID // 4 == 1, np.float32(-1), GRID), place)


@pytest.mark.parametrize("place", TORCH)
def test_a_reversed_view_sees_native_writes(place):
    tensor = make(GRID, place)
    view = ud.asarray(tensor)[::-1]
    tensor += 1
    check(view, GRID[::-1] + 1, place)


def draw_view(data, array):
    """A function of a namespace and an array."""
    kind = data.draw(st.sampled_from(["index", "index", "permute", "reshape", "flip"]))
    if kind == "index":
        key = data.draw(basic_indices(array.shape, allow_newaxis=True, max_dims=4))
        return lambda xp, x: xp.asarray(x[key])
    if kind == "permute":
        axes = tuple(data.draw(st.permutations(range(array.ndim))))
        return lambda xp, x: xp.permute_dims(x, axes)
    if kind == "flip" and array.ndim:
        axis = data.draw(st.integers(0, array.ndim - 1))
        return lambda xp, x: xp.flip(x, axis=axis)
    shape = data.draw(st.sampled_from([(-1,), *((n, -1) for n in (2, 3, 4) if array.size % n == 0)]))
    return lambda xp, x: xp.reshape(x, shape)


def draw_write(data, models, target):
    """A function of a list of arrays."""
    model, kind = models[target], data.draw(st.sampled_from(["scalar", "add", "view", "mask", "picks"]))
    key, number = data.draw(basic_indices(model.shape)), data.draw(st.integers(100, 200))
    if kind == "picks" and model.size and model.ndim:
        key = data.draw(st.lists(st.integers(0, len(model) - 1), unique=True, min_size=1, max_size=2))
    sources = [at for at, other in enumerate(models) if other.shape == model[key].shape]
    source = data.draw(st.sampled_from(sources)) if kind == "view" and sources else None

    def write(arrays):
        x = arrays[target]
        if kind == "mask":
            x[x % 2 == 0] = number
        elif kind == "add":
            x[key] += number
        elif source is None:
            x[key] = number
        else:
            x[key] = arrays[source].copy() if arrays is models else arrays[source]

    return write


def test_random_programs_of_views_and_writes_agree_with_numpy(device):
    # JAX compiles once for each shape, and CuPy for each rank.
    @settings(max_examples=20 if device.startswith(("jax", "cupy")) else 150)
    @given(st.data())
    def run(data):
        models = [np.arange(24, dtype=np.int32).reshape(2, 3, 4)]
        arrays = [wrapped(models[0], device)]
        for _ in range(4):
            parent = data.draw(st.integers(0, len(models) - 1))
            view = draw_view(data, models[parent])
            models.append(view(np, models[parent]))
            arrays.append(view(ud, arrays[parent]))
            write = draw_write(data, models, data.draw(st.integers(0, len(models) - 1)))
            write(models)
            write(arrays)
        for array, model in zip(arrays, models, strict=True):
            check(array, model, device)

    run()
