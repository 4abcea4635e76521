"""Reads torch's nested tensors."""

from typing import Any

import torch

from unidev._errors import UnsupportedTypeError


def jagged_parts(tensor: Any) -> tuple[Any, Any]:
    """The values of a nested tensor and their offsets, which need not span them."""
    if not tensor.is_nested:
        raise TypeError("this tensor is not nested; for lists of its rows, pass Ragged(values, offsets)")
    if tensor.layout is not torch.jagged:
        raise UnsupportedTypeError("this nested tensor is strided; make it with layout=torch.jagged")
    if isinstance(tensor.shape[1], int):
        raise UnsupportedTypeError("this jagged tensor is transposed; transpose it so that its ragged axis is axis 1")
    values, offsets, lengths = tensor.values(), tensor.offsets(), tensor.lengths()
    if lengths is None:
        return values, offsets
    # The lists have holes between them, as after `narrow`.
    packed = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    shifts = torch.repeat_interleave(offsets[: len(lengths)] - packed[:-1], lengths)
    return values[shifts + torch.arange(len(shifts), device=shifts.device)], packed
