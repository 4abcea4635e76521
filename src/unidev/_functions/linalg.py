"""The standard's linear algebra extension. A function of a matrix also takes a stack of them."""

import math
import operator
from typing import Any, Literal, NamedTuple

from unidev._array import dispatch
from unidev._array.array import UniArray
from unidev._array.dtype_rules import complex_dtype
from unidev._array.operands import is_scalar
from unidev._array.sequences import cast
from unidev._array.views import view_of
from unidev._core.dtypes import FLOAT32
from unidev._functions.arguments import (
    AnyArray,
    Axes,
    DTypeLike,
    apply,
    as_array,
    as_matrices,
    as_number,
    axes_in,
    axis_in,
    in_dtype,
    reduce,
    require_choice,
)
from unidev._functions.creation import eye
from unidev._functions.data_types import finfo, result_type
from unidev._functions.linear_algebra import matmul, matrix_transpose, tensordot, vecdot  # noqa: F401
from unidev._functions.manipulation import broadcast_to, moveaxis, reshape
from unidev._functions.searching import count_nonzero
from unidev._functions.statistical import sum as _sum


class EigResult(NamedTuple):
    eigenvalues: UniArray
    eigenvectors: UniArray


class QRResult(NamedTuple):
    Q: UniArray
    R: UniArray


class SlogdetResult(NamedTuple):
    sign: UniArray
    logabsdet: UniArray


class SVDResult(NamedTuple):
    U: UniArray
    S: UniArray
    Vh: UniArray


def _floating(x: UniArray) -> UniArray:
    return in_dtype(x, result_type(x, 1.0)) if x.dtype.kind in "biu" else x


def _of_matrices(name: str, x: AnyArray, *, square: bool = True, **options: Any) -> Any:
    return dispatch.call(f"linalg.{name}", (_floating(as_matrices(x, name, square=square)),), **options)


def _tolerance(matrices: UniArray, rtol: AnyArray | float | None) -> Any:
    if rtol is None:
        return max(matrices.shape[-2:]) * finfo(matrices).eps
    return float(as_number(rtol)) if is_scalar(rtol) else in_dtype(as_array(rtol), finfo(matrices).dtype)


def cholesky(x: AnyArray, /, *, upper: bool = False) -> UniArray:
    """The lower, or else the upper, triangular factor of a positive-definite matrix."""
    result: UniArray = _of_matrices("cholesky", x, upper=upper)
    return result


def cross(x1: AnyArray, x2: AnyArray, /, *, axis: int = -1) -> UniArray:
    """The cross products of the vectors of length 3 along `axis`."""
    first, second = as_array(x1), as_array(x2)
    if any(array.shape[axis_in(axis, array.ndim)] != 3 for array in (first, second)):
        raise ValueError(f"cross needs length 3 along axis {axis}, not the shapes {first.shape} and {second.shape}")
    return moveaxis(apply("linalg.cross", moveaxis(first, axis, -1), moveaxis(second, axis, -1)), -1, axis)


def det(x: AnyArray, /) -> UniArray:
    """The determinant."""
    result: UniArray = _of_matrices("det", x)
    return result


def diagonal(x: AnyArray, /, *, offset: int = 0) -> UniArray:
    """A view of the diagonal that lies `offset` above the main one."""
    return view_of(
        as_matrices(x, "diagonal"),
        lambda device, native: native.diagonal(offset, -2, -1),
        lambda mirror: mirror.diagonal(offset, -2, -1),
    )


def eig(x: AnyArray, /) -> EigResult:
    """The eigenvalues and, in columns, the right eigenvectors. Both are always complex."""
    return EigResult(*[in_dtype(part, complex_dtype(part.dtype)) for part in _of_matrices("eig", x)])


def eigh(x: AnyArray, /) -> EigResult:
    """The ascending eigenvalues and, in columns, the eigenvectors of a symmetric or Hermitian matrix."""
    return EigResult(*_of_matrices("eigh", x))


def eigvals(x: AnyArray, /) -> UniArray:
    """The eigenvalues, which are always complex."""
    values = _of_matrices("eigvals", x)
    return in_dtype(values, complex_dtype(values.dtype))


def eigvalsh(x: AnyArray, /) -> UniArray:
    """The ascending eigenvalues of a symmetric or Hermitian matrix."""
    result: UniArray = _of_matrices("eigvalsh", x)
    return result


def inv(x: AnyArray, /) -> UniArray:
    """The inverse."""
    result: UniArray = _of_matrices("inv", x)
    return result


def matrix_norm(
    x: AnyArray, /, *, keepdims: bool = False, ord: float | Literal["fro", "nuc"] | None = "fro"
) -> UniArray:
    """The Frobenius norm, the nuclear norm, or the norm of order 1, 2 or `inf`, or their negatives."""
    require_choice("ord", ord, ("fro", "nuc", 1, 2, math.inf, -1, -2, -math.inf, None))
    matrices = as_matrices(x, "matrix_norm")
    if ord in ("fro", None) or (not matrices.size and ord not in (-1, -2, -math.inf)):  # Of no elements, all are 0.
        return vector_norm(matrices, axis=(-2, -1), keepdims=keepdims)
    if isinstance(ord, str) or ord in (2, -2) or not matrices.size:
        result: UniArray = _of_matrices("matrix_norm", matrices, square=False, keepdims=keepdims, ord=ord)
        return result
    sums = vector_norm(matrices, axis=-2 if ord in (1, -1) else -1, keepdims=True, ord=1)
    return reduce("max" if ord in (1, math.inf) else "min", sums, (-2, -1), keepdims)


def matrix_power(x: AnyArray, n: int, /) -> UniArray:
    """The matrix multiplied by itself `n` times; for a negative `n`, its inverse."""
    matrices, power = as_matrices(x, "matrix_power", square=True), operator.index(n)
    if power == 0:
        identity = eye(matrices.shape[-1], dtype=matrices.dtype, device=matrices.device)
        return cast(broadcast_to(identity, matrices.shape), matrices.dtype)
    result = base = matrices if power > 0 else inv(matrices)
    for bit in f"{abs(power):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return cast(result, result.dtype) if power == 1 else result


def matrix_rank(x: AnyArray, /, *, rtol: AnyArray | float | None = None) -> UniArray:
    """How many singular values exceed `rtol` times the largest. The default is the longer side times epsilon."""
    matrices = _floating(as_matrices(x, "matrix_rank"))
    values, tolerance = svdvals(matrices), _tolerance(matrices, rtol)
    scale = tolerance if is_scalar(tolerance) else tolerance[..., None]
    return count_nonzero(values > values[..., :1] * scale, axis=-1)


def outer(x1: AnyArray, x2: AnyArray, /) -> UniArray:
    """The matrix of the products of each element of one vector with each of another."""
    first, second = as_array(x1), as_array(x2)
    if first.ndim != 1 or second.ndim != 1:
        raise ValueError(f"outer needs two vectors, not arrays of the shapes {first.shape} and {second.shape}")
    return reshape(first, (first.size, 1)) * second


def pinv(x: AnyArray, /, *, rtol: AnyArray | float | None = None) -> UniArray:
    """The pseudo-inverse, with the singular values dropped that `matrix_rank` does not count."""
    matrices = _floating(as_matrices(x, "pinv"))
    result: UniArray = dispatch.run(
        lambda device, native, tolerance: device.ops["linalg.pinv"](native, rtol=tolerance),
        (matrices, _tolerance(matrices, rtol)),
    )
    return result


def qr(x: AnyArray, /, *, mode: Literal["reduced", "complete"] = "reduced") -> QRResult:
    """`Q` with orthonormal columns and upper triangular `R`, whose product is `x`. "complete" makes `Q` square."""
    require_choice("mode", mode, ("reduced", "complete"))
    return QRResult(*_of_matrices("qr", x, square=False, mode=mode))


def slogdet(x: AnyArray, /) -> SlogdetResult:
    """The sign of the determinant, and the logarithm of its magnitude."""
    return SlogdetResult(*_of_matrices("slogdet", x))


def solve(x1: AnyArray, x2: AnyArray, /) -> UniArray:
    """The `x` for which `x1 @ x` is `x2`. `x2` is one vector, or else matrices."""
    return apply("linalg.solve", _floating(as_matrices(x1, "solve", square=True)), x2)


def svd(x: AnyArray, /, *, full_matrices: bool = True) -> SVDResult:
    """The singular value decomposition, with `S` descending. `full_matrices` makes `U` and `Vh` square."""
    return SVDResult(*_of_matrices("svd", x, square=False, full_matrices=full_matrices))


def svdvals(x: AnyArray, /) -> UniArray:
    """The singular values, descending."""
    result: UniArray = _of_matrices("svdvals", x, square=False)
    return result


def trace(x: AnyArray, /, *, offset: int = 0, dtype: DTypeLike | None = None) -> UniArray:
    """The `sum` of the diagonal that lies `offset` above the main one."""
    return _sum(diagonal(x, offset=offset), axis=-1, dtype=dtype)


def vector_norm(x: AnyArray, /, *, axis: Axes | None = None, keepdims: bool = False, ord: float = 2) -> UniArray:
    """The norm of order `ord` of the elements along the given axes, by default all."""
    array = _floating(as_array(x))
    if array.dtype.itemsize < 4:  # The powers would overflow long before the norm does.
        return cast(vector_norm(cast(array, FLOAT32), axis=axis, keepdims=keepdims, ord=ord), array.dtype)
    if abs(ord) == math.inf and array.size:
        return reduce("max" if ord > 0 else "min", abs(array), axis, keepdims)
    if ord == math.inf:  # The largest of no magnitudes is 0, as their sum is.
        ord = 1
    axes, shape = axes_in(axis, array.ndim), array.shape
    kept = tuple([length for at, length in enumerate(shape) if at not in axes])
    if len(axes) != 1:
        # Backends agree only about one axis.
        last = tuple(range(len(kept), array.ndim))
        array = reshape(moveaxis(array, axes, last), (*kept, math.prod([shape[at] for at in axes])))
    norms = apply("linalg.vector_norm", array, axis=axes[0] if len(axes) == 1 else -1, ord=ord)
    return reshape(norms, tuple([1 if at in axes else n for at, n in enumerate(shape)])) if keepdims else norms
