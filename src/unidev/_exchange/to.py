"""`to` and `explain`."""

import sys
import weakref
from typing import Any

from unidev._backends.registry import backend_of_type, resolve_device
from unidev._core.dtypes import IS_SUPPORTED, DType, as_dtype
from unidev._core.errors import ExchangeError
from unidev._core.plan import Plan
from unidev._exchange.filling import fill
from unidev._exchange.handover import hand_over
from unidev._exchange.ranks import ranks_for, ranks_in
from unidev._exchange.request import Request, arrays_in, is_single, unwrap_for
from unidev._exchange.routes import route_for, route_named
from unidev._exchange.wrapper import W, Wrapper, public_native, unwrap_announced, wrap


def to(
    x: Any,
    target: Any,
    *,
    dtype: Any = None,
    copy: bool | None = None,
    stream: Any = None,
    order: str | None = None,
    out: Any = None,
    non_blocking: bool = False,
) -> Any:
    """Hand `x` to a framework, as one of that framework's own arrays.

    `x` is any array, wrapped or not, or a tree of arrays; other things in a tree pass through.
    `target` is a device. One that names only a backend keeps the memory where it is if that backend can work there.

    The result is usable at once on `stream`, by default the target's current one. It shares the memory of `x`, and
    keeps it alive, if the target can hold it and no plain write could then change a `jax.Array` or read-only memory.
    Otherwise it is one copy. `copy=True` takes a snapshot.

    `copy=False` asks for the memory itself, whoever owns it, and raises `CopyNeededError` if that cannot be had.
    A `jax.Array` on such memory is deleted when the memory is written through unidev.

    `dtype` is one dtype, or maps dtypes and kinds such as `"real floating"` to dtypes. `order="C"` gives row-major
    memory. `out` is a tree of the target's arrays, which is filled and returned. With `non_blocking`, an upload from
    pinned memory, or a download into a `UniArray` in `out`, returns at once.

    A `jax.Array` that spans processes becomes a `DTensor` for `"torch"`, and back for `"jax"`. Every rank must call.
    """
    is_plain = dtype is None and order is None and out is None and not non_blocking and type(target) is str
    backend = backend_of_type[type(x)]
    if is_plain and (copy is None or copy is False or copy is True):
        # Hot path: an array of a known framework, going where one from its device has gone before.
        try:
            if backend is not None:
                native, origin = backend.admit(x)
            elif isinstance(x, Wrapper) and x._private_on is None and x._view is None:
                native, origin = public_native(x), x._device
            else:
                origin = None
            if origin is not None and (device := origin.targets.get(target)) is not None and not device.draws_work:
                return hand_over(native, origin, device, None, copy, stream, True)
        except ExchangeError:
            if route_for(x, target) is None and ranks_for(x, target) is None:  # It may be sparse, or span processes.
                raise

    request = Request(target, dtype, copy, stream, order, non_blocking)
    if out is not None:
        fill(request, x, out)
        return out
    is_local = ranks_for(x, target) is None
    is_private = isinstance(x, Wrapper) and x._private_on is not None
    if is_private and is_local and request.copy is None and not route_named(target):
        # If the wrapper was a temporary, its memory can change owner with no copy.
        native, origin, wrapper = public_native(x), x._device, weakref.ref(x)
        del x
        private = wrapper() is None and sys.getrefcount(native) <= _LOCAL_REFERENCES
        return request.native_to(native, origin, private)
    if is_local and is_single(x):
        return request.single_to(x)
    tree, chosen = arrays_in(x)
    if (ranks := ranks_in(tree.leaves, target)) is None:
        return tree.rebuilt(request.leaves_to(tree, chosen), fresh=True)
    handover = ranks.start(request, tree, chosen)
    handover.agree()
    return tree.rebuilt(handover.assembled(handover.leaves), fresh=True)


def _count_local_references() -> int:
    native = object()
    return sys.getrefcount(native)


_LOCAL_REFERENCES = _count_local_references()


def explain(
    x: Any, target: Any, *, dtype: Any = None, copy: bool | None = None, stream: Any = None, order: str | None = None
) -> Plan:
    """What `to` would do with the same arguments, without doing it.

    The answer's `action` is "share", "copy" or "refuse", and its `reason` is a sentence whose wording may change.
    For a tree it is that of the array that fares worst. A DLPack capsule is refused, since a look uses it up.
    """
    request, (tree, chosen) = Request(target, dtype, copy, stream, order), arrays_in(x)
    request.will_cast = False
    ranks = ranks_in(tree.leaves, target)
    return request.plan_for_leaves(tree, chosen) if ranks is None else ranks.explain(request, tree, chosen)


def memory_of(x: Any, target: Any, copy: bool | None = None) -> Any:
    """Like `to`, for a request for the memory itself that a copy may still serve."""
    native, origin = unwrap_for(x, target, copy)
    return hand_over(native, origin, resolve_device(target, origin), None, copy)


def moved(array: W, device: Any, dtype: DType | None = None, copy: bool | None = None, stream: Any = None) -> W:
    """A wrapper on `device`, or on its own if that is None. unidev sees its writes, so it shares where it can."""
    target = array._device if device is None else resolve_device(device, array._device)
    keeps_dtype = IS_SUPPORTED[array.dtype] if dtype is None else dtype == array.dtype
    if target is array._device and keeps_dtype and not copy and stream is None:
        return array
    native = hand_over(*unwrap_announced(array, None, copy), target, dtype, copy, stream, rounds=True)
    native, target = target.backend.admit(native)
    result: W = wrap(native, target, target.stream_for(stream))
    return result


def optional_dtype(dtype: Any) -> DType | None:
    return None if dtype is None else as_dtype(dtype)
