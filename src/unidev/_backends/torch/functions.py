"""Functions that stand in for those of torch's namespace, where it departs from the standard or is slow."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch

from unidev._backends.torch.elementwise import ELEMENTWISE, default_dtype, full, promote_types, promoted
from unidev._backends.torch.linalg import LINALG
from unidev._backends.torch.memory import FROM_TORCH, TO_TORCH
from unidev._backends.torch.reductions import REDUCTIONS
from unidev._backends.torch.unsigned import bits, from_bits, on_bits

_Function = Callable[..., Any]
# SciPy's names for the special functions that torch calls otherwise.
_SPECIAL_NAMES = {
    **{name: f"bessel_{name}" for name in ("j0", "j1", "y0", "y1")},
    **{name: f"modified_bessel_{name}" for name in ("k0", "k1")},
    **{f"{name}e": f"scaled_modified_bessel_{name}" for name in ("k0", "k1")},
}


def _arange(start: int, stop: int, step: int, *, dtype: Any, device: Any) -> Any:
    if start == 0 and step == 1:
        return torch.arange(stop, device=device).to(dtype)
    # The bounds may lie beyond int64, although every element fits the dtype.
    return (torch.arange(-((start - stop) // step), device=device) * _wrapped(step) + _wrapped(start)).to(dtype)


def _wrapped(number: int) -> int:
    return (number + (1 << 63)) % (1 << 64) - (1 << 63)


def _eye(rows: int, columns: int, *, k: int, dtype: Any, device: Any) -> Any:
    result = torch.zeros((rows, columns), dtype=dtype, device=device)
    bits(result).diagonal(k).fill_(1)
    return result


def _joining(function: _Function) -> _Function:
    def join(arrays: Sequence[Any], axis: int) -> Any:
        parts = promoted(arrays)
        return from_bits(function([bits(part) for part in parts], axis), parts[0].dtype)

    return join


def _reshape(x: Any, shape: tuple[int, ...], copy: bool | None = None) -> Any:
    if copy is None:
        return x.reshape(shape)
    try:
        return x.view(shape)
    except RuntimeError:
        raise ValueError(f"copy=False, but this view cannot be reshaped to {shape} without a copy") from None


def _repeat(x: Any, repeats: Any, axis: int) -> Any:
    return x.repeat_interleave(repeats if isinstance(repeats, int) else repeats.long(), axis)


def _take(x: Any, indices: Any, axis: int) -> Any:
    taken = x[(*[slice(None)] * axis, indices.long().reshape(-1))]
    return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))


def _take_along_axis(x: Any, indices: Any, axis: int) -> Any:
    # `take_along_dim` would wrap around an index that is out of range.
    lines = [torch.arange(n, device=x.device).reshape(n, *[1] * (x.ndim - 1 - at)) for at, n in enumerate(x.shape)]
    return x[(*lines[:axis], indices.long(), *lines[axis + 1 :])]


def _special(name: str, *operands: Any) -> Any:
    function = getattr(torch.special, _SPECIAL_NAMES.get(name, name))
    if name == "multigammaln":
        return function(*promoted(operands[:1], 2), int(operands[1]))
    if name != "polygamma":
        return function(*promoted(operands, 2))
    if isinstance(operands[0], int):
        return function(operands[0], *promoted(operands[1:], 2))
    # torch takes only one order at a time.
    n, x = promoted(operands, 2)
    return torch.where(
        n == 0, x.digamma(), (1 - 2 * ((n + 1) % 2)) * (n + 1).lgamma().exp() * torch.special.zeta(n + 1, x)
    )


def _conjugated_now(function: _Function) -> _Function:
    """The inverse transform of real numbers has a pending conjugation, which torch's strided downloads lose."""
    return lambda x, **options: function(x, **options).resolve_conj()


OVERRIDES: dict[str, _Function] = {
    **ELEMENTWISE,
    **REDUCTIONS,
    **LINALG,
    **{f"fft.{name}": _conjugated_now(getattr(torch.fft, name)) for name in ("ifft", "ihfft")},
    "default_dtype": lambda rank: FROM_TORCH[default_dtype(rank)],
    "promote_types": lambda first, second: FROM_TORCH[promote_types(TO_TORCH[first], TO_TORCH[second])],
    "with_64_bits": contextlib.nullcontext,
    "arange": _arange,
    "empty": torch.empty,
    "ones": torch.ones,
    "zeros": torch.zeros,
    "permute_dims": torch.permute,
    "eye": _eye,
    "full": full,
    "tril": on_bits(lambda x, k: x.tril(k)),
    "triu": on_bits(lambda x, k: x.triu(k)),
    "concat": _joining(torch.cat),
    "stack": _joining(torch.stack),
    "repeat": on_bits(_repeat),
    "reshape": _reshape,
    "roll": on_bits(lambda x, shift, axis: x.roll(shift, axis)),
    "take": on_bits(_take),
    "take_along_axis": on_bits(_take_along_axis),
    "tile": on_bits(torch.tile),
    "has_special": lambda name: name in _SPECIAL_NAMES or hasattr(torch.special, name),
    "special": _special,
}
