"""What all the steps of one followed call share: its constants, its body and rules, and the ways to run them."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any, NamedTuple, TypeAlias

from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._backends.protocol.transforms import Mask, Memo, Spec, floating, has_gradient, spread, substitute
from unidev._bridge import rules
from unidev._bridge.buffers import Buffers, InPlace, run_elsewhere
from unidev._bridge.call import Call, spec_of
from unidev._bridge.closures import History
from unidev._bridge.eager import MAY_WRITE, Source, argument_at, caller_among, run_now
from unidev._core.cuda.streams import Stream
from unidev._core.dtypes import DType, LazyTable
from unidev._exchange.handover import report_copy
from unidev._exchange.narrowing import require_integers_fit


class Frame(NamedTuple):
    """Where a step works. `batch` is the axes that a body with vmap="batched" finds in front of every array."""

    device: BackendDevice
    constants: Sequence[Any]
    batch: tuple[int, ...] = ()

    def copy(self, array: Any, dtype: DType | None = None) -> Any:
        backend = self.device.backend
        if backend.immutable and dtype is None:
            return array
        return backend.copy(array, backend.dtype_of(array) if dtype is None else dtype, self.device)

    def zeros_like(self, array: Any) -> Any:
        return self.device.ops["zeros_like"](array)

    def sum(self, array: Any, axis: int) -> Any:
        return self.device.ops["sum"](array, axis=axis, keepdims=True)[(slice(None),) * axis + (0, ...)]


Perform: TypeAlias = Callable[[Sequence[Any], Frame, Sequence[Any], Memo | None], list[Any]]


class Operation:
    """The caller's framework sees only its own arrays. The other arguments are constants, which each step puts back."""

    def __init__(self, call: Call, sources: Sequence[Source], caller: Backend) -> None:
        self.call, self._caller, function = call, caller, call.function
        self.own = [device.backend is caller for _, device in sources]
        self._constants = constants = [source for source in sources if source[1].backend is not caller]
        self.constants_at: LazyTable[BackendDevice, list[Any]] = LazyTable(
            lambda device: [argument_at(call, *source, device) for source in constants]
        )
        specs = [spec_of(native, device.backend) for native, device in sources]
        self.input_specs = list(compress(specs, self.own))
        self._casts = [None if call.backend.immutable else function.dtype(spec.dtype) for spec in specs]
        narrower = call.target.device_near(caller_among(sources)).abilities().narrower if call.crosses else {}
        self._seen_specs = [
            Spec(spec.shape, narrower.get(spec.dtype, spec.dtype) if cast is None else cast)
            for spec, cast in zip(specs, self._casts, strict=True)
        ]
        call.declare(self._seen_specs)
        call.found_specs = call.result_specs
        # Whether the body's framework differentiates it.
        self.is_automatic = call.differentiates and function.vjp is None and function.jvp is None
        self.has_only_vjp = function.vjp is not None and function.jvp is None and not function.linear
        self.has_one_variable = sum(floating(specs)) == 1
        # False once the framework's own `vmap` has failed on the body.
        self.vectorizes = True

    @functools.cached_property
    def history(self) -> History:
        function = self.call.function
        readers = [function.body] if self.is_automatic or function.linear else []
        roots = self.call.closure_roots([*readers, function.vjp, function.jvp])
        return History(function.name, roots, function.scratch, may_wait=not function.replay)

    def result_specs(self) -> list[Spec]:
        call = self.call
        if call.found_specs is None:
            with call.isolation() if call.crosses else contextlib.nullcontext():
                call.found_specs = call.transforms.traced_specs(
                    lambda arrays: call.forward(arrays, call.backend.default_device()), self._seen_specs
                )
        if call.found_specs is None:
            raise TypeError(
                f"{call.function.name} is called under a JAX transform or a compiler, which must know the shapes and "
                "dtypes of the results beforehand; give runs_on a returns=, as in returns=lambda x: x"
            )
        return call.found_specs

    # The body and its rules

    def forward(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any]) -> list[Any]:
        """Hot path."""
        call = self.call
        inputs = self._lent(self._with_constants(arrays, frame.constants), frame, self._casts)
        outputs = call.forward(inputs, frame.device, out if call.fills_out else (), frame.batch)
        if call.found_specs is None:
            specs = [spec_of(output, frame.device.backend) for output in outputs]
            call.found_specs = [Spec(spec.shape[len(frame.batch) :], spec.dtype) for spec in specs]
        return outputs

    def vjp(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], wanted: Mask, frame: Frame
    ) -> list[Any]:
        inputs, wanted = self._with_constants(inputs, frame.constants), substitute(self.own, self.own, wanted)
        lent = self._lent(inputs, frame, self._casts), self._lent(outputs, frame)
        seeds = self._lent(_filled(cotangents, outputs, frame), frame)
        with self.history.learning("vjp"):
            found = rules.apply(
                self.call, "vjp", *lent, seeds, spread(wanted, list(compress(inputs, wanted))), frame.device
            )
        return _filled(found, list(compress(inputs, wanted)), frame)

    def jvp(self, inputs: Sequence[Any], outputs: Sequence[Any], tangents: Sequence[Any], frame: Frame) -> list[Any]:
        inputs, floats = self._with_constants(inputs, frame.constants), floating(self.result_specs())
        lent = self._lent(inputs, frame, self._casts), self._lent(outputs, frame)
        seeds = self._lent(_filled(spread(self.own, tangents), inputs, frame), frame, self._casts)
        with self.history.learning("jvp"):
            found = rules.apply(
                self.call, "jvp", *lent, seeds, spread(floats, list(compress(outputs, floats))), frame.device
            )
        return _filled(found, list(compress(outputs, floats)), frame)

    def _with_constants(self, arrays: Sequence[Any], constants: Sequence[Any]) -> Sequence[Any]:
        if not constants:
            return arrays
        return substitute(spread(self.own, arrays), [not own for own in self.own], constants)

    def _lent(self, arrays: Sequence[Any], frame: Frame, casts: Sequence[DType | None] = ()) -> list[Any]:
        """Arrays that the user's code may write. The originals are XLA's, or are needed again. Hot path."""
        shares, lent = self.call.function.copy is False or frame.device.backend.immutable, []
        for array, cast in zip(arrays, casts or [None] * len(arrays), strict=True):
            if array is not None and (
                not shares or (cast is not None and cast != frame.device.backend.dtype_of(array))
            ):
                if cast is not None:
                    require_integers_fit(array, frame.device, cast)
                report_copy(array, frame.device, MAY_WRITE if cast is None else f"an argument is cast to {cast}")
                array = frame.copy(array, cast)
            lent.append(array)
        return lent

    # Running a step

    def run(self, perform: Perform, arrays: Sequence[Any], memo: Memo | None, homes: Sequence[int]) -> list[Any]:
        sources, count = [self._caller.admit(array) for array in arrays], len(arrays)
        return run_now(
            self.call,
            lambda all, device: perform(all[:count], Frame(device, all[count:]), (), memo),
            [*sources, *self._constants],
            caller_among(sources[: len(self.input_specs)]),
            [sources[index][1] for index in homes],
        )

    def on_buffers(
        self,
        perform: Perform,
        arguments: Sequence[Spec],
        results: Sequence[Spec],
        origin: BackendDevice,
        stream: Stream,
    ) -> Callable[[Sequence[int], Memo | None], None]:
        call, buffers = self.call, Buffers([*arguments, *results], len(arguments), origin, stream)
        device = call.target.device_near(origin)

        def work(arrays: Sequence[Any], out: Sequence[Any], memo: Memo | None) -> list[Any]:
            return perform(arrays, Frame(device, self.constants_at[device]), out, memo)

        if device.ordinal == origin.ordinal:
            return InPlace(call, work, buffers, device)
        return functools.partial(run_elsewhere, call, work, buffers, device)


def _filled(seeds: Sequence[Any], primals: Sequence[Any], frame: Frame) -> list[Any]:
    """With zeros for each None that stands beside a floating-point array."""
    dtype_of = frame.device.backend.dtype_of
    return [
        frame.zeros_like(primal) if seed is None and has_gradient(dtype_of(primal)) else seed
        for seed, primal in zip(seeds, primals, strict=True)
    ]
