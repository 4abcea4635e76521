"""Promotion and precision do not depend on the backend."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import unidev as ud
from tests.support.arrays import assert_same, make, param, read
from tests.support.wrapped import wrapped

JAX_DEVICES = [param("jax:cpu"), param("jax:cuda:0")]
PRODUCTS = {
    "matmul": lambda x: x @ x,
    "einsum": lambda x: ud.einsum("ij,jk", x, x),
    "tensordot": lambda x: ud.tensordot(x, x, axes=1),
    "vecdot": lambda x: ud.vecdot(x[:, None], x.mT),
    "matrix_power": lambda x: ud.linalg.matrix_power(x, 2),
    "dot": lambda x: np.dot(x, x),
}
JOINING = {
    "add": ud.add,
    "maximum": ud.maximum,
    "pow": ud.pow,
    "where": lambda a, b: ud.where(a > 0, a, b),
    "concat": lambda a, b: ud.concat([a, b]),
    "stack": lambda a, b: ud.stack([a, b]),
    "matmul": ud.matmul,
    "vecdot": ud.vecdot,
    "tensordot": lambda a, b: ud.tensordot(a, b, axes=1),
    "einsum": lambda a, b: ud.einsum("i,i", a, b),
    "cross": ud.linalg.cross,
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_float32_products_have_full_precision(gpu_device, name):
    values = np.random.default_rng(0).normal(size=(512, 512)).astype("f4")
    result = ud.to(PRODUCTS[name](wrapped(values, gpu_device)), "numpy")
    np.testing.assert_allclose(result, values.astype("f8") @ values, atol=1e-3)


@pytest.mark.parametrize("name", PRODUCTS)
def test_jax_is_asked_for_full_precision_unless_the_user_has_chosen(name):
    def precisions():
        x = jnp.ones((4, 4))
        traced = jax.make_jaxpr(jax.grad(lambda x: PRODUCTS[name](ud.asarray(x)).native.sum()))(x)
        constant = jax.make_jaxpr(lambda: PRODUCTS[name](ud.asarray(x)).native)()
        return set(re.findall(r"precision=\(?(?:Precision.)?(\w+)", f"{traced}{constant}"))

    assert precisions() == {"HIGHEST"}
    with jax.default_matmul_precision("tensorfloat32"):
        assert precisions() == {"HIGH"}
    assert precisions() == {"HIGHEST"}


@pytest.mark.parametrize("device", JAX_DEVICES)
@pytest.mark.parametrize("name", JOINING)
def test_uint32_with_a_signed_integer_is_refused_without_x64(device, name):
    large, one = wrapped([4_000_000_000] * 3, device, "u4"), wrapped([1] * 3, device, "i1")
    for function in JOINING[name], jax.jit(JOINING[name]):
        with pytest.raises(TypeError, match="x64"):
            function(large, one)
        with jax.enable_x64(True):
            assert function(large, one).dtype == ud.int64


def test_uint32_with_a_signed_integer_is_right_where_no_int64_comes_out(device):
    large, small = wrapped([4_000_000_000], device, "u4"), wrapped([4_000_000_000 - 2**32], device, "i4")
    results = [large > small, small < large, large != small, ud.isin(large, small, invert=True)]
    assert all(bool(result[0]) for result in results)
    assert int(ud.searchsorted(small, large)[0]) == 1
    assert float((large / ud.ones_like(small))[0]) == 4e9


@pytest.mark.parametrize("device", JAX_DEVICES)
@pytest.mark.parametrize("name", JOINING)
def test_a_weakly_typed_array_promotes_by_its_dtype(device, name):
    for value, dtype, narrow in (70000.0, "f4", "f2"), (300, "i4", "i1"):
        with jax.default_device(make(0, device).device):
            weak, other = ud.asarray(jnp.full(3, value)), wrapped([1] * 3, device, narrow)
        expected = JOINING[name](wrapped([value] * 3, "numpy", dtype), wrapped([1] * 3, "numpy", narrow))
        for function in JOINING[name], jax.jit(JOINING[name]):
            result = function(weak, other)
            assert result.dtype == dtype
            np.testing.assert_allclose(ud.to(result, "numpy"), expected.native, rtol=1e-5)


def test_uint32_and_a_signed_integer_have_no_result_type_without_x64():
    with pytest.raises(TypeError, match="x64"):
        ud.namespace("jax:cpu").result_type(ud.uint32, ud.int32)


def test_a_numpy_scalar_promotes_by_its_dtype(device):
    half, small = wrapped([1], device, "f2"), wrapped([100], device, "i1")
    for result in half * np.float32(70000), np.float32(70000) * half, ud.where(half < 0, half, np.float32(70000)):
        assert_same(result.native, np.array([70000], "f4"))
    assert_same((small * np.int16(100)).native, np.array([10000], "i2"))
    half *= np.float32(2)
    assert_same(half.native, np.array([2], "f2"))


@pytest.mark.parametrize("device", JAX_DEVICES)
@pytest.mark.parametrize(
    ("function", "dtype", "scalar"),
    [
        (lambda x, n: x * n, "int32", np.int64(8)),
        (lambda x, n: n * x, "uint32", np.uint64(8)),
        (lambda x, n: x + n, "int32", np.int64(2**30)),
        (lambda x, n: n - x, "int32", np.int64(-(2**30) - 1)),
        (lambda x, n: x**n, "int32", np.int64(2)),
        (lambda x, n: x << n, "int32", np.int64(3)),
        (lambda x, n: x * -2 // n, "int32", np.int64(-1)),
        (np.multiply, "int32", np.int64(8)),
        *((call, "int32", np.int64(8)) for call in (np.dot, np.inner, np.outer, np.multiply.outer, np.kron)),
        (lambda x, n: np.dot(a=x, b=n), "int32", np.int64(8)),
        (lambda x, n: np.tensordot(x, n, 0), "int32", np.int64(8)),
        (lambda x, n: np.einsum("i,->i", x, n), "int32", np.int64(8)),
        (lambda x, n: np.vdot(x[1:], n), "int32", np.int64(8)),
        (lambda x, n: np.add(x, x, dtype=n), "int32", np.int64),
        (lambda x, n: np.multiply(x, 8, dtype=n), "uint32", "uint64"),
        (lambda x, n: np.square(x, dtype=n), "int32", int),
        (lambda x, n: np.matmul(x, x, dtype=n), "int32", np.int64),
        (lambda x, n: np.einsum("i,i", x, x, dtype=n), "int32", np.int64),
        (ud.agnostic(lambda x, n: x * np.int64(8), jit=True), "int32", None),
    ],
)
def test_a_64_bit_numpy_scalar_never_wraps_around_without_x64(device, function, dtype, scalar):
    small = np.array([3, 5], dtype)
    result = function(wrapped(small, device), scalar)
    assert result.device == device
    assert_same(result.native, np.asarray(function(small, scalar), dtype))
    with pytest.raises(OverflowError, match="x64"):
        function(wrapped(np.array([3, 2**30], dtype), device), scalar).synchronize()


@pytest.mark.parametrize("device", JAX_DEVICES)
@pytest.mark.parametrize("dtype", ["float32", "complex64"])
@pytest.mark.parametrize(
    ("function", "scalar"),
    [
        (lambda x, n: x * n, np.float64(1e10)),
        (lambda x, n: n * x, np.complex128(8)),
        (lambda x, n: x / n, np.float64(1e-10)),
        (lambda x, n: x + n, np.float64(3e38)),
        (lambda x, n: x**n, np.float64(2)),
        *((call, np.float64(1e10)) for call in (np.dot, np.inner, np.outer)),
        (lambda x, n: np.multiply(x, 10, dtype=n), np.complex128),
        (ud.agnostic(lambda x, n: x * np.float64(1e10), jit=True), None),
    ],
)
def test_a_64_bit_numpy_scalar_never_makes_a_finite_result_infinite_without_x64(device, dtype, function, scalar):
    small = np.array([3, 5], dtype)
    result = function(wrapped(small, device), scalar)
    ud.testing.assert_close(
        result, np.asarray(function(small, scalar), "complex64" if result.dtype.kind == "c" else dtype)
    )
    with pytest.raises(OverflowError, match="x64"):
        function(wrapped(np.array([3, 1e38], dtype), device), scalar).synchronize()


@pytest.mark.parametrize("device", JAX_DEVICES)
def test_what_is_infinite_in_64_bits_too_is_no_overflow(device):
    x = wrapped(np.float32([np.inf, np.nan, 1]), device)
    assert_same((x * np.float64(2)).native, np.float32([np.inf, np.nan, 2]))
    assert_same((x / np.float64(0)).native, np.float32([np.inf, np.nan, np.inf]))
    assert_same(jax.grad(lambda x: (ud.asarray(x) * np.float64(2)).native.sum())(jnp.ones(2)), np.float32([2, 2]))
    with jax.numpy_dtype_promotion("strict"):
        assert_same((x + np.float64(2)).native, np.float32([np.inf, np.nan, 3]))
    x.synchronize()


def test_numpy_scalars_go_with_floats_and_tracers_without_x64():
    x = ud.asarray(jnp.arange(3))
    assert_same(jax.jit(lambda x: x * np.int64(2))(x).native, np.int32([0, 2, 4]))
    assert_same((x * np.float64(0.5) * np.int64(2)).native, np.float32([0, 1, 2]))
    squares = jax.vmap(jax.jit(lambda row: np.einsum("i,i", row, row, dtype=np.int64)))(x[None])
    assert_same(squares.native, np.int32([5]))


def test_a_weak_scalar_is_an_array_unless_it_is_traced_from_a_python_number():
    half = ud.asarray(jnp.ones(1, "f2"))
    assert_same((half * ud.asarray(jnp.asarray(70000.0))).native, np.array([70000], "f4"))
    assert jax.jit(ud.multiply)(half, 2.0).dtype == (half * 2.0).dtype == ud.float16


def test_what_passes_through_64_bits_works_under_jaxs_transforms():
    def function(n, scale):
        n, xp = ud.asarray(n), ud.namespace("jax")
        exact = ud.var(n) + (n[0] > scale * 2.0**24) + np.isclose(n[0], n[1], 0) + xp.linspace(0, 2, 3)[1]
        return (exact * scale).native

    rows = jnp.array([[2**24 + 1, 2**24]] * 2)
    for transformed in function, jax.jit(function), jax.grad(jax.jit(function), 1), jax.jit(jax.grad(function, 1)):
        assert_same(jax.vmap(transformed)(rows, jnp.ones(2)), np.full(2, 2.25, "f4"))


def test_every_bit_of_an_integer_exponent_counts(device):
    exponents = wrapped([64, 65, 128, 3], device, "i4")
    assert_same((wrapped([0, -1, 1, 5], device, "i4") ** exponents).native, np.array([0, -1, 1, 125], "i4"))
    assert_same((0**exponents).native, np.zeros(4, "i4"))


def test_an_imaginary_number_is_true(device):
    x = wrapped([1j, 2j], device, "c8")
    assert ud.all(x)
    assert ud.any(x)


def test_products_of_every_exact_dtype(host_device):
    truths = wrapped([True] * 256, host_device)
    assert_same(ud.einsum("i,i", truths, truths).native, True)
    matrix = np.array([[300, 1], [1, 2]], "u4")
    assert_same(ud.linalg.matrix_power(wrapped(matrix, host_device), 3).native, matrix @ matrix @ matrix)


def test_a_negative_count_is_refused(device):
    with pytest.raises(ValueError, match="negative"):
        ud.repeat(wrapped([1, 2], device, "i4"), wrapped([2, -1], device, "i4"))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 0, 1])
def test_the_first_nan_is_the_extreme(device, name, axis):
    x = np.array([[1, 5, 2, 0], [np.nan, 0, np.nan, np.nan], [np.nan, 3, np.nan, 9], [np.nan, 4, 1, 2]], "float32")
    found = getattr(ud, name)(make(x, device), axis=axis, keepdims=True)
    np.testing.assert_array_equal(read(found.native), getattr(x, name)(axis, keepdims=True))


@pytest.mark.parametrize("name", ["sort", "std", "tril", "triu", "var", "where"])
def test_bfloat16_stays_bfloat16(device, name):
    x = ud.asarray(make([[3, 1], [1, 3]], device, "bfloat16"))
    assert (ud.where(x > 1, x, 2) if name == "where" else getattr(ud, name)(x)).dtype == x.dtype


def test_bfloat16_is_scanned_and_multiplied_in_stacks(device):
    values = np.arange(8).reshape(2, 2, 2)
    x = make(values, device, "bfloat16")
    assert_same(ud.cumulative_sum(x, axis=1).native, values.cumsum(1).astype("bfloat16"))
    assert_same(ud.cumulative_prod(x, axis=1).native, values.cumprod(1).astype("bfloat16"))
    if device != "numpy":  # Its product of bfloat16 is float32.
        assert_same(ud.matmul(x, x).native, (values @ values).astype("bfloat16"))


@pytest.mark.parametrize("shape", [(3, 0), (0, 3), (2, 0, 3)])
def test_the_norm_of_no_elements_is_zero(device, shape):
    x = make(np.ones(shape), device, "float32")
    for ord in (1, 2, np.inf, "nuc", "fro"):
        assert_same(ud.linalg.matrix_norm(x, ord=ord).native, np.zeros(shape[:-2], "float32"))
    assert_same(ud.linalg.vector_norm(x, ord=np.inf).native, np.float32(0))


@pytest.mark.parametrize("name", ["ifft", "ifftn", "ihfft"])
def test_an_inverse_transform_has_no_pending_conjugation(name):
    assert not getattr(ud.fft, name)(make(np.eye(3), "torch:cpu")).native.is_conj()


@pytest.mark.parametrize("function", [np.rint, np.fabs])
def test_a_large_integer_keeps_its_digits_as_a_float(device, function, x64):
    assert_same(function(wrapped([123456789], device, "int32")).native, np.float64([123456789]))
