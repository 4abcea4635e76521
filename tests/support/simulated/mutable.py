"""Stand-ins for CuPy and torch: a current stream for each thread and GPU, and memory reused in stream order."""

import contextlib
import operator
import threading

import numpy as np

from tests.support.simulated.arrays import SimulatedArray, arrays_in, as_values, values_at
from tests.support.simulated.driver import GPUS
from tests.support.simulated.memory import Allocation
from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._backends.protocol.indexing import Indexing
from unidev._core import dlpack
from unidev._core import dtypes as _dtypes
from unidev._core.buffer import Buffer
from unidev._core.cuda.streams import LEGACY, stream_at
from unidev._core.plan import Abilities


class Storage:
    """Shared by an array and its views. `found` is unidev's buffer or loan."""

    def __init__(self, owner, found=None):
        self.owner, self.found = owner, found


class MutableArray(SimulatedArray):
    requires_grad = False

    def __init__(self, framework, values, ordinal, storage, is_view=False):
        super().__init__(framework, values, ordinal)
        self.storage, self.is_view = storage, is_view

    def viewing(self, values):
        return type(self)(self.framework, values, self.ordinal, self.storage, is_view=True)

    def __getitem__(self, key):
        key = key if isinstance(key, tuple) else (key,)
        if arrays_in(key):
            return self.framework.compute(operator.getitem, self, key)
        return self.viewing(self.values[key if ... in key else (*key, ...)])

    def __setitem__(self, key, value):
        target = self if arrays_in([key]) else self[key]
        if self.framework.launch("an assignment", arrays_in([key, value]), [target]):
            self.values[as_values(key)] = as_values(value)

    def _update(self, function, other):
        if self.framework.launch("an update", arrays_in([other]), [self]):
            function(self.values, as_values(other), out=self.values)
        return self

    def __iadd__(self, other):
        return self._update(np.add, other)

    def __isub__(self, other):
        return self._update(np.subtract, other)

    def __imul__(self, other):
        return self._update(np.multiply, other)

    def __itruediv__(self, other):
        return self._update(np.divide, other)

    def get(self):
        """A download on the current stream, for which the host waits."""
        framework = self.framework
        framework.launch("a download", [self], [])
        framework.driver.block_until(framework.current(self.ordinal).clock)
        return self.values.copy()

    def __dlpack_device__(self):
        return dlpack.CUDA, self.ordinal

    def __dlpack__(self, stream=None, max_version=None, **_):
        """As without unidev: the consumer's stream follows the current one, once."""
        driver = self.framework.driver
        driver.step(driver.stream(stream or LEGACY, self.ordinal), self.framework.current(self.ordinal).clock)
        return dlpack.make_capsule(self.described(), self, versioned=max_version is not None)


class _ForwardIndexing(Indexing):
    """torch's: it has no negative strides."""

    negative_steps = False

    def flip(self, native, axes):
        return native.framework.compute(np.flip, native, tuple(axes))

    def is_view(self, native):
        return native.is_view

    def restride(self, native, window):
        return native.viewing(values_at(native.ptr + window.offset, window.shape, native.dtype, window.strides))


class MutableFramework(Backend):
    namespace_name = "array_api_compat.numpy"

    def __init__(self, name, driver, array_type, negative_strides):
        super().__init__()
        self.name, self.driver, self.array_type = name, driver, array_type
        self.indexing = Indexing() if negative_strides else _ForwardIndexing()
        self._thread = threading.local()

    # As a framework

    def current(self, ordinal=0):
        return self.driver.stream(vars(self._thread).get(ordinal, LEGACY), ordinal)

    def use(self, stream):
        """Make `stream` the calling thread's current one on its GPU."""
        vars(self._thread)[stream.device_id] = stream.handle

    @contextlib.contextmanager
    def using(self, stream):
        before = self.current(stream.device_id)
        self.use(stream)
        try:
            yield
        finally:
            self.use(before)

    def array(self, values, ordinal=0, dtype=np.float32):
        """A new array, which a kernel on the current stream fills."""
        values = np.asarray(values, dtype)
        return self._filled(values, ordinal, "a new array", [])

    def from_dlpack(self, producer):
        ordinal = producer.__dlpack_device__()[1]
        layout, owner = dlpack.consume(producer.__dlpack__(stream=self.current(ordinal).handle, max_version=(1, 0)))
        return self._over(layout, Storage(owner))

    def launch(self, what, reads, writes):
        """Queue a kernel on the current stream. Returns whether it is to be computed."""
        self.driver.enter("launch")
        (ordinal,) = {array.ordinal for array in (*reads, *writes)}
        assert all(array.framework is self for array in (*reads, *writes)), "an operand is of another framework"
        reads, writes = [array.extent for array in reads], [array.extent for array in writes]
        return self.driver.memory.touch(self.current(ordinal), f"{what} by {self.name}", reads, writes)

    def compute(self, function, *operands, ordinal=0, **options):
        arrays = arrays_in(operands)
        with np.errstate(all="ignore"):
            values = np.asarray(function(*as_values(operands), **options))
        return self._filled(values, arrays[0].ordinal if arrays else ordinal, "an operation", arrays)

    def _filled(self, values, ordinal, what, reads):
        result = self.empty(values.shape, values.dtype, self.device("cuda", ordinal))
        if self.launch(what, reads, [result]):
            result.values[...] = values
        return result

    def _over(self, layout, storage):
        values = values_at(layout.ptr, layout.shape, layout.dtype, layout.strides)
        return self.array_type(self, values, layout.ordinal, storage)

    # As a backend

    def count(self, kind):
        return GPUS if kind == "cuda" else 0

    def _make_device(self, kind, number):
        abilities = Abilities(self.name, number, _dtypes.IS_SUPPORTED, negative_strides=self.indexing.negative_steps)

        def current_stream():
            return stream_at(self.current(number).handle, number)

        return BackendDevice(self, f"{self.name}:cuda:{number}", number, lambda: abilities, current_stream)

    def default_device(self):
        return self.device("cuda", 0)

    def admit(self, native):
        return native, self.device("cuda", native.ordinal)

    def is_traced(self, native):
        return native.requires_grad

    def pin_to_stream(self, native, stream):
        self.driver.memory.record_stream(native.storage.owner, self.driver.stream(stream.handle, native.ordinal))

    def layout(self, native, device):
        return native.described()

    def find(self, native):
        return native.storage.found

    def attach(self, native, device, stream, is_home=False):
        # A new buffer may take unidev's lock, which comes before the driver's.
        buffer = native.storage.found or self._new_buffer(native, device, stream, is_home)
        with self.driver.lock:
            native.storage.found = native.storage.found or buffer
            return native.storage.found

    def _new_buffer(self, native, device, stream, is_home):
        """torch's allocator can be told of another stream, and CuPy's can be asked for its own."""
        owner, seen = native.storage.owner, self.driver.stream(stream.handle, native.ordinal)
        if isinstance(owner, Allocation) and not is_home and owner.stream is not seen:
            if self.name != "torch" or stream is not device.current_stream():
                buffer = Buffer(None)
                buffer.observe(stream)
                return buffer
            self.driver.memory.record_stream(owner, seen)
        return Buffer(stream)

    def keeper(self, native, buffer):
        return native.storage

    def identity(self, native):
        return native.ptr, native.shape, native.strides

    def stream_in_use(self, ordinal):
        return self.device("cuda", ordinal).current_stream()

    def view(self, layout, loan, device):
        return self._over(layout, Storage(None, loan))

    def empty(self, shape, dtype, device):
        nbytes = int(np.prod(shape)) * dtype.itemsize
        allocation = self.driver.memory.allocate(nbytes, self.current(device.ordinal))
        return self.array_type(self, values_at(allocation.ptr, shape, dtype), device.ordinal, Storage(allocation))

    def copy(self, native, dtype, device):
        return self.compute(lambda values: values.astype(dtype), native)

    def function(self, name, device):
        if name in ("getitem", "setitem"):
            return getattr(operator, name)
        function = operator.attrgetter(name)(self.namespace)
        if name in ("permute_dims", "broadcast_to"):
            return lambda native, *args, **options: native.viewing(function(native.values, *args, **options))
        return lambda *operands, **options: self.compute(function, *operands, ordinal=device.ordinal, **options)


class CuPyArray(MutableArray):
    pass


class TorchArray(MutableArray):
    def set_(self, other):
        from unidev._backends.torch.moves import note_move  # The rest of the simulation needs no torch.

        storage = self.storage
        vars(self).update(vars(other))
        if storage.found is not None:
            note_move(self, storage.found, storage)
