import copy
import io
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, has_gpu, make, read
from unidev._array.storage import dump, load

STORED = Path(__file__).parents[1] / "stored"
VALUES = np.arange(24, dtype="float32").reshape(2, 3, 4)
SMALL = np.arange(6).reshape(2, 3)


def round_trip(x, protocol=5):
    return pickle.loads(pickle.dumps(x, protocol))


def out_of_band(x):
    buffers = []
    return pickle.dumps(x, 5, buffer_callback=buffers.append), buffers


def reloaded(x, **changes):
    header, data = dump(x)
    return load(header | changes, data)


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, round_trip, lambda x: round_trip(x, 2)])
def test_a_duplicate_keeps_its_device_and_is_writable_and_independent(device, duplicate):
    x = ud.asarray(make(VALUES, device))
    y = duplicate(x)
    assert (type(y), y.device) == (ud.UniArray, device)
    x += 1
    y *= 2
    assert_same(x.native, VALUES + 1)
    assert_same(y.native, VALUES * 2)


def test_an_array_that_appears_twice_is_duplicated_once():
    x = ud.asarray(VALUES)
    for first, second in (copy.deepcopy([x, x]), round_trip([x, x])):
        assert first is second is not x


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "float16", "bfloat16", "complex64"])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_dtypes_and_shapes_survive(device, dtype, shape):
    values = np.ones(shape, dtype)
    assert_same(round_trip(ud.asarray(values, device=device)).native, values)


@pytest.mark.parametrize(
    "view",
    [
        lambda a: a.transpose(2, 0, 1),
        lambda a: a[::-1, :, ::2],
        lambda a: a[:, 1:2].T,
        lambda a: np.broadcast_to(a[0, 0], (3, 4)),
        lambda a: a.astype(">f4"),
    ],
)
@pytest.mark.parametrize("protocol", [0, 4, 5])
def test_any_layout_survives(view, protocol):
    assert_same(round_trip(ud.asarray(view(VALUES)), protocol).native, view(VALUES).astype("float32"))


def test_a_slice_stores_only_its_own_elements():
    assert len(pickle.dumps(ud.asarray(np.zeros(10**5)[::1000]))) < 1200


@pytest.mark.parametrize("transposed", [False, True])
def test_out_of_band_buffers_are_the_arrays_own_memory(host_device, transposed):
    native = make(VALUES[0], host_device)
    x = ud.asarray(native.T if transposed else native)
    with ud.trace(strict=True):
        data, (buffer,) = out_of_band(x)
    assert len(data) < 250
    assert np.frombuffer(buffer, np.uint8).ctypes.data == x.ptr
    y = pickle.loads(data, buffers=[buffer])
    assert (y.ptr == x.ptr) == (x.backend != "jax")
    assert_same(y.native, read(x.native))


def test_a_writable_array_stays_writable_when_its_buffer_arrives_as_bytes():
    data, buffers = out_of_band(ud.asarray(VALUES.copy()))
    received = bytes(buffers[0])
    y = pickle.loads(data, buffers=[received])
    y += 1
    assert_same(y.native, VALUES + 1)
    assert received == VALUES.tobytes()


def test_a_gradient_is_not_dropped_silently():
    leaf = torch.ones(3, requires_grad=True)
    with pytest.raises(BufferError, match="detach"):
        pickle.dumps(ud.asarray(leaf))
    copy.copy(ud.asarray(leaf)).native.sum().backward()
    assert leaf.grad.tolist() == [1, 1, 1]


def test_a_sharded_array_is_gathered():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
    sharded = jax.device_put(VALUES, jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec("rows")))
    loaded = round_trip(ud.asarray(sharded))
    assert loaded.backend == "jax"
    assert_same(loaded.native, VALUES)


@pytest.mark.parametrize(
    ("name", "device", "expected"),
    [
        ("v1-numpy-int64-protocol2", "numpy", SMALL),
        ("v1-torch-float32-transposed-protocol4", "torch:cpu", SMALL.T.astype("float32")),
        ("v1-jax-bfloat16-protocol5", "jax:cpu", SMALL.astype("bfloat16")),
    ],
)
def test_stored_samples_open(name, device, expected):
    """Never regenerate these files: they stand for what users have on disk."""
    reference = make(expected, device)
    x = pickle.loads((STORED / f"{name}.pickle").read_bytes())
    assert x.device == device
    assert_same(x.native, read(reference))


def test_the_sample_from_a_gpu_opens_with_or_without_one():
    data = (STORED / "v1-cupy-complex64-protocol5.pickle").read_bytes()
    if has_gpu():
        x = pickle.loads(data)
    else:
        with pytest.warns(UserWarning, match="stored from cupy:cuda:0 is loaded as NumPy's"):
            x = pickle.loads(data)
    assert x.backend == ("cupy" if has_gpu() else "numpy")
    assert_same(x.native, (SMALL * 1j).astype("complex64"))


def test_a_pickle_names_only_the_loader():
    named = []

    class Spy(pickle.Unpickler):
        def find_class(self, module, name):
            named.append((module, name))
            return super().find_class(module, name)

    Spy(io.BytesIO(pickle.dumps(ud.asarray(VALUES), 4))).load()
    assert named == [("unidev", "UniArray")]


@pytest.mark.parametrize("absent", ["jax:cuda:99", "torch:cuda:99", "cupy:cuda:99", "jax:cpu:99"])
def test_a_missing_device_gives_numpy_with_a_warning(absent):
    with pytest.warns(UserWarning, match=f"stored from {absent} is loaded as NumPy's") as caught:
        x = reloaded(ud.asarray(VALUES), device=absent)
    assert (x.backend, caught[0].filename) == ("numpy", __file__)
    assert_same(x.native, VALUES)


def test_a_missing_backend_gives_numpy_with_a_warning():
    script = "import pickle, sys; sys.modules['jax'] = None; print(pickle.load(sys.stdin.buffer).native.tolist())"
    data = (STORED / "v1-jax-bfloat16-protocol5.pickle").read_bytes()
    done = subprocess.run([sys.executable, "-c", script], input=data, capture_output=True, check=True, timeout=120)
    assert done.stdout.decode().strip() == str(SMALL.astype(float).tolist())
    assert b"loaded as NumPy's: jax is not installed" in done.stderr


def test_64_bits_are_not_narrowed_where_x64_is_off():
    with jax.enable_x64(True):
        data = pickle.dumps(ud.asarray(make([2**40 + 1], "jax:cpu")))
        assert pickle.loads(data).device == "jax:cpu"
    with pytest.warns(UserWarning, match="x64"):
        assert_same(pickle.loads(data).native, [2**40 + 1])


def test_the_other_byte_order_is_converted():
    values = (VALUES + 1j).astype("complex64")
    other = {"little": "big", "big": "little"}[sys.byteorder]
    assert_same(reloaded(ud.asarray(values.byteswap()), byteorder=other).native, values)


@pytest.mark.parametrize(
    ("changes", "message"), [({"version": 2}, "format 2.*upgrade unidev"), ({"shape": (2, 3, 5)}, "needs 120 bytes")]
)
def test_what_cannot_be_read_is_refused_with_the_cause(changes, message):
    with pytest.raises(pickle.UnpicklingError, match=message):
        reloaded(ud.asarray(VALUES), **changes)


@pytest.mark.parametrize("protocol", [4, 5])
def test_a_jax_array_that_is_loaded_as_numpys_still_takes_assignments(protocol):
    with jax.enable_x64(True):
        data = pickle.dumps(ud.asarray(make([1, 2], "jax:cpu", "int64")), protocol)
    with pytest.warns(UserWarning, match="loaded as NumPy's"):
        x = pickle.loads(data)
    x[0] = 5
    assert x.native.tolist() == [5, 2]


def stored(name):
    return pickle.loads((STORED / f"v1-{name}.pickle").read_bytes())


def test_objects_that_were_stored_under_private_paths_open():
    objects, results = stored("objects"), stored("results")
    for name, expected in {
        "numpy": SMALL.astype("i2"),
        "torch": np.arange(4, dtype="f4"),
        "jax": np.int32([0, 1, 2]),
    }.items():
        assert objects[name].backend == name
        assert_same(objects[name].native, expected)
    assert (objects["device"], objects["class"], objects["plan"].action) == ("cupy:cuda:0", ud.UniArray, "share")
    assert (objects["namespace"], objects["extension"]) == (ud.namespace("jax:cpu"), ud.namespace("numpy").linalg)
    assert_same(objects["ragged"].offsets[0].native, np.int64([0, 2, 2, 5]))
    assert_same(objects["ragged"].values.native, np.arange(5.0))
    assert (results["events"][0].kind, results["totals"]["share"].events) == ("share", 1)
    assert_same(results["eigh"].eigenvalues.native, np.ones(2))
    assert isinstance(results["error"], ud.ExchangeError)
    for name in ("to", "sin", "borrow", "Stream", "runs_on", "trace"):
        assert stored("functions")[name] is getattr(ud, name)

    again = pickle.dumps([objects, results, stored("functions")], 2)
    assert not [name for code, name, _ in pickletools.genops(again) if code.name == "GLOBAL" and "unidev._" in name]


@pytest.mark.parametrize(
    "damage",
    [
        {"byteorder": "littlf"},
        {"byteorder": None},
        {"axes": (0, 0)},
        {"shape": (-2, -3)},
        {"shape": None},
        {"dtype": "floau32"},
        {"device": 1},
    ],
)
def test_a_damaged_header_is_refused(damage):
    header, data = dump(ud.asarray(SMALL))
    with pytest.raises(pickle.UnpicklingError, match="damaged"):
        load(header | damage, data)
