"""JAX's devices: what each can hold, its streams, and which one an array's sharding stands for."""

import dataclasses
import functools
from typing import Any

import jax

from unidev._backends.jax.callback import compute_stream_handle
from unidev._backends.protocol.backend import Backend, BackendDevice, always
from unidev._core import dtypes
from unidev._core.buffer import Buffer
from unidev._core.cuda.streams import HOST, Stream, stream_at
from unidev._core.device import Target
from unidev._core.errors import ExchangeError, UnsupportedTypeError
from unidev._core.plan import Abilities

# XLA checks the GPU's alignment only when it runs a computation.
_ALIGNMENT = {"cpu": 64, "cuda": 16}
_HOLDS_WITHOUT_X64 = dtypes.membership(dtypes.NAMES.difference(dtype.name for dtype in dtypes.NARROWER))


class JaxDevices(Backend):
    def __init__(self) -> None:
        super().__init__()
        self._by_sharding: dict[Any, BackendDevice] = {}
        self._odd_devices: dict[tuple[str, str], BackendDevice] = {}

    @functools.cache  # noqa: B019
    def _local_devices(self, kind: str) -> dict[int, Any]:
        try:
            devices = jax.local_devices(backend=kind)
        except RuntimeError:
            return {}
        return {device.local_hardware_id if kind == "cuda" else at: device for at, device in enumerate(devices)}

    def count(self, kind: str) -> int:
        return max(self._local_devices(kind), default=-1) + 1

    def _make_device(self, kind: str, number: int) -> BackendDevice:
        device, ordinal = self._local_devices(kind)[number], number if kind == "cuda" else None
        wide = Abilities(
            "jax", ordinal, dtypes.IS_SUPPORTED, _ALIGNMENT[kind], negative_strides=False, gaps=False, immutable=True
        )
        narrow = dataclasses.replace(wide, holds=_HOLDS_WITHOUT_X64, narrower=dtypes.NARROWER)
        stream = HOST if ordinal is None else stream_at(compute_stream_handle(device), ordinal)
        x64 = jax.enable_x64
        backend_device = BackendDevice(
            self, f"jax:{kind}:{number}", device, lambda: wide if x64.value else narrow, always(stream)
        )
        backend_device.constant_buffer = own_buffer(stream)
        backend_device.draws_work = ordinal is None and (self.count("cuda") > 0 or jax.device_count("cpu") > 1)
        if ordinal is not None:
            # Ordering the compute stream would not do: JAX's downloads and exports follow only an array's definition.
            backend_device.entry_stream = stream_at(device.get_stream_for_external_ready_events(), ordinal)
            stream._may_capture = backend_device.entry_stream._may_capture = False
        return backend_device

    def current_gpu(self) -> int:
        default = self.default_device().ordinal
        return min(self._local_devices("cuda")) if default is None else default

    def default_device(self) -> BackendDevice:
        default = jax.config.jax_default_device
        if default is None or isinstance(default, str):
            default = jax.local_devices(backend=default)[0]
        return self.device(*self._name_of(default))

    def _name_of(self, device: Any) -> tuple[str, int]:
        for kind in _ALIGNMENT:
            for number, candidate in self._local_devices(kind).items():
                if candidate == device:
                    return kind, number
        raise UnsupportedTypeError(f"unidev does not support JAX's device {device}; pass numpy.asarray(x)")

    def target_of(self, device: Any) -> Target | None:
        return Target("jax", *self._name_of(device)) if isinstance(device, jax.Device) else None

    def _device_at(self, sharding: Any) -> BackendDevice:
        if not sharding.addressable_devices:
            raise ExchangeError("this array lies wholly in other processes")
        kind, number = self._name_of(min(sharding.addressable_devices, key=lambda each: each.id))
        device = first = self.device(kind, number)
        if len(sharding.device_set) > 1:
            device = self._odd_devices.setdefault(("sharded", kind), BackendDevice(self, "jax", None, first.abilities))
            device.sharded, device.ordinal, device.entry_stream = True, first.ordinal, first.entry_stream
        elif kind == "cuda" and sharding.memory_kind == "pinned_host":
            host = self.device("cpu", 0)
            pinned = BackendDevice(self, "jax:cpu", host.native_device, host.abilities)
            device = self._odd_devices.setdefault(("pinned", kind), pinned)
        device.constant_buffer = device.constant_buffer or own_buffer(HOST)
        self._by_sharding[sharding] = device
        return device


def own_buffer(stream: Stream) -> Buffer:
    buffer = Buffer(stream)
    buffer.immutable = buffer.home_waits = True
    return buffer
