"""A stand-in for JAX's runtime, under unidev's real JAX backend.

Each GPU has one compute stream, in whose order memory is reused. Every array has a definition event, which is all
that an export or a download waits for. An import is defined by an event on the stream that it names.
"""

import contextlib
import operator
import weakref
from types import SimpleNamespace

import jax
import numpy as np

from tests.support.simulated.arrays import SimulatedArray, arrays_in, as_values, values_at
from tests.support.simulated.driver import GPUS, Clock
from tests.support.simulated.memory import extent
from unidev._backends.jax import capsules, devices
from unidev._backends.jax import memory as real
from unidev._backends.jax import shares as jax_shares
from unidev._backends.protocol.indexing import Indexing
from unidev._core import dlpack


class Gpu:
    """A device, and the sharding of an array on it."""

    platform, memory_kind = "gpu", "device"

    def __init__(self, driver, ordinal):
        self.id = self.local_hardware_id = ordinal
        self.addressable_devices = self.device_set = (self,)
        self.compute, self.transfers, *self.entries = (
            driver.new_stream(ordinal, f"XLA's {name} stream") for name in ("compute", "transfer", "entry", "2nd entry")
        )

    def get_stream_for_external_ready_events(self):
        self.entries.reverse()
        return self.entries[0].handle


class Buffer:
    def __init__(self, owner, definition):
        self.owner, self.definition = owner, definition
        self.exports = weakref.WeakSet()
        # JAX's own transfers from it, which a donation waits for.
        self.transfers = Clock()


class Export:
    def __init__(self, owner):
        self.owner = owner


class JaxArray(SimulatedArray):
    is_fully_addressable = True

    def __init__(self, framework, values, gpu, buffer):
        super().__init__(framework, values, gpu.id)
        self.sharding, self.buffer = gpu, buffer
        self.aval = SimpleNamespace(shape=self.shape, dtype=self.dtype)
        order = sorted(range(self.ndim), key=lambda axis: -self.strides[axis])
        self.format = SimpleNamespace(layout=SimpleNamespace(major_to_minor=order))
        framework.live[id(self)] = self

    def alive(self):
        if self.is_deleted():
            raise RuntimeError("Array has been deleted")
        return self.buffer

    def is_deleted(self):
        return self.buffer.owner is None

    def delete(self):
        self.buffer.owner = None

    def alias(self):
        """Another array on the same buffer, as `jax.device_put` makes."""
        return JaxArray(self.framework, self.values, self.sharding, self.alive())

    def platform(self):
        return "gpu"

    def is_ready(self):
        with self.framework.driver.lock:
            return self.framework.driver.memory.has_run(self.alive().definition)

    def unsafe_buffer_pointer(self):
        self.alive()
        return self.ptr

    def block_until_ready(self):
        self.framework.driver.block_until(self.alive().definition)
        return self

    def get(self):
        """A download, which waits for nothing but the definition."""
        driver = self.framework.driver
        stream = driver.new_stream(self.ordinal, "XLA's download stream")
        driver.memory.touch(stream, "a download by jax", [self.extent], after=self.alive().definition)
        driver.block_until(stream.clock)
        return self.values.copy()

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, stream=None, **_):
        buffer, driver = self.alive(), self.framework.driver
        if stream is None:
            self.block_until_ready()
        else:
            driver.step(driver.stream(stream, self.ordinal), buffer.definition)
        export = Export(buffer.owner)
        buffer.exports.add(export)
        return dlpack.make_capsule(self.described(), export)


class _Indexing(Indexing):
    def gather(self, native, window):
        return native.framework.compute(lambda values: _through(window, values.copy()), native)

    def with_window(self, device, native, window, value, reuse):
        def assign(values, value):
            values = values.copy()
            _through(window, values)[...] = value
            return values

        return native.framework.compute(assign, native, value, donate=reuse)

    def is_gone(self, native):
        return native.is_deleted()


def _through(window, values):
    strides = [stride * values.itemsize for stride in window.strides]
    return np.ndarray(window.shape, values.dtype, values, window.offset * values.itemsize, strides)


class _Overlay:
    """A module with some of its names replaced."""

    def __init__(self, module, **names):
        vars(self).update(names, _module=module)

    def __getattr__(self, name):
        return getattr(self._module, name)


class ImmutableFramework(real.JaxBackend):
    array_type = JaxArray
    namespace_name = "array_api_compat.numpy"

    def __init__(self, driver):
        super().__init__()
        self.driver, self.indexing = driver, _Indexing()
        self.gpus = [Gpu(driver, ordinal) for ordinal in range(GPUS)]
        self.live = weakref.WeakValueDictionary()

    def patches(self, public_routes):
        """Each module, name and value by which the real backend reaches this runtime."""
        module = _Overlay(
            jax,
            device_put=self.device_put,
            live_arrays=self.live_arrays,
            dlpack=SimpleNamespace(from_dlpack=self.from_dlpack),
            default_device=contextlib.nullcontext,
            sharding=SimpleNamespace(
                make_single_device_sharding=lambda gpu: gpu, get_abstract_mesh=lambda: SimpleNamespace(empty=True)
            ),
        )
        of_capsules = {
            "jax": module,
            "_jax": SimpleNamespace(dlpack_managed_tensor_to_buffer=self._import),
            "_import_capsule": capsules._public_import if public_routes else capsules._private_import,
            "_FROM_DLPACK": self.from_dlpack.__code__,
            "export": capsules._public_export,
        }
        of_memory = {
            "jax": module,
            "_copy": lambda array, dtype: self.compute(lambda values: values.astype(dtype), array),
            "_redefine": lambda tree: jax.tree.map(lambda array: self.compute(np.copy, array, donate=True), tree),
        }
        of_devices = {"jax": module, "compute_stream_handle": lambda gpu: gpu.compute.handle}
        tables = {jax_shares: {"jax": module}, capsules: of_capsules, devices: of_devices, real: of_memory}
        return [(owner, name, value) for owner, table in tables.items() for name, value in table.items()]

    # As a framework

    def current(self, ordinal=0):
        return self.gpus[ordinal].compute

    def array(self, values, ordinal=0, dtype=np.float32):
        """A new array, which a kernel on the compute stream fills."""
        return self.compute(lambda: np.asarray(values, dtype), ordinal=ordinal)

    def compute(self, function, *operands, ordinal=0, donate=False, **options):
        """With `donate`, the result takes the first operand's memory."""
        self.driver.enter("launch")
        arrays, after = arrays_in(operands), Clock()
        assert all(array.framework is self for array in arrays), "an operand is of another framework"
        (gpu,) = {array.sharding for array in arrays} or {self.gpus[ordinal]}
        for array in arrays:
            after.join(array.alive().definition)
        with np.errstate(all="ignore"):
            values = np.asarray(function(*as_values(operands), **options))
        if not donate:
            owner, ptr = self.driver.memory.allocate(values.nbytes, gpu.compute), None
        elif arrays[0].buffer.exports:
            raise RuntimeError("Donation requested for buffer with external reference")
        else:
            after.join(arrays[0].buffer.transfers)
            ptr = arrays[0].values.ctypes.data
            owner, arrays[0].buffer.owner = arrays[0].buffer.owner, None
        return self._defined(values, owner, gpu, gpu.compute, arrays, after, ptr)

    def device_put(self, source, gpu, may_alias=None):
        """A transfer, on a stream of its own. JAX keeps both ends from being reused until it has ended."""
        sources = arrays_in([source])
        after = Clock(self.driver.peek(gpu.compute))
        for array in sources:
            after.join(array.alive().definition)
        owner = self.driver.memory.allocate(as_values(source).nbytes, gpu.compute)
        result = self._defined(as_values(source), owner, gpu, gpu.transfers, sources, after)
        for array in sources:
            array.buffer.transfers.join(result.buffer.definition)
        for end in (owner, *(array.buffer.owner for array in sources)):
            self.driver.memory.keep_until_run(end, result.buffer.definition)
        return result

    def live_arrays(self, platform):
        arrays = [reference() for reference in self.live.valuerefs()]
        return [array for array in arrays if array is not None and not array.is_deleted()]

    def from_dlpack(self, producer):
        gpu = self.gpus[producer.__dlpack_device__()[1]]
        handle = gpu.get_stream_for_external_ready_events()
        return self._adopted(*dlpack.consume(producer.__dlpack__(stream=handle)), gpu, handle)

    def _import(self, capsule, gpu, stream, copy):
        return self._adopted(*dlpack.consume(capsule), gpu, stream)

    def _adopted(self, layout, owner, gpu, handle):
        definition = Clock(self.driver.step(self.driver.stream(handle, gpu.id)))
        values = values_at(layout.ptr, layout.shape, layout.dtype, layout.strides)
        return JaxArray(self, values, gpu, Buffer(owner, definition))

    def _defined(self, values, owner, gpu, stream, reads, after, ptr=None):
        result = values_at(ptr or owner.ptr, values.shape, values.dtype)
        self.driver.memory.touch(stream, "an operation by jax", [a.extent for a in reads], [extent(result)], after)
        result[...] = values
        return JaxArray(self, result, gpu, Buffer(owner, Clock(stream.clock)))

    # As a backend

    def _local_devices(self, kind):
        return dict(enumerate(self.gpus)) if kind == "cuda" else {}

    def default_device(self):
        return self.device("cuda", 0)

    def empty(self, shape, dtype, device):
        return self.array(np.zeros(shape), device.ordinal, dtype)

    def function(self, name, device):
        function = operator.getitem if name == "getitem" else operator.attrgetter(name)(self.namespace)
        return lambda *operands, **options: self.compute(function, *operands, ordinal=device.ordinal, **options)
