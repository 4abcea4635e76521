"""JAX's memory. Its devices are in `devices`, and its arrays on other frameworks' memory in `shares`."""

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import Tracer
from jaxlib import _jax

from unidev._backends.jax import capsules, deletion, pool
from unidev._backends.jax.devices import JaxDevices, own_buffer
from unidev._backends.jax.imitation import imitative
from unidev._backends.jax.shares import Shares, at_once, drain, drop_references
from unidev._backends.protocol.backend import BackendDevice
from unidev._core import dtypes, runtime
from unidev._core.buffer import Buffer, ExportBuffer
from unidev._core.cuda.streams import HOST, Stream, is_capturing, is_idle, order, usable_handle
from unidev._core.cuda.transfers import SMALL_UPLOAD, STAGED_UPLOAD_FROM
from unidev._core.dtypes import DType
from unidev._core.errors import ExchangeError, UnsupportedTypeError
from unidev._core.layout import Layout
from unidev._core.loan import Loan, StreamLoan
from unidev._core.trees import Node

_MOST_WAITING_IMPORTS = 16


class _Export:
    """Keeps a JAX array's memory. The capsule stops it being donated or freed meanwhile."""

    __slots__ = ("array", "capsule")
    array: Any
    capsule: Any


# The barrier keeps `jit` from handing its argument back as it is.
_copy = jax.jit(lambda x, dtype: jax.lax.optimization_barrier(x.astype(dtype)), static_argnums=1)
_redefine = jax.jit(jax.lax.optimization_barrier, donate_argnums=0)


class JaxBackend(JaxDevices):
    name = "jax"
    array_type = _jax.ArrayImpl
    namespace_name = "jax.numpy"
    immutable = True
    usage = staticmethod(pool.usage)

    def __init__(self) -> None:
        super().__init__()
        self._latest: tuple[object, Any] = None, None
        self._shares = Shares()

    def admit(self, native: Any) -> tuple[Any, BackendDevice]:
        """Hot path."""
        if not dtypes.IS_SUPPORTED[native.aval.dtype]:
            if jax.dtypes.issubdtype(native.dtype, jax.dtypes.prng_key):
                raise UnsupportedTypeError("this is a JAX random key, not an array; pass jax.random.key_data(x)")
            raise dtypes.unsupported(native.dtype)
        if type(native) is not self.array_type and self.is_traced(native):
            return native, self.default_device()
        if native.is_deleted():
            raise _deleted()
        sharding, (latest, device) = native.sharding, self._latest
        if sharding is not latest:  # Its hash and its comparison are slow.
            device = self._by_sharding.get(sharding) or self._device_at(sharding)
            self._latest = sharding, device
        return native, device

    def is_traced(self, native: Any) -> bool:
        return isinstance(native, Tracer)

    def has_memory(self, native: Any) -> bool:
        return not isinstance(native, Tracer)

    def local_parts(self, native: Any) -> list[Any]:
        is_whole = self.is_traced(native) or len(native.sharding.device_set) == 1
        return [native] if is_whole else [shard.data for shard in native.addressable_shards]

    def split_tree(self, node: Any) -> Node | None:
        root = iter([False])  # Only the first object that JAX asks about is looked into.
        keyed, structure = jax.tree.flatten_with_path(node, is_leaf=lambda _: next(root, True))
        if structure.node_data() is None:
            return None
        keys = [_plain_key(key) for (key,), _ in keyed]
        return keys, [child for _, child in keyed], structure.unflatten

    def check_can_leave(self, native: Any) -> None:
        if self.is_traced(native):
            raise ExchangeError(
                "this is a JAX tracer, which has no memory to hand over; "
                "to call another framework under jit, vmap or grad, use unidev.runs_on"
            )
        if native.is_deleted():
            raise _deleted()

    def check_can_gather(self, native: Any) -> None:
        if not (native.is_fully_addressable or native.is_fully_replicated):
            raise ExchangeError(
                "this array is sharded over several processes; the target 'torch' makes it a DTensor, "
                "and jax.experimental.multihost_utils.process_allgather gathers it"
            )

    def layout(self, native: Any, device: BackendDevice) -> Layout:
        self.check_can_leave(native)
        if device.sharded:
            raise ExchangeError("this array is sharded over several devices; gather it on one with to_device")
        return capsules.inspected(native, device)

    def pointer(self, native: Any, device: BackendDevice) -> int:
        return capsules.inspected(native, device).ptr

    def find(self, native: Any) -> Buffer | Loan | None:
        if self.is_traced(native):
            return None
        share = self._shares.find(native)
        return (share and share()) or getattr(native, "_unidev_buffer", None)

    def attach(self, native: Any, device: BackendDevice, stream: Stream, is_home: bool = False) -> Buffer:
        buffer = own_buffer(device.current_stream())
        if not self.is_traced(native):
            native._unidev_buffer = buffer
        return buffer

    def describe(self, native: Any, device: BackendDevice, stream: Stream) -> tuple[Layout, Buffer, object]:
        """JAX orders `stream` after the computation that defines the array; on the CPU it waits. Hot path."""
        if type(native) is not self.array_type or native.is_deleted():
            self.check_can_leave(native)
        compute = device.current_stream()
        if stream is HOST:
            capsule = capsules.export(native, None)
        else:
            if stream._may_capture and is_capturing(stream):
                stream = compute  # A capture can wait for nothing outside it; whoever replays it does.
            if runtime.current.observers and stream is not compute:
                runtime.report("stream wait", 0, f"{stream} waits for the JAX computation that defines the array")
            capsule = capsules.export(native, stream._handle if stream._thread is None else usable_handle(stream))
        layout, notes = capsules.described(capsule, native.aval, device), native.__dict__
        if "_unidev_share" in notes or self._shares.newest:
            share = self._shares.find(native, layout.ptr)
            if share is not None and (loan := share()) is not None:
                del capsule
                drop_references()  # JAX would keep the array, and so the loan, until its next call.
                return layout, loan.buffer, loan.keeper
        buffer = notes.get("_unidev_buffer")
        if buffer is None:
            buffer = ExportBuffer(compute, stream)
        else:
            buffer.observe(stream)
        keeper = _Export()
        keeper.array, keeper.capsule = native, capsule
        return layout, buffer, keeper

    def numpy_view(self, native: Any) -> Any:
        """Hot path."""
        if type(native) is not self.array_type or self._shares.find(native) is not None:
            return None
        try:
            return np.asarray(memoryview(native))
        except BufferError:  # The buffer protocol lacks the dtype or the layout.
            return None

    def view(self, layout: Layout, loan: Loan, device: BackendDevice) -> Any:
        """Hot path."""
        array = capsules.imported(
            layout, loan, device, device.entry_stream if type(loan) is StreamLoan and loan.waits else None
        )
        self._shares.open(layout, loan, device, array)
        return array

    def views(
        self,
        layouts: Sequence[Layout],
        loans: Sequence[Loan],
        device: BackendDevice,
        stream: Stream,
        users: set[Stream],
    ) -> list[Any]:
        """JAX blocks once 56 imports wait. So many are imported as if ready, and one computation defines them anew."""
        busy = [user for user in users if not is_idle(user)]
        entry = device.entry_stream if busy else None
        many = entry is not None and len(layouts) > _MOST_WAITING_IMPORTS
        # A computation would give any other layout back as row-major.
        anew = [at for at, layout in enumerate(layouts) if layout.plain or layout.is_row_major()] if many else []
        for user in busy:
            if anew:
                order(stream, user)
            if entry is not None and len(anew) < len(layouts):
                order(entry, user)
        ready = set(anew)
        arrays = [
            capsules.imported(layouts[at], loan, device, None if at in ready else entry)
            for at, loan in enumerate(loans)
        ]
        if anew:
            with at_once():
                for at, array in zip(anew, _redefine([arrays[at] for at in anew]), strict=True):
                    arrays[at] = array
        for layout, loan, array in zip(layouts, loans, arrays, strict=True):
            self._shares.open(layout, loan, device, array)
        return arrays

    def loans_under(self, native: Any) -> list[Loan]:
        return [] if self.is_traced(native) else self._shares.loans_under(native)

    def take_back(self, view: Any) -> None:
        share = getattr(view, "_unidev_share", None)
        loan = None if share is None else share()
        if share is not None and loan is not None:
            for listener in loan.buffer.listeners.copy().values():
                if listener.depends_on(loan):
                    listener.before_write()
            del loan
            share.end(with_lost_aliases=False)

    def end_export(self, native: Any, keeper: object) -> None:
        # On the CPU an export only makes JAX skip a donation, and freed memory there would crash a late reader.
        if isinstance(keeper, _Export) and keeper.array is native and native.platform() != "cpu":
            keeper.capsule = None

    def undonatable(self, native: Any, device: BackendDevice) -> Any:
        """JAX refuses to donate exported memory. An export refers to its array, so another array must hold it."""
        if device.ordinal is None:
            return native  # On the CPU it reuses no imported memory.
        alias = _recommitted(native, True, takes_over=True)
        alias._unidev_export = capsules.export(native, device.current_stream()._handle)
        return alias

    def left_unplaced(self, native: Any, device: BackendDevice) -> Any:
        """JAX runs a computation where its committed arguments are, and commits every import."""
        if native.ndim > 1 and not self.layout(native, device).is_row_major():
            return native  # JAX reads any uncommitted array as row-major.
        alias = _recommitted(native, False, takes_over=True)
        alias._unidev_import = native  # The checking mode watches a share for as long as this lives.
        return alias

    def anchored(self, native: Any, device: BackendDevice) -> Any:
        if not device.draws_work or native.committed:
            return native
        alias = _recommitted(native, True, takes_over=False)
        alias._unidev_was_unplaced = True
        return alias

    def reads_late(self, device: BackendDevice, traced: bool) -> bool:
        return traced or device.ordinal is None  # A trace keeps its constants.

    def await_reads(self, device: BackendDevice) -> None:
        if device.ordinal is None:
            drain(device.native_device)

    def is_importing(self) -> bool:
        """DLPack has no way to ask what a consumer can hold. A class may have forwarded the request."""
        return capsules.is_in_from_dlpack()

    def expect_import(self, layout: Layout, loan: Loan, device: BackendDevice | None) -> None:
        if device is not None:
            self._shares.open(layout, loan, device, None)

    def moves_itself(self, native: Any) -> bool:
        return True

    def drop_references(self) -> None:
        drop_references()

    def empty(self, shape: tuple[int, ...], dtype: DType, device: BackendDevice) -> Any:
        with at_once():
            return jnp.zeros(shape, dtype, device=device.native_device)

    def copy(self, native: Any, dtype: DType, device: BackendDevice) -> Any:
        if self.is_traced(native):
            return native.astype(dtype)
        with _as_it_is(native, device.native_device):
            return _copy(native, dtype)

    def upload(self, host: np.ndarray[Any, Any], device: BackendDevice) -> Any:
        if host.nbytes >= STAGED_UPLOAD_FROM:
            return self.seal(super().upload(host, device))
        with jax.core.eval_context():  # `device_put` reads its argument after it has returned.
            if host.nbytes <= SMALL_UPLOAD:
                return jax.device_put(host.copy(), device.native_device)
            return jax.device_put(host, device.native_device).block_until_ready()

    def move(self, native: Any, device: BackendDevice) -> Any:
        if self.is_traced(native):
            return jax.device_put(native, device.native_device)
        if not native.is_fully_addressable:  # It is replicated, or could not be gathered.
            native = native.addressable_data(0)
        with jax.core.eval_context():
            return jax.device_put(
                native, jax.sharding.make_single_device_sharding(device.native_device), may_alias=False
            )

    def is_out_of_memory(self, error: Exception) -> bool:
        return isinstance(error, RuntimeError | ValueError) and "RESOURCE_EXHAUSTED" in str(error)

    def seal(self, native: Any, keeper: object = None) -> Any:
        if native.platform() == "cpu":
            return native
        self.end_export(native, keeper)
        with _as_it_is(native, self.admit(native)[1].native_device):
            sealed = _redefine(native)
        if isinstance(keeper, _Export):
            keeper.array = sealed
        return sealed

    def function(self, name: str, device: BackendDevice) -> Callable[..., Any]:
        return imitative(name, super().function(name, device))

    def finish(self, native: Any) -> None:
        if not self.is_traced(native):
            native.block_until_ready()


def _plain_key(key: Any) -> Any:
    return next(getattr(key, name) for name in ("key", "name", "idx") if hasattr(key, name))


def _recommitted(native: Any, committed: bool, takes_over: bool) -> Any:
    """`device_put` cannot take a commitment back."""
    alias = deletion.alias_of(native, committed)
    if (share := getattr(native, "_unidev_share", None)) is not None:
        alias._unidev_share = share
        if takes_over:
            share.array = weakref.ref(alias)
    return alias


@contextlib.contextmanager
def _as_it_is(native: Any, device: Any) -> Iterator[None]:
    """Compute at once, at the array's own width though x64 is off, and on its device though it is uncommitted."""
    wide = jax.enable_x64.value or native.dtype in dtypes.NARROWER
    with at_once(), jax.enable_x64(wide), jax.default_device(device):
        yield


def _deleted() -> ExchangeError:
    return ExchangeError(
        "this JAX array has been deleted: it was donated, or it shared memory that was then written or borrowed; "
        "keep a value with to(x, 'jax'), or wrap it with unidev.asarray before that happens"
    )


deletion.install()
BACKEND = JaxBackend()
