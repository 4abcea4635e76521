"""NumPy's everyday calls, each beside NumPy's own result. `UNIDEV_TEST_EVERY_CALL=1` leaves none out on JAX."""

import operator
import os
import pickle
from pathlib import Path

import jax
import numpy as np
import pytest
import torch

import unidev as ud
from docs import generate_numpy
from tests.support.arrays import assert_same, make, param, read
from tests.support.numpy_calls import CALLS, DATA, check, functions_in
from unidev._array import dispatch, operands
from unidev._interop.numpy import arguments, numerics, protocols

# From `python -m docs.generate_numpy --count`, with SciPy 1.17, scikit-learn 1.9 and xarray 2026.9.
COMMONEST = [
    operator.attrgetter(name)(np) for name in Path(__file__).with_name("commonest_numpy_calls.txt").read_text().split()
]
# JAX compiles each step of a call, so it gets only the first call of each of the commonest functions.
FIRST_CALLS = {next((call for call in CALLS if function in functions_in(call)), None) for function in COMMONEST}
# NumPy's own answers are arbitrary here: infinities in a transform or a solver, and shapes that ignore an argument.
LEFT_OUT = {"infinities": ("fft", "linalg", "polyfit"), "empty": ("nanquantile", "nanpercentile", "polyval")}
# torch's operators do not order complex numbers.
LEFT_OUT["complex64"] = (" > 0",)
# These have data in NumPy's arrays, which does not mix with a GPU's.
WITH_HOST_DATA = ("np.isin(np.arange", "np.interp(np.arange", "np.ones((4, 2))")


def failures(calls, data, device, *, may_refuse):
    found = {}
    for call in calls:
        try:
            check(call, data, device)
        except Exception as error:
            if not (may_refuse and isinstance(error, TypeError)):
                found[call] = f"{type(error).__name__}: {error}"
    return found


def assert_none(found):
    assert not found, "".join(f"\n\n{call}\n{error}" for call, error in found.items())


def calls_for(device, data):
    calls = [call for call in CALLS if not any(word in call for word in LEFT_OUT.get(data, ()))]
    if "cuda" in device:  # Text and files are made only of arrays on the host.
        calls = [call for call in calls if not any(word in call for word in ("save", "array_repr", "_str(", "2string"))]
        calls = [call for call in calls if not any(word in call for word in WITH_HOST_DATA)]
    if device.startswith("cupy") and data == "ties":  # It divides by a subnormal number, which CuPy takes for 0.
        calls.remove("np.spacing(x) / np.spacing(x[0])")
    if device.startswith("jax") and os.environ.get("UNIDEV_TEST_EVERY_CALL") != "1":
        calls = [call for call in calls if call in FIRST_CALLS]
    return calls


@pytest.fixture
def recipes_on_numpy(monkeypatch):
    """NumPy's backend follows the recipes too. It shares its overrides with CuPy's, and so stands in for that."""
    monkeypatch.setattr(protocols, "NUMPYS_OWN", set())


@pytest.mark.filterwarnings("ignore:np.append converted:FutureWarning")  # NumPy 2.6 says so of its own result.
@pytest.mark.parametrize("part", range(4))
def test_each_call_gives_numpys_result_on_the_arrays_device(device, part, monkeypatch):
    monkeypatch.setattr(ud.UniArray, "__array__", lambda *args, **options: pytest.fail("it went through NumPy"))
    assert_none(failures(calls_for(device, "float32")[part::4], "float32", device, may_refuse=False))


@pytest.mark.parametrize("data", [data for data in DATA if data != "float32"])
@pytest.mark.parametrize("device", [param("numpy"), param("torch:cpu"), param("cupy:cuda:0")])
@pytest.mark.usefixtures("recipes_on_numpy")
def test_other_kinds_of_data_give_numpys_result_or_a_type_error(device, data):
    may_refuse = data not in ("float64", "ties", "NaN", "infinities")
    assert_none(failures(calls_for(device, data), data, device, may_refuse=may_refuse))


def test_the_spacing_at_zero_is_subnormal(device):
    x = np.array([0, -0.0, 1, -2], "float32")
    assert_same(np.spacing(ud.asarray(make(x, device))).native, np.spacing(x))


def test_no_call_brings_in_an_array_that_a_gpu_would_refuse(monkeypatch):
    """torch's CPU stands in for a GPU, whose arrays do not mix with NumPy's."""

    def require_together(arrays):
        if len({x.device for x in arrays}) > 1:
            raise LookupError

    for module in (arguments, dispatch, operands):
        monkeypatch.setattr(module, "require_together", require_together)
    refused = failures(CALLS, "float32", "torch:cpu", may_refuse=False)
    assert set(refused) == {call for call in CALLS if any(word in call for word in WITH_HOST_DATA)}


def test_the_comparison_can_fail(monkeypatch):
    monkeypatch.setitem(protocols.IMPLEMENTATIONS, np.median, np.mean)
    assert list(failures(["np.median(v)", "np.ptp(v)"], "float32", "torch:cpu", may_refuse=True)) == ["np.median(v)"]


def test_the_200_commonest_are_supported():
    assert len(COMMONEST) == 200
    assert [function for function in COMMONEST if not generate_numpy.is_supported(function)] == []


def test_the_manual_lists_what_is_supported():
    assert generate_numpy.render() == generate_numpy.PAGE.read_text("utf-8"), "run `python -m docs.generate_numpy`"


def test_integers_are_not_rounded_to_float32_on_the_way(device):
    values = np.array([2**24 + 1, 2**24 + 3, 2**24 + 7], "int32")
    n = ud.asarray(make(values, device))
    assert np.histogram(n, [2**24, 2**24 + 1.5, 2**24 + 3, 2**24 + 7])[0].tolist() == [1, 0, 2]
    assert np.interp(n, [2**24, 2**24 + 8], [0, 8]).tolist() == [1, 3, 7]
    assert np.convolve(n, [1, -1], "valid").tolist() == [2, 4]
    assert np.isin(n, [2.0**24, 2.0**24 + 3]).tolist() == [False, True, False]


def test_fmod_is_exact_for_large_integers(device, x64):
    values = np.array([2**62 + 1, -(2**62) - 3, -(2**63)])
    assert np.fmod(ud.asarray(make(values, device)), 10).tolist() == [5, -7, -8]


def test_a_ufunc_computes_in_bfloat16_where_numpy_has_no_loop(device):
    x = ud.asarray(make(np.array([[1, 4], [9, 16]], "float32"), device))
    results = np.sqrt(x, dtype="bfloat16"), np.matmul(x, x, dtype="bfloat16")
    assert [str(result.dtype) for result in results] == ["bfloat16"] * 2
    assert [result.astype("float32").tolist() for result in results] == [[[1, 2], [3, 4]], [[37, 68], [153, 292]]]


def test_a_masked_array_keeps_its_mask_from_either_side(host_device):
    x, masked = ud.asarray(make(np.array([1, 2], "float32"), host_device)), np.ma.array([2, 2], mask=[0, 1])
    assert [(x + masked).tolist(), (masked + x).tolist(), (x < masked).tolist()] == [[3, None], [3, None], [True, None]]
    with pytest.raises(ud.UnsupportedTypeError, match="mask"):
        x += masked


def test_a_long_convolution_is_made_in_pieces(device, monkeypatch):
    monkeypatch.setattr(numerics, "_MOST_PRODUCTS", 12)
    signal, taps = np.arange(10, dtype="int32") ** 2, np.array([1, -2, 5], "int32")
    assert_same(np.convolve(ud.asarray(make(signal, device)), taps).native, np.convolve(signal, taps))


def test_views_show_later_writes(device):
    x = ud.asarray(make(np.zeros((2, 4), "float32"), device))
    views = np.rot90(x), np.hsplit(x, 2)[1], np.lib.stride_tricks.sliding_window_view(x, 2, 1), np.diag(x)
    x += 1
    assert all(read(view.native).all() for view in views)


def test_a_write_on_numpys_backend_does_not_reach_a_jax_array():
    x = ud.asarray(torch.zeros(16)).to_device("numpy")
    shared = ud.asarray(x, device="jax:cpu", copy=False)
    assert shared.ptr == x.ptr
    with pytest.raises(ValueError, match="read-only"):
        np.apply_over_axes(lambda array, axis: array.fill(5), x, 0)
    np.add.at(x, [0, 0], 1)
    assert (float(x.sum()), float(shared.sum())) == (2, 0)


def _loss(x):
    counts = np.zeros_like(x)
    np.add.at(counts, [0, 0, 2], x[:3] ** 2)
    parts = np.median(x), np.quantile(x, 0.3), np.interp(0.5, [0, 1], x[:2]), np.cov(x), np.convolve(x, [1, 2])[2]
    return sum(parts) + counts[0] + np.log(x, out=np.zeros_like(x), where=x > 0).sum()


@pytest.mark.parametrize("framework", ["jax", "torch"])
def test_gradients_pass_through(framework):
    values = np.array([0.5, -1.0, 2.0, -3.0, 1.25], "float32")
    expected = [(_loss(values + step) - _loss(values - step)) / 2e-4 for step in np.eye(5) * 1e-4]
    if framework == "jax":
        gradient = jax.jit(jax.grad(lambda x: _loss(ud.asarray(x)).native))(make(values, "jax:cpu"))
    else:
        x = torch.tensor(values, requires_grad=True)
        (gradient,) = torch.autograd.grad(_loss(ud.asarray(x)).native, x)
    np.testing.assert_allclose(gradient, expected, rtol=1e-4)


def test_a_namespace_has_what_xarray_asks_of_it(device):
    xp = ud.namespace(device)
    padded = xp.pad(np.ones(2, "float32"), 1)
    assert (padded.device, padded.tolist()) == (device, [0, 1, 1, 0])
    assert pickle.loads(pickle.dumps(xp.median)) is xp.median
