"""XLA as the compiler of `agnostic(jit=True)`."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax

from unidev._backends.jax import capsules
from unidev._backends.jax.imitation import imitating
from unidev._backends.jax.shares import outside_any_mesh
from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.transforms import FlatFunction, Spec
from unidev._core import runtime
from unidev._core.cuda.streams import Stream, order
from unidev._core.dlpack import data_of
from unidev._core.dtypes import NARROWER
from unidev._core.layout import Layout

# What a trace raises when the body needs a value.
TRACE_ERRORS = (TypeError, jax.errors.JAXIndexError)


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
            with imitating(model):
                results: list[Any] = jax.lax.optimization_barrier(
                    function(arrays)
                )  # `jit` would hand an argument back.
            return results

        self._device = device
        # Each of its results is new memory.
        self.call = call = jax.jit(traced)
        # XLA puts each result into the donated argument of its shape and dtype.
        self._fill = jax.jit(lambda out, arrays: call(arrays), donate_argnums=0, keep_unused=True)

    @contextlib.contextmanager
    def at_full_width(self) -> Iterator[None]:
        """These settings are the calling thread's alone."""
        device = self._device.native_device
        with jax.core.eval_context(), outside_any_mesh(), jax.enable_x64(True), jax.default_device(device):
            yield

    def result_specs(self, layouts: Sequence[Layout]) -> list[Spec]:
        with self.at_full_width():
            found = self.call.eval_shape([jax.ShapeDtypeStruct(each.shape, each.dtype) for each in layouts])
        return [Spec(each.shape, each.dtype) for each in found]

    def fill(self, out: Sequence[Layout], arguments: Sequence[Layout], stream: Stream) -> None:
        """Works on row-major GPU memory as a kernel on `stream` would. Hot path."""
        device, compute = self._device, self._device.current_stream()
        order(compute, stream)
        try:
            with self.at_full_width():
                views = [[capsules.imported_unowned(each, device) for each in part] for part in (out, arguments)]
                results = self._fill(*views)
            for result, layout in zip(results, out, strict=True):
                ptr = data_of(capsules.export(result, compute._handle))  # This raises if XLA had no memory to work in.
                if ptr != layout.ptr:  # `jax.disable_jit` donates nothing.
                    runtime.current.driver.copy(layout.ptr, ptr, layout.nbytes, compute._handle, compute._ordinal)
        finally:
            order(stream, compute)
