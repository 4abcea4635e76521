"""`agnostic(jit=True)`: the body is traced by JAX, and run on the caller's memory."""

import functools
import importlib
import linecache
import os
import sys
import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from unidev._array import checks
from unidev._array.array import UniArray
from unidev._array.dtype_rules import default_dtype
from unidev._array.operands import native_at, wrap_operand
from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._backends.protocol.random import FrozenDrawError
from unidev._backends.protocol.transforms import transforms_of
from unidev._backends.registry import backend_named, general_device, is_installed
from unidev._bridge import templates
from unidev._bridge.call import as_array
from unidev._bridge.closures import arrays_under
from unidev._bridge.dispatch import call_function
from unidev._bridge.function import Function, Options
from unidev._bridge.targets import body_target
from unidev._core import runtime
from unidev._core.cuda.streams import Stream, is_capturing
from unidev._core.errors import ExchangeError
from unidev._core.layout import Layout
from unidev._exchange.copies import empty_with_address, while_reading
from unidev._exchange.lending import existing_buffer
from unidev._exchange.wrapper import public_native

_MOST_SIGNATURES = 128
_PREALLOCATE = "XLA_PYTHON_CLIENT_PREALLOCATE"
_LIBRARIES = ("unidev", "jax", "jaxlib", "numpy", "array_api_compat", "array_api_extra", "contextlib", "functools")


@functools.cache
def _compiler() -> Backend | None:
    if not is_installed("jax"):
        return None
    if "jax" not in sys.modules and _PREALLOCATE not in os.environ:
        # JAX would take three quarters of the GPU from a program that has never heard of it.
        os.environ[_PREALLOCATE] = "false"
        try:
            backend_named("jax").count("cpu")
        finally:
            del os.environ[_PREALLOCATE]
    return backend_named("jax")


@functools.cache
def _callback() -> Any:
    return importlib.import_module("unidev._backends.jax.callback")


class Fuser:
    def __init__(self, body: Callable[..., Any]) -> None:
        self._body = body
        self._known: dict[Hashable, _Fused] = {}

    def run(self, arguments: Any, arrays: Sequence[UniArray], home: BackendDevice) -> tuple[Any, list[Any]] | None:
        """A template of the results, and those. None if the body must run unfused."""
        jax = _compiler()
        if jax is None or (home.ordinal is not None and home.ordinal >= jax.count("cuda")):
            return None
        for array in arrays:
            if array._device.ordinal != home.ordinal and array._device.backend is not jax:
                return None
        if home.backend is not jax and (_callback().is_running() or is_capturing(home.current_stream())):
            return None  # XLA would wait for its own callback, and can take no part in a CUDA graph.
        if transforms_of(home.backend).is_recording():
            return None
        specs = tuple([(array.shape, array.dtype) for array in arrays])
        key = templates.structure_of_arguments(*arguments), specs, home, default_dtype(2, home)
        try:
            hash(key)
        except TypeError:  # An argument has no hash.
            return None
        fused = self._known.pop(key, None) or _Fused(self._body, templates.detached(arguments), home, jax)
        self._known[key] = fused
        if len(self._known) > _MOST_SIGNATURES:
            self._known.pop(next(iter(self._known.copy())), None)
        if not fused.serves(arrays):
            return None
        try:
            outputs = fused.run(arrays)
        except FrozenDrawError:
            fused.draws = True
        if not fused.serves(arrays):  # The first run shows what the body writes and draws.
            return None
        for error, message in fused.errors:
            checks.raise_if(wrap_operand(outputs.pop(0)), error, message)
        count = len(outputs) - len(fused.written)
        for at, value in zip(fused.written, outputs[count:], strict=True):
            arrays[at][...] = value
        return templates.detached(fused.results), outputs[:count]


def _needs_gradient(native: Any) -> bool:
    return getattr(native, "requires_grad", False)


def _share_memory(arrays: Sequence[UniArray]) -> bool:
    buffers = [existing_buffer(public_native(array), array._device) or id(array) for array in arrays]
    return len(set(buffers)) < len(buffers)


class _Fused:
    """The body for one signature.

    Its outputs are a flag for each of its `errors`, its results, and the values of the arguments that it has `written`.
    """

    errors: list[tuple[type[Exception], str]]
    results: Any
    written: Sequence[int] = ()
    # Whether it draws from a generator that no trace can advance.
    draws = False

    def __init__(self, body: Callable[..., Any], arguments: Any, home: BackendDevice, jax: Backend) -> None:
        from unidev._backends.jax import fusion

        self._body, self._arguments, self._home, self._jax = body, arguments, home, jax
        self._name = getattr(body, "__name__", type(body).__name__)
        self._closed_over = [array for _, array in arrays_under({"body": body, "arguments": arguments})]
        if home.backend is jax:
            self._compiled = fusion.for_jax(self._trace)
            return
        model = home.backend.device("cpu", 0) if home.backend.count("cpu") else general_device(None)
        device = jax.device("cpu", 0) if home.ordinal is None else jax.device("cuda", home.ordinal)
        self._foreign = foreign = fusion.ForAnother(self._trace, model, device)
        self._function = Function(
            lambda *arrays: foreign.call(list(arrays)), body_target(device.public), Options(copy=False), True
        )
        self._function.name, self._function.gives_new_arrays = self._name, True
        self._alignment, self._follows = device.abilities().alignment, transforms_of(home.backend).follows

    def serves(self, arrays: Sequence[UniArray]) -> bool:
        """A trace takes a weight for a constant, and arguments for separate. Autograd needs their old values."""
        if self.draws or any(map(_needs_gradient, self._closed_over)):
            return False
        return not self.written or not (_share_memory(arrays) or any(_needs_gradient(each._native) for each in arrays))

    def run(self, arrays: Sequence[UniArray]) -> list[Any]:
        if self._home.backend is self._jax:
            return self._compiled([self._in_jax(array) for array in arrays])
        natives = tuple(map(public_native, arrays))
        layouts = list(filter(None, map(self._layout_in_place, arrays)))
        if len(layouts) == len(arrays) and not runtime.current.observers:
            stream = self._home.current_stream()
            memories = [(array._buffer, array._native) for array in arrays if array._buffer.free_on is not stream]
            results = while_reading(memories, stream, functools.partial(self._filled, layouts, stream))
            if results is not None:
                return list(results)
        with self._foreign.at_full_width():
            return list(call_function(self._function, natives, {}))

    def _layout_in_place(self, array: UniArray) -> Layout | None:
        """That of an argument which XLA can read on the caller's GPU with no copy, no loan and no gradient."""
        native, home = array._native, self._home
        if array._device is not home or home.ordinal is None or array._view or self._follows(native):
            return None
        layout = home.backend.layout(native, home)
        return layout if layout.plain and not (0 in layout.shape or layout.ptr % self._alignment) else None

    def _filled(self, arguments: Sequence[Layout], stream: Stream) -> list[Any] | None:
        """Results that the caller's framework allocates, as for an operation of its own, or else None. Hot path."""
        if (kernel := self._foreign.kernel_for(arguments)) is None:
            return None
        made = [empty_with_address(spec.shape, spec.dtype, self._home) for spec in kernel.result_specs]
        out = [ptr for _, ptr in made]
        if not all(out):
            return None
        kernel.launch(out, [layout.ptr for layout in arguments], stream)
        return [result for result, _ in made]

    def _in_jax(self, array: UniArray) -> Any:
        if array._device.backend is self._jax:
            return public_native(array)
        return native_at(array, self._jax.default_device(), traced=True)

    def _trace(self, tracers: Sequence[Any]) -> list[Any]:
        from unidev._backends.jax.fusion import TRACE_ERRORS, is_still_this_trace

        arrays = [wrap_operand(tracer) for tracer in tracers]
        args, kwargs = templates.fill(self._arguments, arrays)
        raised: list[tuple[Any, type[Exception], str]] = []
        token = checks.own_trace.set(checks.OwnTrace(is_still_this_trace(), raised))
        try:
            returned = self._body(*args, **kwargs)
        except (*TRACE_ERRORS, ExchangeError) as error:
            cause = str(error).partition("\n")[0]
            raise TypeError(f"{self._name} cannot be traced for jit=True, at {_line_of(error)}\n{cause}") from error
        finally:
            checks.own_trace.reset(token)
        self.errors = [(error, message) for _, error, message in raised]
        self.results, found = templates.cut_out(returned, lambda leaf: as_array(leaf, self._jax))
        self.written = [at for at, array in enumerate(arrays) if public_native(array) is not tracers[at]]
        outputs = [*(wrap_operand(native) for native, _ in found), *(arrays[at] for at in self.written)]
        return list(map(self._in_jax, [*(flag for flag, _, _ in raised), *outputs]))


def _line_of(error: Exception) -> str:
    """The innermost line of the user's own."""
    frames = list(traceback.walk_tb(error.__traceback__))
    own = [each for each in frames if each[0].f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES]
    frame, number = (own or frames)[-1]
    file = frame.f_code.co_filename
    return f"{file}, line {number}: {linecache.getline(file, number).strip()}"
