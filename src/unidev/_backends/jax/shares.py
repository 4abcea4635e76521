"""JAX arrays on another framework's memory, and how such a share ends before that memory changes."""

import contextlib
import functools
import gc
import threading
import time
import weakref
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jaxlib import _jax

from unidev._backends.protocol.backend import BackendDevice
from unidev._core import runtime
from unidev._core.buffer import WriteListener
from unidev._core.foreign_threads import is_foreign
from unidev._core.layout import Layout
from unidev._core.loan import Loan

drop_references = getattr(_jax, "collect_garbage", functools.partial(gc.collect, 0))


class Share(WriteListener):
    """Refers to the loan, which lives for as long as XLA holds the memory."""

    __slots__ = ("array", "device", "ended", "older", "ptr", "runtime", "shape", "shares")
    goes_last = True
    array: weakref.ref[Any] | None
    device: BackendDevice
    ended: bool
    # An earlier share at the same address.
    older: "Share | None"
    ptr: int
    runtime: object
    shape: tuple[int, ...]
    shares: "Shares"

    def before_write(self) -> bool:
        self.end(with_lost_aliases=True)
        return False

    def end(self, with_lost_aliases: bool) -> None:
        """Delete the array, and order what follows after JAX's pending reads."""
        if self.ended or self() is None:
            return
        array = None if self.array is None else self.array()
        is_lost = array is None or array.is_deleted()
        if array is not None and not is_lost:
            array.delete()  # This takes JAX's other arrays on the same buffer with it.
        del array
        # In a forked child, JAX's pending work never runs.
        reads_late = self.device.ordinal is None and self.runtime is runtime.current
        if reads_late and self._is_held():
            runtime.report("host wait", 0, "memory that JAX shares on the CPU is about to change, so its work must end")
            drain(self.device.native_device)
        if is_lost and with_lost_aliases and self._is_held():
            for alias in jax.live_arrays(self.device.native_device.platform):
                if _local_shape(alias) == self.shape and self.shares.pointer_if_free(alias) == self.ptr:
                    alias.delete()
        if reads_late and self._is_held():
            self._await_other_threads()
        self.ended = True
        _forget(self)
        if (loan := self()) is not None:
            loan.close()

    def _is_held(self) -> bool:
        """By a pending computation, or by an alias such as `device_put` or `numpy.asarray` makes."""
        drop_references()
        return self() is not None

    def _await_other_threads(self) -> None:
        """A computation that can still matter has a result that is alive and not ready."""
        if is_foreign(threading.current_thread()):
            return  # One of XLA's own threads, in a callback for which such a result waits.
        unready = [array for array in jax.live_arrays("cpu") if not _is_over(array)]
        while unready and self._is_held():
            if _is_over(unready[-1]):
                unready.pop()
            else:
                time.sleep(0.0002)


def _local_shape(array: Any) -> Any:
    return array.shape if array.is_fully_addressable else array.sharding.shard_shape(array.shape)


def _is_over(array: Any) -> bool:
    try:
        return bool(array.is_ready())
    except RuntimeError:  # It has been deleted or donated.
        return True


def _forget(share: Share) -> None:
    older, newest = share.older, share.shares.newest
    while older is not None and (older.ended or older() is None):
        older = older.older
    share.older = older
    if newest.get(share.ptr) is share:
        if older is None:
            newest.pop(share.ptr, None)
        else:
            newest[share.ptr] = older


class Shares:
    def __init__(self) -> None:
        # The newest share of mutable memory at each address, by which its aliases are recognised.
        self.newest: dict[int, Share] = {}
        self._devices: dict[Any, BackendDevice] = {}

    def open(self, layout: Layout, loan: Loan, device: BackendDevice, array: Any) -> None:
        """Note that JAX holds `loan`, in `array` if that is known. Hot path."""
        if loan.buffer.immutable and not loan.buffer.home_waits:
            return  # The memory has become JAX's own, to donate too, so it must leave by JAX's exports.
        share = Share(loan, _forget)
        share.ptr, share.shape, share.device, share.shares = layout.ptr, layout.shape, device, self
        share.ended, share.array, share.older, share.runtime = False, None, None, runtime.current
        if array is not None:
            share.array = weakref.ref(array)
            array._unidev_share = share
        if not loan.buffer.immutable:
            share.older = self.newest.get(layout.ptr)
            self._devices[device.native_device] = device
            self.newest[layout.ptr] = share
            loan.buffer.listen(id(loan), share)

    def find(self, array: Any, ptr: int | None = None) -> Share | None:
        """The share that a concrete array belongs to. Hot path."""
        share: Share | None = getattr(array, "_unidev_share", None)
        if share is None and self.newest:
            share = self.newest.get(ptr or self.pointer_if_free(array))
        return share

    def loans_under(self, array: Any) -> list[Loan]:
        """An alias may belong to any share at its address."""
        share, loans = self.find(array), []
        while share is not None:
            if not share.ended and (loan := share()) is not None:
                loans.append(loan)
            share = None if hasattr(array, "_unidev_share") else share.older
        return loans

    def pointer_if_free(self, array: Any) -> int:
        """The array's address, or 0 if it has none or the CPU would wait for it, as it never does for a share."""
        try:
            if array.is_deleted():
                return 0
            if len(devices := array.sharding.device_set) > 1:  # It is an alias of its shard, if it has only one here.
                has_one = len(array.sharding.addressable_devices) == 1
                return self.pointer_if_free(array.addressable_data(0)) if has_one else 0
            device = self._devices.get(*devices)
            if device is None or (device.ordinal is None and not array.is_ready()):
                return 0
            return device.backend.pointer(array, device)
        except RuntimeError:  # Its computation failed, or another thread has just deleted or donated it.
            return 0


def outside_any_mesh() -> Any:
    """Under `jax.set_mesh`, JAX refuses to compute with an array that is on one device."""
    return contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None)


@contextlib.contextmanager
def at_once() -> Iterator[None]:
    """Compute on one device now, whatever trace or mesh the caller is under."""
    with jax.core.eval_context(), outside_any_mesh():
        yield


@functools.cache
def _fence(device: Any) -> tuple[Any, Any]:
    return jax.jit(lambda x: x + 1), jax.device_put(np.float32(0), device)


def drain(device: Any) -> None:
    """JAX runs a thread's computations in order on the CPU, so waiting for a new one waits for them all."""
    with at_once():
        step, zero = _fence(device)
        step(zero).block_until_ready()
