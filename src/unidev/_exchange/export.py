"""Lends a native array to a DLPack consumer. The capsule is safe for whoever takes it."""

from typing import Any

from unidev._backends.numpy.memory import aligned_copy
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.registry import imported_backends
from unidev._core import dlpack, runtime
from unidev._core.cuda.streams import HOST, LEGACY, Stream, order, outliving, resolve_stream
from unidev._core.dtypes import IS_SUPPORTED
from unidev._core.errors import CopyNeededError, ExchangeError
from unidev._core.loan import Loan, StreamLoan
from unidev._core.plan import SHARE, Abilities, plan
from unidev._exchange.copies import HOST_DEVICE, host_values, snapshot
from unidev._exchange.handover import announce, dtype_of_copy
from unidev._exchange.narrowing import checked_against_values

_CONSUMER = "a DLPack consumer"


def consumer_stream(stream: Any, device: BackendDevice) -> Stream | None:
    """What DLPack's `stream=` names. None for -1, with which a consumer takes the ordering upon itself."""
    if device.ordinal is None:
        return HOST  # Nothing is pending there, and cuda.core names its stream whatever the device.
    if stream == -1:
        return None
    if isinstance(stream, int) and stream == 0:
        raise ExchangeError("DLPack forbids stream=0; pass 1 for the default stream or 2 for the per-thread one")
    return resolve_stream(LEGACY if stream is None else stream, device.ordinal)


def lend_capsule(
    native: Any,
    device: BackendDevice,
    stream: Stream,
    max_version: tuple[int, int] | None,
    copy: bool | None,
    *,
    copied: bool = False,
    needs: Abilities | None = None,
    writable: bool = True,
) -> tuple[Any, Loan]:
    """A capsule for use on `stream`, and its loan. `needs` is what the consumer can hold, if that is known."""
    backends, ordinal = imported_backends(), device.ordinal
    hinted = None if needs else next((each for each in backends if each.is_importing()), None)
    importer = None if hinted is None else hinted.device("cpu" if ordinal is None else "cuda", ordinal or 0)
    # JAX names a helper stream, but reads on its own.
    on = stream if importer is None else importer.current_stream()
    # torch aborts the process on a negative stride.
    abilities = (
        needs
        or (importer and importer.abilities())
        or Abilities(_CONSUMER, ordinal, IS_SUPPORTED, negative_strides=False)
    )
    versioned = max_version is not None and max_version[0] >= 1

    layout, buffer, keeper = device.backend.describe(native, device, on)
    if layout.readonly and not (versioned or buffer.immutable or needs):
        # Such a capsule cannot say read-only. JAX's own memory goes out on trust, as it does from JAX.
        if copy is False:
            raise CopyNeededError("copy=False, but this array is read-only, and only DLPack 1.0 or later can say so")
        copy = True
    decision = plan(
        layout, "" if importer is None or device is not HOST_DEVICE else "numpy", buffer, abilities, None, copy
    )
    if decision is not SHARE:
        decision = checked_against_values(decision, native, device, layout, rounds=False)
        dtype = dtype_of_copy(decision, layout, device, _CONSUMER)
        if ordinal is None:
            native, device = aligned_copy(host_values(native, device, layout), dtype), HOST_DEVICE
        else:
            native = snapshot(native, device, dtype)
        layout, buffer, keeper = device.backend.describe(native, device, on)
        copied = True
    elif runtime.current.observers:
        announce(decision, layout, device, _CONSUMER)
    if copied:
        layout.readonly, buffer.immutable = False, abilities.immutable

    layout.readonly = layout.readonly or not writable
    readonly = layout.readonly or abilities.immutable
    if ordinal is None:
        loan = Loan(buffer, keeper, readonly)
    else:
        # A backend's own streams are kept alive, and a consumer's may be gone before its capsule is.
        lasting = on if any(each.stream_in_use(ordinal) is on for each in backends) else outliving(on)
        entry = None if lasting is on else on
        loan = StreamLoan(buffer, keeper, readonly, lasting, not readonly, device.native_writer(), entry)
        order(stream, on)
    for backend in backends:
        backend.expect_import(layout, loan, importer if backend is hinted else None)
    for observer in runtime.current.observers:
        observer.on_describe(layout)
        observer.on_loan(layout, loan, None, None)
    return dlpack.make_capsule(layout, loan, versioned, copied), loan
