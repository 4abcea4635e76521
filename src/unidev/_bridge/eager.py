"""Runs a body now: hands its arguments over and its results back."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.transforms import transforms_of
from unidev._backends.registry import backend_of_type
from unidev._bridge.call import Call
from unidev._core.cuda.streams import order
from unidev._core.device import BACKEND_NAMES
from unidev._exchange.copies import snapshot
from unidev._exchange.handover import hand_over, report_copy
from unidev._exchange.lending import existing_buffer
from unidev._exchange.narrowing import require_integers_fit
from unidev._exchange.request import unplaced_if_unnamed

Source: TypeAlias = tuple[Any, BackendDevice]
# Maps arrays at the body's device to its results.
Work: TypeAlias = Callable[[Sequence[Any], BackendDevice], list[Any]]
MAY_WRITE = "a body could write to its argument; runs_on(..., copy=False) shares it"


def caller_among(sources: Sequence[Source]) -> BackendDevice | None:
    """Where the results go: as for mixed operands, and to a GPU before the host."""
    if len(sources) == 1:
        return sources[0][1]

    def rank(source: Source) -> tuple[bool, bool, int]:
        native, device = source
        return (
            not transforms_of(device.backend).follows(native),
            device.ordinal is None,
            BACKEND_NAMES.index(device.backend.name),
        )

    return min(sources, key=rank)[1] if sources else None


def run_now(
    call: Call, work: Work, sources: Sequence[Source], caller: BackendDevice | None, homes: Sequence[BackendDevice] = ()
) -> list[Any]:
    """The results of `work`, each at its place in `homes`, or else at the caller's."""
    try:
        with call.isolation() if call.crosses else contextlib.nullcontext():
            device = call.target.device_near(caller)
            arrays = [argument_at(call, native, origin, device) for native, origin in sources]
            try:
                results = list(work(arrays, device))
            finally:
                if device.ordinal is not None and not device.sharded:
                    _hold_back_owners(sources, device, wrote=call.function.copy is None and not call.is_followed)
            if caller is None:
                return results
            return [
                _result_at(call, results, index, home) for index, home in enumerate(homes or [caller] * len(results))
            ]
    except Exception as error:
        error.add_note(f"This came from a call of {call.function.name}, which runs on {call.target}.")
        raise


def _hold_back_owners(sources: Sequence[Source], device: BackendDevice, wrote: bool) -> None:
    """Later native work on an argument must not overtake the body's."""
    stream, owners = device.current_stream(), set()
    for native, origin in sources:
        if origin.ordinal == device.ordinal and not origin.sharded:
            if not origin.backend.immutable:
                owners.add(origin.current_stream())
            buffer = existing_buffer(native, origin)
            if buffer is not None and not buffer.immutable:
                owners |= buffer.owning_streams()
                buffer.hold_back_loans(stream, wrote)
    for owner in owners:
        order(owner, stream)


def argument_at(call: Call, native: Any, origin: BackendDevice, device: BackendDevice) -> Any:
    """An argument for the body. It is row-major, as under a trace, so that a raw kernel is right either way."""
    backend, copy = device.backend, call.function.copy
    stays = origin.backend is backend and call.target.is_native_to(backend)
    if stays:
        device = call.target.device_near(origin)  # The body's own arrays may be apart on purpose.
    dtype = (
        call.function.dtype(origin.backend.dtype_of(native)) if call.function.dtype and not call.is_followed else None
    )
    if dtype is not None:
        require_integers_fit(native, origin, dtype)
    if backend.immutable:
        array = hand_over(native, origin, device, dtype, copy or None, guard=copy is None, writable=False)
        return unplaced_if_unnamed(array, origin, device, call.target.device) if device.draws_work else array
    if call.is_followed:
        copy = False  # Its `Operation` makes a copy for each run of the body.
    array = hand_over(native, origin, device, dtype, copy or None, guard=copy is None, writable=copy is None)
    if stays and call.differentiates:
        return array
    layout = backend.layout(array, device)
    # NumPy refuses a write to its own caller's read-only array, as it would without unidev.
    if layout.is_row_major() and not (layout.readonly and copy is None and call.crosses):
        return array
    report_copy(array, device, MAY_WRITE if layout.is_row_major() else "a body's arguments are row-major")
    return snapshot(array, device, layout.dtype)


def _references(arrays: Sequence[Any], index: int) -> int:
    return sys.getrefcount(arrays[index])


_ONLY_IN_THE_LIST = _references([object()], 0)


def _result_at(call: Call, results: list[Any], index: int, home: BackendDevice) -> Any:
    """A result is the caller's own. Whatever the body could still reach, such as a buffer that it reuses, is copied."""
    backend = backend_of_type[type(results[index])] or call.backend  # A routed body's differs by device.
    private = (call.function.gives_new_arrays and not call.is_followed) or (
        _references(results, index) == _ONLY_IN_THE_LIST and transforms_of(backend).owns_memory(results[index])
    )
    result, origin = backend.admit(results[index])
    if home.backend is origin.backend:
        if not (call.crosses or call.is_followed):
            home = origin if call.target.device_near(home) is home else home
        return hand_over(result, origin, home, copy=not (private or origin.backend.immutable) or None)
    if home.sharded:
        home = home.backend.default_device()
    return hand_over(result, origin, home, copy=not private or None, private=private)
