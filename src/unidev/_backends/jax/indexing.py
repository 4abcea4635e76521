"""Indexing and assignment on JAX, with NumPy's meaning.

On one device each is a single compiled program that takes its positions as arguments, so a loop over positions
compiles once. Under a trace and across devices the positions are constants, with which XLA can do better.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, make_single_device_sharding

from unidev._backends.jax.shares import at_once
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.indexing import Indexing
from unidev._backends.protocol.keys import Key, Pick, Span
from unidev._backends.protocol.scatter import Placement, Scatter
from unidev._backends.protocol.windows import Box, Window, as_box
from unidev._core.dtypes import NARROWER

_Tracer = jax.core.Tracer
# From this many elements on, a position needs 64 bits.
_HUGE = 2**31


def _is_sharded(array: Any) -> bool:
    return isinstance(array, jax.Array) and not isinstance(array, _Tracer) and len(array.sharding.device_set) > 1


class _Program:
    """`function(array, plan, *operands)`, compiled for each plan. If it `writes`, its result stands for `array`."""

    def __init__(self, function: Callable[..., Any], *, writes: bool = False) -> None:
        @functools.wraps(function)
        def program(array: Any, plan: Any, *operands: Any) -> Any:
            sharding = jax.typeof(array).sharding
            if not any(sharding.spec):
                return function(array, plan, *operands)
            # On an explicit mesh, JAX refuses whatever leaves it a choice of how to shard the result.
            if not writes:
                with contextlib.suppress(Exception):
                    return function(array, plan, *operands)
            spec = sharding.spec if writes else PartitionSpec()
            with jax.sharding.use_abstract_mesh(sharding.mesh):
                free = jax.sharding.auto_axes(lambda x, *rest: function(x, plan, *rest), out_sharding=spec)
                return free(array, *operands)

        # An empty result uses no argument, and would go to the default device if `jit` dropped them.
        self._keeping = jax.jit(program, static_argnums=1, keep_unused=True)
        self._donating = jax.jit(program, static_argnums=1, donate_argnums=0, keep_unused=True)

    def __call__(self, array: Any, plan: Any, *operands: Any, reuse: bool = False) -> Any:
        # An array made while x64 was on keeps its width.
        if (array.dtype in NARROWER or array.size >= _HUGE) and not jax.enable_x64.value:
            with jax.enable_x64(True):
                return self(array, plan, *operands, reuse=reuse)
        if any(isinstance(operand, _Tracer) for operand in (array, *operands)):
            return self._keeping(array, plan, *operands)
        # Within a trace too: an array from outside it must not be left holding one of its tracers.
        with jax.core.eval_context():
            return (self._donating if reuse else self._keeping)(array, plan, *operands)


def _slices(box: Box, starts: Sequence[int]) -> tuple[slice, ...]:
    return tuple(Span(*span).as_slice() for span in zip(starts, box.lengths, box.steps, strict=True))


def _corner(box: Box, starts: Any) -> list[Any]:
    return [starts[at] + min(0, (box.lengths[at] - 1) * step) for at, step in enumerate(box.steps)]


def _positions(window: Window, offset: Any) -> Any:
    positions = jnp.broadcast_to(offset, window.shape)
    for axis, stride in enumerate(window.strides):
        positions += stride * lax.broadcasted_iota(positions.dtype, window.shape, axis)
    return positions


def _read(array: Any, window: Window, box: Box | None, starts: Any) -> Any:
    if 0 in window.shape:
        return array.reshape(-1)[:0].reshape(window.shape)
    if box is None:
        return array.reshape(-1)[_positions(window, starts[0])]
    array = array.reshape(box.base)
    if isinstance(starts, tuple):
        block = array[_slices(box, starts)]
    else:
        extents = [(length - 1) * abs(step) + 1 for length, step in zip(box.lengths, box.steps, strict=True)]
        block = lax.dynamic_slice(array, _corner(box, starts), extents)
        block = block[tuple(slice(None, None, step) for step in box.steps)]
    return block.transpose(box.order).reshape(window.shape)


def _written(array: Any, window: Window, box: Box | None, starts: Any, value: Any) -> Any:
    if box is None:
        return array.reshape(-1).at[_positions(window, starts[0])].set(value, unique_indices=True)
    block = value.reshape([box.lengths[at] for at in box.order]).transpose(np.argsort(box.order).tolist())
    array = array.reshape(box.base)
    if isinstance(starts, tuple):
        return array.at[_slices(box, starts)].set(block)
    if all(abs(step) == 1 for step in box.steps):
        block = block[tuple(slice(None, None, step) for step in box.steps)]
        return lax.dynamic_update_slice(array, block, _corner(box, starts))
    lines = [starts[at] + step * jnp.arange(box.lengths[at]) for at, step in enumerate(box.steps)]
    return array.at[jnp.ix_(*lines)].set(block, unique_indices=True)


@_Program
def _gather(array: Any, plan: tuple[Window, Box | None, Any], starts: Any) -> Any:
    window, box, constants = plan
    result = _read(array, window, box, starts if constants is None else constants)
    return result if window.part is None else getattr(result, window.part)


@functools.partial(_Program, writes=True)
def _scatter(array: Any, plan: tuple[Window, Box | None, Any], starts: Any, value: Any) -> Any:
    window, box, constants = plan
    starts = starts if constants is None else constants
    value = jnp.broadcast_to(value, window.shape)
    if window.part is not None:
        old = _read(array, window, box, starts)
        value = value.astype(old.real.dtype)
        value = lax.complex(value, old.imag) if window.part == "real" else lax.complex(old.real, value)
    return _written(array, window, box, starts, value.astype(array.dtype)).reshape(array.shape)


def _plan(array: Any, window: Window) -> tuple[tuple[Window, Box | None, Any], Any]:
    """What a window's program is compiled for, and the positions that it is given."""
    box, starts = (0 not in window.shape and as_box(window, array.shape)) or (None, [window.offset])
    window = Window(0, window.shape, window.strides if box is None else (), window.part)
    if isinstance(array, _Tracer) or _is_sharded(array):
        return (window, box, tuple(starts)), None
    return (window, box, None), np.array(starts, np.int32 if array.size < _HUGE else np.int64)


def _widened(indices: Sequence[Any]) -> list[Any]:
    # JAX adds an axis's length to a negative index in the index's own dtype.
    return [index if index.dtype == bool else index.astype(int) for index in indices]


@_Program
def _clipped(index: Any, bounds: tuple[int, int]) -> tuple[Any, Any]:
    inside = jnp.clip(index, *map(index.dtype.type, bounds))
    return inside, (inside != index).any()


@_Program
def _exceeds(array: Any, bounds: tuple[int, int]) -> Any:
    low, high = map(array.dtype.type, bounds)
    return ((array < low) | (array > high)).any()


@_Program
def _take(array: Any, key: Key, *indices: Any) -> Any:
    return key.expanded(array)[key.filled(_widened(indices))]


@functools.partial(_Program, writes=True)
def _put(array: Any, key: Key, value: Any, *indices: Any) -> Any:
    value, indices, expanded = value.astype(array.dtype), tuple(_widened(indices)), key.expanded(array)
    if indices[0].dtype != bool:
        return expanded.at[key.filled(indices)].set(value).reshape(array.shape)
    # One mask, and a value that is the same all along it: which elements it picks need not be known.
    mask = indices[0]
    if not array.size:
        return lax.optimization_barrier(array)
    if all(type(part) is Span and part.step == 1 for part in key.parts[1:]) and _takes_all(key, expanded.shape):
        mask = mask.reshape(mask.shape + (1,) * (expanded.ndim - mask.ndim))
        return jnp.where(mask, value, expanded).reshape(array.shape)
    picks = jnp.nonzero(mask, size=mask.size, fill_value=mask.shape)
    return expanded.at[_unmasked(key).filled((*picks, *indices[1:]))].set(value, mode="drop").reshape(array.shape)


def _takes_all(key: Key, shape: tuple[int, ...]) -> bool:
    return key.shape[1:] == shape[key.parts[0].axes :] if type(key.parts[0]) is Pick else False


def _unmasked(key: Key) -> Key:
    """The key with an array of integers for each axis of a mask."""
    parts = [[Pick(1, False)] * part.axes if type(part) is Pick else [part] for part in key.parts]
    return key._replace(parts=tuple(part for group in parts for part in group))


def _mask_counted(key: Key, indices: Sequence[Any]) -> tuple[Key, list[Any]]:
    """The key, with its masks as the positions that they pick. A mask on a GPU makes the host wait, as in JAX."""
    counted: list[Any] = []
    for index in indices:
        if index.dtype != bool:
            counted.append(index)
        elif isinstance(index, _Tracer):
            raise TypeError(
                "under jit or vmap a mask cannot decide a shape; use where(mask, x, y), or x[mask] = scalar"
            )
        else:
            with jax.core.eval_context():
                counted += np.nonzero(index) if _is_on_host(index) else jnp.nonzero(index)
    return _unmasked(key), counted


def _is_on_host(array: Any) -> bool:
    return isinstance(array, np.ndarray) or next(iter(array.devices())).platform == "cpu"


def _integers_as_arguments(key: Key, indices: Sequence[Any]) -> tuple[Key, list[Any]]:
    """Beside an index array, an integer means what a 0-dimensional one does."""
    remaining = iter(indices)
    picking = [part for part in key.parts if type(part) in (int, Pick)]
    arguments = [np.array(part) if type(part) is int else next(remaining) for part in picking]
    return key._replace(parts=tuple(Pick(1, False) if type(part) is int else part for part in key.parts)), arguments


class _Scatter(Scatter):
    def combine(self, rows: Any, positions: Any, values: Any, reduce: str | None) -> Any:
        return getattr(rows.at[positions], reduce or "set")(values, mode="drop")

    def as_positions(self, indices: Any) -> Any:
        return indices.astype(int)


@functools.partial(_Program, writes=True)
def _scattered(array: Any, placement: Placement, indices: Any, values: Any) -> Any:
    return _Scatter(jnp)(array, placement, indices, values)


class JaxIndexing(Indexing):
    checks_bounds = False
    scatter = _scattered

    def scalar(self, value: np.ndarray[Any, Any]) -> Any:
        return value

    def from_numpy(self, values: np.ndarray[Any, Any], device: BackendDevice) -> Any:
        return values

    def has_values(self, native: Any) -> bool:
        return not isinstance(native, _Tracer)

    def clipped(self, index: Any, low: int, high: int) -> tuple[Any, Any]:
        return _clipped(index, (low, high))  # type: ignore[no-any-return]

    def exceeds(self, device: BackendDevice, native: Any, low: int, high: int) -> Any:
        with at_once(), jax.default_device(device.native_device):
            return _exceeds(native, (low, high))

    def either(self, device: BackendDevice, first: Any, second: Any) -> Any:
        with at_once(), jax.default_device(device.native_device):
            return first | second

    def take(self, device: BackendDevice, native: Any, key: Key, indices: Sequence[Any]) -> Any:
        key, indices = _integers_as_arguments(*_mask_counted(key, indices))
        _check_broadcast(indices)
        return _take(native, key, *indices)

    def gather(self, native: Any, window: Window) -> Any:
        return _gather(native, *_plan(native, window))

    def with_window(self, device: BackendDevice, native: Any, window: Window, value: Any, reuse: bool) -> Any:
        return _laid_out_like(native, functools.partial(_scatter, native, *_plan(native, window), value, reuse=reuse))

    def with_picks(
        self, device: BackendDevice, native: Any, key: Key, indices: Sequence[Any], value: Any, reuse: bool
    ) -> Any:
        along = value.ndim - len(key.shape) + key.block_start
        if not (len(indices) == 1 and indices[0].dtype == bool and (along < 0 or value.shape[along] == 1)):
            key, indices = _integers_as_arguments(*_mask_counted(key, indices))
            _check_broadcast(indices)
        return _laid_out_like(native, functools.partial(_put, native, key, value, *indices, reuse=reuse))

    def is_gone(self, native: Any) -> bool:
        return not isinstance(native, _Tracer) and native.is_deleted()

    def together(self, device: BackendDevice, natives: list[Any]) -> list[Any]:
        arrays = [native for native in natives if isinstance(native, jax.Array)]
        if any(isinstance(array, _Tracer) for array in arrays):
            return [_uncommitted(native) for native in natives]
        if not device.sharded:
            target = make_single_device_sharding(device.native_device)
        else:
            target = next(filter(_is_sharded, arrays)).sharding
            target = NamedSharding(target.mesh, PartitionSpec())
        return [
            jax.device_put(native, target)
            if isinstance(native, jax.Array) and native.sharding.device_set != target.device_set
            else native
            for native in natives
        ]


def _check_broadcast(indices: Sequence[Any]) -> None:
    try:
        np.broadcast_shapes(*(index.shape for index in indices))
    except ValueError as error:
        raise IndexError(f"the index arrays do not broadcast together: {error}") from None


def _laid_out_like(array: Any, compute: Callable[[], Any]) -> Any:
    """An assignment leaves an array's sharding as it was."""
    if not _is_sharded(array):
        return compute()
    sharding, result = array.sharding, compute()
    return result if isinstance(result, _Tracer) or result.sharding == sharding else jax.device_put(result, sharding)


def _uncommitted(native: Any) -> Any:
    """A tracer may stand for an array on any devices, and JAX moves an operand there only if it is not committed."""
    if not isinstance(native, jax.Array) or isinstance(native, _Tracer) or _is_sharded(native) or not native.committed:
        return native
    has_company = jax.device_count() > 1 or jax.default_backend() != "cpu"
    if not (has_company and _is_on_host(native)) or (native.dtype in NARROWER and not jax.enable_x64.value):
        return native
    with jax.core.eval_context(), jax.default_device(native.device):
        return jax.device_put(np.asarray(native))


INDEXING = JaxIndexing()
