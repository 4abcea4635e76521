"""One or more calls of every function of the Array API, and the dtypes that the standard allows in each."""

import operator
from typing import NamedTuple

import numpy as np

import unidev as ud

BOOL = ["bool"]
SIGNED = ["int8", "int16", "int32", "int64"]
INTEGER = [*SIGNED, "uint8", "uint16", "uint32", "uint64"]
FLOAT = ["float32", "float64"]
COMPLEX = ["complex64", "complex128"]
REAL, FLOATING = INTEGER + FLOAT, FLOAT + COMPLEX
NUMERIC = INTEGER + FLOATING
ANY = BOOL + NUMERIC


class Call(NamedTuple):
    """`run(xp, a)` or `run(xp, a, b)`, for arrays of shape (3, 4). `second` names the range of `b`'s values."""

    run: object
    dtypes: list
    second: str = "any"
    # Whether `b` may have another shape, or be a scalar.
    broadcasts: bool = False

    @property
    def arity(self):
        return self.run.__code__.co_argcount - 1


def _unary(names, dtypes):
    def call(name):
        return Call(lambda xp, a: getattr(xp, name)(a), dtypes)

    return {name: call(name) for name in names.split()}


def _binary(names, dtypes, second="any"):
    def function(name):
        return Call(lambda xp, a, b: getattr(xp, name)(a, b), dtypes, second, True)

    def method(name):
        return Call(lambda xp, a, b: getattr(operator, name)(a, b), dtypes, second, True)

    return {name: (method if name.startswith("__") else function)(name) for name in names.split()}


def _calls(dtypes, **runs):
    return {name: Call(run, dtypes) for name, run in runs.items()}


def _reduction(name, dtypes, **options):
    def run(xp, a):
        function = getattr(xp, name)
        return function(a, **options), function(a, axis=-1, keepdims=True, **options)

    return {name: Call(run, dtypes)}


def _definite(xp, a):
    """Hermitian, positive definite and well conditioned."""
    return a @ xp.conj(a.mT) + 100 * xp.eye(3, dtype=a.dtype)


def _sorted_parts(xp, values):
    return xp.sort(xp.real(values)), xp.sort(xp.abs(xp.imag(values)))


def _eig_residual(xp, a):
    matrix = _definite(xp, a)
    values, vectors = xp.linalg.eig(matrix)
    return _sorted_parts(xp, values), matrix @ vectors - vectors * values + 100


def _eigh_product(xp, a):
    values, vectors = xp.linalg.eigh(_definite(xp, a))
    return values, (vectors * values) @ xp.conj(vectors.mT)


def _svd_product(xp, a):
    parts = xp.linalg.svd(a, full_matrices=False)
    return parts.S, (parts.U * parts.S) @ parts.Vh


def _tall(xp, a):
    return (a + 50 * xp.eye(3, 4, dtype=a.dtype)).mT


def _transform(name, dtypes, **options):
    return {f"fft.{name}": Call(lambda xp, a: getattr(xp.fft, name)(a, **options), dtypes)}


CALLS = {
    **_unary("abs conj isfinite isinf isnan negative positive round sign square", NUMERIC),
    **_unary("ceil floor trunc", REAL),
    **_unary("cos cosh exp expm1 sin sinh tan tanh", FLOATING),
    **_unary("acos acosh asin asinh atan atanh log log1p log2 log10 reciprocal signbit sqrt", FLOAT),
    **_unary("imag real", COMPLEX),
    **_unary("bitwise_invert", BOOL + INTEGER),
    **_unary("logical_not", BOOL),
    **_binary("add subtract multiply __sub__", NUMERIC),
    **_binary("divide __truediv__", FLOATING, "nonzero"),
    **_binary("floor_divide remainder __mod__", REAL, "nonzero"),
    **_binary("pow __pow__", REAL, "small"),
    **_binary("equal not_equal __eq__", ANY),
    **_binary("greater greater_equal less less_equal maximum minimum __lt__", REAL),
    **_binary("atan2 copysign hypot logaddexp nextafter", FLOAT, "nonzero"),
    **_binary("bitwise_and bitwise_or bitwise_xor __and__", BOOL + INTEGER),
    **_binary("bitwise_left_shift bitwise_right_shift __rshift__", INTEGER, "small"),
    **_binary("logical_and logical_or logical_xor", BOOL),
    **_reduction("all", ANY), **_reduction("any", ANY), **_reduction("count_nonzero", ANY),
    **_reduction("max", REAL), **_reduction("min", REAL), **_reduction("argmax", REAL), **_reduction("argmin", REAL),
    **_reduction("sum", NUMERIC), **_reduction("prod", NUMERIC), **_reduction("mean", FLOATING),
    **_reduction("std", FLOAT, correction=0.5), **_reduction("var", FLOAT, correction=1),
    **_calls(
        ANY,
        astype=lambda xp, a: xp.astype(a, xp.complex128),
        broadcast_arrays=lambda xp, a, b: xp.broadcast_arrays(a[:, :1], b),
        broadcast_to=lambda xp, a: xp.broadcast_to(a, (2, 3, 4)),
        concat=lambda xp, a, b: (xp.concat([a, b], axis=-1), xp.concat((a, b), axis=None)),
        empty=lambda xp, a: xp.empty((0, 2), dtype=a.dtype),
        empty_like=lambda xp, a: xp.empty_like(a[:0, :]),
        expand_dims=lambda xp, a: xp.expand_dims(a, axis=(0, -1)),
        eye=lambda xp, a: xp.eye(3, 4, k=-1, dtype=a.dtype),
        flip=lambda xp, a: (xp.flip(a), xp.flip(a, axis=-1)),
        full=lambda xp, a: xp.full((3, 4), True, dtype=a.dtype),
        full_like=lambda xp, a: xp.full_like(a, True),
        matrix_transpose=lambda xp, a: xp.matrix_transpose(a),
        moveaxis=lambda xp, a: xp.moveaxis(a[None, ...], (0, 1), (-1, 0)),
        nonzero=lambda xp, a: xp.nonzero(a),
        ones=lambda xp, a: xp.ones((3, 4), dtype=a.dtype),
        ones_like=lambda xp, a: xp.ones_like(a),
        permute_dims=lambda xp, a: xp.permute_dims(a, (1, 0)),
        repeat=lambda xp, a: (xp.repeat(a, 2), xp.repeat(a, xp.asarray([2, 0, 1], dtype=xp.uint16), axis=0)),
        reshape=lambda xp, a: (xp.reshape(a, (-1, 2)), xp.reshape(a.mT, (12,), copy=True)),
        roll=lambda xp, a: (xp.roll(a, 5), xp.roll(a, -1, axis=(0, 1))),
        squeeze=lambda xp, a: xp.squeeze(a[:1, :], axis=0),
        stack=lambda xp, a, b: xp.stack([a, b], axis=-1),
        take=lambda xp, a: xp.take(a, xp.asarray([3, -1, 0], dtype=xp.int8), axis=1),
        take_along_axis=lambda xp, a: xp.take_along_axis(a, xp.asarray([[3], [-1], [0]]), axis=1),
        tile=lambda xp, a: xp.tile(a, (2, 1, 2)),
        tril=lambda xp, a: xp.tril(a, k=1),
        triu=lambda xp, a: xp.triu(a, k=-1),
        unique_all=lambda xp, a: xp.unique_all(a),
        unique_counts=lambda xp, a: xp.unique_counts(a),
        unique_inverse=lambda xp, a: xp.unique_inverse(a),
        unique_values=lambda xp, a: xp.unique_values(a[:1, :1]),
        unstack=lambda xp, a: xp.unstack(a, axis=0),
        where=lambda xp, a, b: xp.where(xp.asarray([True, False, False, True]), a, b),
        zeros=lambda xp, a: xp.zeros((3, 4), dtype=a.dtype),
        zeros_like=lambda xp, a: xp.zeros_like(a),
    ),
    **_calls(
        NUMERIC,
        cumulative_prod=lambda xp, a: xp.cumulative_prod(a, axis=0),
        cumulative_sum=lambda xp, a: xp.cumulative_sum(a, axis=-1, include_initial=True),
        diff=lambda xp, a: xp.diff(a, n=2, prepend=a),
        matmul=lambda xp, a, b: (xp.matmul(a, b.mT), a @ b[0, :]),
        meshgrid=lambda xp, a: xp.meshgrid(a[0, :], a[:, 0]),
        tensordot=lambda xp, a, b: xp.tensordot(a, b, axes=((0,), (0,))),
        vecdot=lambda xp, a, b: xp.vecdot(a, b, axis=-2),
    ),
    **_calls(
        REAL,
        arange=lambda xp, a: xp.arange(100, 3, -7, dtype=a.dtype),
        argsort=lambda xp, a: (xp.argsort(a, axis=0), xp.argsort(a, descending=True)),
        clip=lambda xp, a: (xp.clip(a, 1, 3), xp.clip(a, max=a[0, :])),
        searchsorted=lambda xp, a, b: xp.searchsorted(a[0, :], b, side="right", sorter=xp.argsort(a[0, :])),
        sort=lambda xp, a: (xp.sort(a, axis=0), xp.sort(a, descending=True)),
    ),
    "isin": Call(lambda xp, a, b: xp.isin(a, b), INTEGER),
    "linspace": Call(lambda xp, a: xp.linspace(-1, 2, 4, dtype=a.dtype, endpoint=False), FLOATING),
    "linalg.cross": Call(lambda xp, a, b: xp.linalg.cross(a, b[:, :1], axis=-2), NUMERIC),
    "linalg.diagonal": Call(lambda xp, a: xp.linalg.diagonal(a, offset=1), ANY),
    "linalg.outer": Call(lambda xp, a, b: xp.linalg.outer(a[0, :], b[:, 0]), NUMERIC),
    "linalg.trace": Call(lambda xp, a: xp.linalg.trace(a, offset=-1), NUMERIC),
    **{
        f"linalg.{name}": call
        for name, call in _calls(
            FLOATING,
            cholesky=lambda xp, a: xp.linalg.cholesky(_definite(xp, a), upper=True),
            det=lambda xp, a: xp.linalg.det(_definite(xp, a)),
            eig=_eig_residual,
            eigh=_eigh_product,
            eigvals=lambda xp, a: _sorted_parts(xp, xp.linalg.eigvals(_definite(xp, a))),
            eigvalsh=lambda xp, a: xp.linalg.eigvalsh(_definite(xp, a)),
            inv=lambda xp, a: xp.linalg.inv(_definite(xp, a)),
            matrix_norm=lambda xp, a: (xp.linalg.matrix_norm(a), xp.linalg.matrix_norm(a, ord=-1, keepdims=True)),
            matrix_power=lambda xp, a: [xp.linalg.matrix_power(_definite(xp, a), n) for n in (-1, 0, 1, 2)],
            matrix_rank=lambda xp, a: [xp.linalg.matrix_rank(_tall(xp, a), rtol=rtol) for rtol in (None, 2.0)],
            pinv=lambda xp, a: xp.linalg.pinv(_tall(xp, a)),
            qr=lambda xp, a: operator.matmul(*xp.linalg.qr(a.mT, mode="complete")),
            slogdet=lambda xp, a: xp.linalg.slogdet(_definite(xp, a)),
            solve=lambda xp, a, b: (xp.linalg.solve(_definite(xp, a), b), xp.linalg.solve(_definite(xp, a), b[:, 0])),
            svd=_svd_product,
            svdvals=lambda xp, a: xp.linalg.svdvals(a),
            vector_norm=lambda xp, a: (xp.linalg.vector_norm(a), xp.linalg.vector_norm(a, axis=0, ord=1)),
        ).items()
    },
    **_transform("fft", COMPLEX, n=6), **_transform("ifft", COMPLEX, axis=0, norm="ortho"),
    **_transform("fftn", COMPLEX), **_transform("ifftn", COMPLEX, s=(2, -1), axes=(1, 0)),
    **_transform("rfft", FLOAT, norm="forward"), **_transform("irfft", COMPLEX, n=7),
    **_transform("rfftn", FLOAT), **_transform("ihfft", FLOAT),
    "fft.irfftn": Call(lambda xp, a: xp.fft.irfftn(xp.fft.rfftn(a)), FLOAT),
    "fft.hfft": Call(lambda xp, a: xp.fft.hfft(xp.fft.ihfft(a)), FLOAT),
    **_transform("fftshift", FLOATING), **_transform("ifftshift", FLOATING, axes=0),
    "fft.fftfreq": Call(lambda xp, a: xp.fft.fftfreq(5, d=0.5, dtype=a.dtype), FLOAT),
    "fft.rfftfreq": Call(lambda xp, a: xp.fft.rfftfreq(5, d=0.5, dtype=a.dtype), FLOAT),
}  # fmt: skip


def leaves(result):
    return [leaf for part in result for leaf in leaves(part)] if isinstance(result, tuple | list) else [result]


def assert_agrees(actual, expected, device):
    """Each array of a result is a `UniArray` on `device`, with the shape, dtype and values of the reference."""
    for array, reference in zip(leaves(actual), leaves(expected), strict=True):
        assert type(array) is ud.UniArray
        assert array.device == device
        values, reference = ud.to(array, "numpy"), np.asarray(reference)
        assert (values.shape, array.dtype) == (reference.shape, reference.dtype)
        if reference.dtype.kind in "fc":
            tolerance = 2e-4 if np.finfo(reference.dtype).bits == 32 else 1e-10
            scale = max(1.0, np.abs(reference[np.isfinite(reference)]).max(initial=0) / 100)
            np.testing.assert_allclose(values, reference, rtol=tolerance, atol=tolerance * scale)
        else:
            np.testing.assert_array_equal(values, reference)
