"""Indexing and assignment on torch, with NumPy's meaning."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.indexing import Indexing
from unidev._backends.protocol.keys import Key, Pick, Span, check_bounds
from unidev._backends.protocol.scatter import Placement, Scatter
from unidev._backends.protocol.windows import Window
from unidev._backends.torch.memory import TO_TORCH, copy_into
from unidev._backends.torch.unsigned import from_keys, keys
from unidev._core.dtypes import FLOAT8_NAMES, STANDARD

# torch has no kernel that flips or scatters these, but moving an element needs only its bits.
_SAME_BITS = {
    torch.uint16: torch.int16,
    torch.uint32: torch.int32,
    torch.uint64: torch.int64,
    **{getattr(torch, name): torch.int8 for name in FLOAT8_NAMES if hasattr(torch, name)},
}


def _movable(tensor: Any) -> Any:
    return tensor.view(_SAME_BITS[tensor.dtype]) if tensor.dtype in _SAME_BITS else tensor


def _restored(moved: Any, dtype: Any) -> Any:
    return moved if moved.dtype == dtype else moved.view(dtype)


def _picked_axes_first(native: Any, key: Key) -> tuple[Any, list[int]]:
    """A view after the key's slices, in rising order, and the axes of the result that must then be reversed.

    With the index arrays alone and in front, torch's rule for where their axes go cannot differ from NumPy's.
    """
    basic: list[Any] = []
    picked: list[int] = []
    reversed_axes, kept = [], 0
    for part in key.parts:
        if type(part) is Pick:
            picked += range(kept + len(picked), kept + len(picked) + part.axes)
            basic += [slice(None)] * part.axes
        elif type(part) is Span:
            if part.step < 0:
                reversed_axes.append(kept if kept < key.block_start else kept + key.block_ndim)
            basic.append(part.forward().as_slice())
            kept += 1
        elif part is not ...:
            basic.append(part)
            kept += part is None
    return key.expanded(native)[tuple(basic)].movedim(picked, list(range(len(picked)))), reversed_axes


def _usable(indices: Sequence[Any]) -> tuple[Any, ...]:
    # torch takes uint8 for a mask, and reads a 0-dimensional index on the host to make a view.
    return tuple(index if index.dtype == torch.bool else torch.atleast_1d(index.long()) for index in indices)


def _block_axes(key: Key) -> tuple[list[int], list[int]]:
    """Where torch puts the axes that the index arrays make, and where NumPy does."""
    return list(range(key.block_ndim)), list(range(key.block_start, key.block_start + key.block_ndim))


def owner_of(tensor: Any) -> Any:
    """Only to compare: inside `vmap`, which tensors are views of one another shows on what it has wrapped."""
    tensor = torch.func.debug_unwrap(tensor)
    return tensor if tensor._base is None else tensor._base


def _is_transformed(tensor: Any) -> bool:
    return torch.func.debug_unwrap(tensor) is not tensor


def _has_layout(tensor: Any, window: Window) -> bool:
    steps = zip(window.shape, tensor.stride(), window.strides, strict=True)
    return tensor.shape == window.shape and all(length == 1 or have == want for length, have, want in steps)


class _Scatter(Scatter):
    def __call__(self, x: Any, placement: Placement, indices: Any, values: Any) -> Any:
        there, back = (keys, from_keys) if placement.reduce in ("min", "max") else (_movable, _restored)
        return back(super().__call__(there(x), placement, indices, there(values)), x.dtype)

    def combine(self, rows: Any, positions: Any, values: Any, reduce: str | None) -> Any:
        # Not in place, which `vmap` refuses if only the values are mapped.
        padded = torch.cat((rows, rows[:1]))
        if reduce is None:
            return padded.index_put((positions,), values)[:-1]
        if reduce == "add":
            return padded.index_add(0, positions, values)[:-1]
        positions = positions.reshape((-1,) + (1,) * (values.ndim - 1)).expand(values.shape)
        return padded.scatter_reduce(0, positions, values, f"a{reduce}")[:-1]

    def as_positions(self, indices: Any) -> Any:
        return indices.long()

    def count(self, length: int, beside: Any) -> Any:
        return torch.arange(length, device=beside.device)


class TorchIndexing(Indexing):
    negative_steps = False
    scatter = _Scatter(torch)

    def scalar(self, value: np.ndarray[Any, Any]) -> Any:
        return value.item()

    def from_numpy(self, values: np.ndarray[Any, Any], device: BackendDevice) -> Any:
        # By torch's own means, which work inside its transforms too. It knows the dtypes of ml_dtypes only as bits.
        bits = values if values.dtype in STANDARD else values.view(f"i{values.itemsize}")
        return _restored(torch.from_numpy(bits), TO_TORCH[values.dtype]).to(device.native_device, non_blocking=True)

    def has_values(self, native: Any) -> bool:
        return type(native) is torch.Tensor and torch.func.debug_unwrap(native) is native

    def clipped(self, index: Any, low: int, high: int) -> tuple[Any, Any]:
        return super().clipped(index.long(), low, high)  # torch cannot clip the wide unsigned dtypes.

    def exceeds(self, device: BackendDevice, native: Any, low: int, high: int) -> Any:
        with torch._C.DisableTorchFunctionSubclass():  # A subclass's flag would be taken for a stand-in.
            least, most = keys(native).aminmax()
        shift = 0 if least.dtype is native.dtype else torch.iinfo(least.dtype).min
        return (least < low + shift) | (most > high + shift)

    def take(self, device: BackendDevice, native: Any, key: Key, indices: Sequence[Any]) -> Any:
        view, reversed_axes = _picked_axes_first(_movable(native), key)
        result = view[_usable(indices)]
        result = result.movedim(*_block_axes(key)) if key.block_ndim else result[0]
        return _restored(result.flip(reversed_axes) if reversed_axes else result, native.dtype)

    def put(self, device: BackendDevice, native: Any, key: Key, indices: Sequence[Any], value: Any) -> None:
        view, reversed_axes = _picked_axes_first(_movable(native), key)
        if isinstance(value, torch.Tensor):
            value = _movable(value.to(native.dtype))
            value = value.reshape((1,) * (len(key.shape) - value.ndim) + tuple(value.shape))
            in_front, in_place = _block_axes(key)
            value = (value.flip(reversed_axes) if reversed_axes else value).movedim(in_place, in_front)
        elif native.dtype in _SAME_BITS:
            value = _movable(torch.tensor(value, dtype=native.dtype)).item()
        if len(indices) == 1 and indices[0].dtype == torch.bool and not torch.is_tensor(value):
            # Unlike an assignment, this works under `vmap`.
            view.masked_fill_(indices[0][(..., *(None,) * (view.ndim - indices[0].ndim))], value)
            return
        if len(indices) == 1 and indices[0].dtype == torch.bool and len(value) == 1 and _is_transformed(indices[0]):
            mask = indices[0][(..., *(None,) * (view.ndim - indices[0].ndim))]
            view.copy_(torch.where(mask, value[0], view))  # `vmap` cannot count the elements that a mask picks.
            return
        indices, axis = _usable(indices), 0
        for index in indices:  # On the CPU, torch raises only once it has written the elements before the fault.
            if index.dtype != torch.bool and index.is_cpu and index.numel() and self.has_values(index):
                for extreme in index.aminmax():
                    check_bounds(int(extreme), view.shape[axis])
            axis += index.ndim if index.dtype == torch.bool else 1
        try:
            view[indices] = value
        except RuntimeError as error:
            if "shape mismatch" in str(error):
                raise ValueError(f"this value does not fit the elements that the mask picks: {error}") from None
            raise

    def fill(self, device: BackendDevice, native: Any, value: Any) -> None:
        if isinstance(value, torch.Tensor):
            native.copy_(value)
        else:
            native.fill_(value)

    def fill_many(self, device: BackendDevice, natives: Sequence[Any], values: Sequence[Any]) -> None:
        copy_into(natives, values)

    def strides(self, native: Any) -> tuple[int, ...]:
        return native.stride()  # type: ignore[no-any-return]

    def flip(self, native: Any, axes: Sequence[int]) -> Any:
        return _restored(_movable(native).flip(axes), native.dtype)

    def is_view_of(self, result: Any, native: Any) -> bool:
        return owner_of(result) is owner_of(native)

    def restride(self, native: Any, window: Window, likely: Callable[[], Any]) -> Any:
        # Autograd, `vmap` and the compiler all cope better with any other view than with `as_strided`.
        if window.part is None and window.offset == 0:
            if _has_layout(native, window):
                return native
            if _has_layout(view := likely(), window):
                return view
        view = native.as_strided(window.shape, window.strides, native.storage_offset() + window.offset)
        return view if window.part is None else getattr(view, window.part)


INDEXING = TorchIndexing()
