"""XLA as the compiler of `agnostic(jit=True)`."""

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend.core import get_opaque_trace_state

from unidev._backends.jax import capsules
from unidev._backends.jax.imitation import imitating
from unidev._backends.jax.shares import at_once, drop_references
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.transforms import FlatFunction, Spec
from unidev._core import runtime
from unidev._core.cuda.streams import Stream, order
from unidev._core.dlpack import data_of
from unidev._core.dtypes import NARROWER
from unidev._core.layout import Layout

# What a trace raises when the body needs a value.
TRACE_ERRORS = (TypeError, jax.errors.JAXIndexError)


def is_still_this_trace() -> Callable[[], bool]:
    state = get_opaque_trace_state()
    return lambda: bool(get_opaque_trace_state() == state)


def for_jax(function: FlatFunction) -> FlatFunction:
    compiled = jax.jit(function)

    def call(arrays: Sequence[Any]) -> list[Any]:
        # `jit` would narrow an array that was made while x64 was on.
        with jax.enable_x64(jax.enable_x64.value or any(array.dtype in NARROWER for array in arrays)):
            results: list[Any] = compiled(arrays)
        return results

    return call


class ForAnother:
    """A function that computes on `device` in the dtypes of `model`. It is called and traced `at_full_width`."""

    def __init__(self, function: FlatFunction, model: BackendDevice, device: BackendDevice) -> None:
        def traced(arrays: Sequence[Any]) -> list[Any]:
            with imitating(model):  # Without the barrier, `jit` would hand an argument back.
                results: list[Any] = jax.lax.optimization_barrier(function(arrays))
            return results

        self._device = device
        self._kernel: Kernel | None = None
        # Each of its results is new memory.
        self.call = jax.jit(traced)

    @contextlib.contextmanager
    def at_full_width(self) -> Iterator[None]:
        """These settings are the calling thread's alone."""
        device = self._device.native_device
        with at_once(), jax.enable_x64(True), jax.default_device(device):
            yield

    def kernel_for(self, arguments: Sequence[Layout]) -> "Kernel | None":
        """The arguments' shapes and dtypes are the same on each call. None under `jax.disable_jit`. Hot path."""
        if jax.config.jax_disable_jit:
            return None
        self._kernel = self._kernel or self._compiled_for(arguments)
        return self._kernel

    def _compiled_for(self, arguments: Sequence[Layout]) -> "Kernel":
        with self.at_full_width():
            inputs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arguments]
            outputs = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in self.call.eval_shape(inputs)]
            # XLA puts each result into the donated argument of its shape and dtype.
            fill = jax.jit(lambda out, arrays: self.call(arrays), donate_argnums=0, keep_unused=True)
            executable = fill.lower(outputs, inputs).compile()
        return Kernel(executable, outputs, inputs, self._device)


class Kernel:
    """A compiled function that works on row-major GPU memory, whoever owns it."""

    def __init__(self, executable: Any, outputs: list[Any], inputs: list[Any], device: BackendDevice) -> None:
        self.result_specs = [Spec(each.shape, each.dtype) for each in outputs]
        self._executable, self._compute = executable, device.current_stream()
        self._importers = [capsules.unowned_importer(each.shape, each.dtype, device) for each in (*outputs, *inputs)]

    def launch(self, out: Sequence[int], arguments: Sequence[int], stream: Stream) -> None:
        """For the arrays at these addresses. It is ordered as if it ran on `stream`. Hot path."""
        compute = self._compute
        views = list(map(operator.call, self._importers, (*out, *arguments)))
        order(compute, stream)
        try:
            results = self._executable(views[: len(out)], views[len(out) :])
            for wanted, result in zip(out, results, strict=True):
                # The export raises if XLA had no memory to work in.
                ptr = data_of(capsules.export(result, compute._handle))
                if ptr != wanted:  # XLA may decline a donation.
                    runtime.current.driver.copy(wanted, ptr, result.nbytes, compute._handle, compute._ordinal)
        finally:
            order(stream, compute)
        drop_references()  # JAX would keep the exported arrays, which do not keep their memory.
