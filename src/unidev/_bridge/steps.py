"""A call that its caller's framework follows, and its tangents, cotangents and batches, each a step like itself.

The caller's framework asks for them and runs them. All the work is done on arrays of the body's framework.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.transforms import (
    FlatFunction,
    Mask,
    Memo,
    Spec,
    floating,
    is_within,
    spread,
    substitute,
)
from unidev._bridge import replay
from unidev._bridge.batching import map_over
from unidev._bridge.operation import Frame, Operation
from unidev._core.cuda.streams import Stream


class Step:
    """See the protocol of this name. Unless a subclass knows better, the body's framework differentiates `work`."""

    order = primals = 0
    homes: Sequence[int] = ()
    varies: Mask
    linear: Mask
    # Equal for steps of like calls that do the same work.
    role: tuple[Any, ...]

    def __init__(self, operation: Operation, input_specs: Sequence[Spec]) -> None:
        self.operation, self.input_specs, self.name = operation, input_specs, operation.call.function.name
        self.is_native, self.has_only_vjp = not operation.call.crosses, operation.has_only_vjp
        self._batches: weakref.WeakValueDictionary[Any, Step] = weakref.WeakValueDictionary()

    @property
    def lends_outputs(self) -> bool:
        operation = self.operation
        return not self.order and (not operation.is_automatic or operation.call.transforms.has_hidden_randomness)

    def result_specs(self) -> list[Spec]:
        raise NotImplementedError

    def check(self) -> None:
        pass

    def require(self, rule: str, wanted: Mask) -> None:
        """Raises unless the "jvp" or the "vjp" in the `wanted` inputs can be had."""
        raise NotImplementedError

    def tangent(self, wanted: Mask) -> "Step":
        return Tangent(self, wanted)

    def cotangent(self, wanted: Mask, given: Mask) -> "Step":
        return Cotangent(self, wanted, given)

    def batched(self, mapped: Mask, size: int) -> tuple["Step", Mask]:
        key = tuple(mapped), size  # One object for a forward pass and its derivative, so that a record fits both.
        return self._batches.get(key) or self._batches.setdefault(key, Batched(self, *key)), mapped

    def run(self, arrays: Sequence[Any], memo: Memo | None) -> list[Any]:
        return self.operation.run(self.perform, arrays, memo, self.homes)

    def on_buffers(self, origin: BackendDevice, stream: Stream) -> Callable[[Sequence[int], Memo | None], None]:
        operation = self.operation
        usual = operation.on_buffers(self.perform, self.input_specs, self.result_specs(), origin, stream)
        device = operation.call.target.device_near(origin)
        if not operation.call.function.replay or device.ordinal != origin.ordinal:
            return usual
        return replay.Shortcut(
            usual,
            lambda memo: replay.find(operation, self._role_with(memo), self.input_specs, self.result_specs(), device),
            len(self.input_specs),
            stream,
        )

    def _role_with(self, memo: Memo | None) -> tuple[Any, ...]:
        """A forward pass is captured anew with its derivative, so that both see the same Python values."""
        return self.role, memo is not None and not self.order and (memo.checks, *memo.keeps)

    # On arrays of the body's framework

    def perform(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any], memo: Memo | None) -> list[Any]:
        """`work`, as the outermost step. Hot path."""
        operation = self.operation
        work = self._replayed if operation.call.function.replay else self._recorded
        if memo is None or self.order:
            if memo is not None and memo.checks:
                operation.history.check(memo)
            results = work(arrays, frame, out, memo)
        else:
            with operation.history.forward_pass(memo) if memo.checks else contextlib.nullcontext():
                results = work(arrays, frame, out, memo)
        return results if self.order else operation.call.narrowed(results)

    def _is_recorded(self, memo: Memo | None) -> bool:
        return memo is not None and not self.order and any(memo.keeps) and self.operation.is_automatic

    def _recorded(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any], memo: Memo | None) -> list[Any]:
        """`work`, which leaves its framework's record in `memo` if that asks for one. Hot path."""
        if memo is None or not self._is_recorded(memo):
            return self.work(arrays, frame, out)
        results, pull_back = self._linearize(arrays, memo.keeps, frame)
        memo.record = self, tuple(memo.keeps), pull_back
        return results

    def _replayed(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any], memo: Memo | None) -> list[Any]:
        """A replay leaves no record, as the next would overwrite it. The derivative's graph runs the body again."""
        count, operation = len(arrays), self.operation
        task = replay.Task(
            operation.call,
            self._role_with(memo),
            lambda: self._recorded(arrays, frame, out, memo),
            lambda inputs, out: self.work(inputs[:count], Frame(frame.device, inputs[count:]), out),
            is_repeated=self._is_recorded(memo) or (self.order > 0 and operation.is_automatic),
        )
        results, is_captured = replay.replayed(task, [*arrays, *frame.constants], frame.device)
        if is_captured and memo is not None and not self.order:
            memo.record = None
        return results

    def work(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any] = ()) -> list[Any]:
        """The results, for which it may use `out`. It leaves `arrays` as they are."""
        raise NotImplementedError

    def push(self, inputs: Sequence[Any], outputs: Sequence[Any], tangents: Sequence[Any], frame: Frame) -> list[Any]:
        """The tangents of the floating-point outputs. `outputs` is empty unless the step lends them."""
        transforms = self.operation.call.transforms
        compare = transforms.repetition_check(inputs)
        again, results = transforms.push_forward(lambda each: self.work(each, frame), inputs, tangents, not self.order)
        compare(outputs, again)
        return results

    def pull(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], wanted: Mask, frame: Frame
    ) -> list[Any]:
        """The cotangents of the `wanted` inputs."""
        compare = self.operation.call.transforms.repetition_check(inputs)
        again, pull_back = self._linearize(inputs, wanted, frame)
        compare(outputs, again)
        return pull_back(cotangents)

    def _linearize(self, inputs: Sequence[Any], wanted: Mask, frame: Frame) -> tuple[list[Any], FlatFunction]:
        transforms = self.operation.call.transforms
        return transforms.linearize(lambda arrays: self.work(arrays, frame), inputs, wanted, not self.order)


class Body(Step):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation, operation.input_specs)
        self.varies, self.role = floating(self.input_specs), tuple(operation.own)
        self.linear = [each and operation.call.function.linear for each in self.varies]

    def result_specs(self) -> list[Spec]:
        return self.operation.result_specs()

    def require(self, rule: str, wanted: Mask) -> None:
        call = self.operation.call
        function = call.function
        if not (self.operation.is_automatic or getattr(function, rule) or (rule == "jvp" and function.linear)):
            derivative = "a gradient" if rule == "vjp" else "a forward-mode derivative"
            raise TypeError(
                f"{derivative} is asked of {self.name}, which runs on {call.target} and has no rule for it; give "
                f"runs_on a {rule}=, or stop the gradient before the call with jax.lax.stop_gradient or detach()"
            )

    def work(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any] = ()) -> list[Any]:
        return self.operation.forward(arrays, frame, out)

    def push(self, inputs: Sequence[Any], outputs: Sequence[Any], tangents: Sequence[Any], frame: Frame) -> list[Any]:
        if self.operation.is_automatic:
            return super().push(inputs, outputs, tangents, frame)
        if self.operation.call.function.jvp is not None:
            return self.operation.jvp(inputs, outputs, tangents, frame)
        terms = [
            self._partial(inputs, at, tangent, frame) for at, tangent in enumerate(tangents) if tangent is not None
        ]
        return [functools.reduce(frame.device.ops["add"], each) for each in zip(*terms, strict=True)]

    def _partial(self, inputs: Sequence[Any], at: int, tangent: Any, frame: Frame) -> list[Any]:
        """Of a linear body. This is right for a sum of its arguments, and for a product."""

        def value_at(value: Any) -> list[Any]:
            results = self.work([*inputs[:at], value, *inputs[at + 1 :]], frame)
            return [frame.copy(result) for result in compress(results, self._floats())]

        if self.operation.has_one_variable:
            return list(compress(self.work([*inputs[:at], tangent, *inputs[at + 1 :]], frame), self._floats()))
        return list(map(frame.device.ops["subtract"], value_at(tangent), value_at(frame.zeros_like(tangent))))

    def _floats(self) -> Mask:
        return floating(self.result_specs())

    def pull(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], wanted: Mask, frame: Frame
    ) -> list[Any]:
        if self.operation.is_automatic:
            return super().pull(inputs, outputs, cotangents, wanted, frame)
        return self.operation.vjp(inputs, outputs, cotangents, wanted, frame)


class Derivative(Step):
    """It is linear in its seeds, so in those its own derivatives are again its parent's."""

    rule: str

    def __init__(self, parent: Step, wanted: Mask, seeds: Sequence[Spec]) -> None:
        operation, outputs = parent.operation, parent.result_specs() if parent.lends_outputs else []
        super().__init__(operation, [*parent.input_specs, *outputs, *seeds])
        self.parent, self.wanted, self.order = parent, tuple(wanted), parent.order + 1
        self._inputs, self.primals = len(parent.input_specs), len(parent.input_specs) + len(outputs)
        self.role = parent.role, self.rule, self.wanted
        self.linear = [False] * self.primals + [True] * len(seeds)
        # A linear map is its own derivative everywhere. An automatic derivative only compares the outputs.
        is_constant = operation.call.function.linear and operation.has_one_variable
        self.varies = [
            *(each and not is_constant for each in parent.varies),
            *(each and not (is_constant or operation.is_automatic) for each in floating(outputs)),
            *[True] * len(seeds),
        ]

    def check(self) -> None:
        self.parent.require(self.rule, self.wanted)

    def require(self, rule: str, wanted: Mask) -> None:
        if is_within(wanted, self.linear):
            self.parent.require(self.rule if rule == "jvp" else {"jvp": "vjp", "vjp": "jvp"}[self.rule], self.wanted)
        elif not self.operation.is_automatic:
            raise TypeError(
                f"a second derivative is asked of {self.name}, and its vjp= and jvp= give only first ones; "
                "that needs a torch or JAX body with neither"
            )

    def batched(self, mapped: Mask, size: int) -> tuple[Step, Mask]:
        inputs = mapped[: self._inputs]
        if not is_within(self.wanted, inputs):
            return super().batched(mapped, size)
        # The derivative of the batch is the batch of the derivatives, and can use the batch's forward pass.
        return self._of(self.parent.batched(inputs, size)[0]), [*inputs, *[True] * (len(mapped) - self._inputs)]

    def _of(self, parent: Step) -> Step:
        raise NotImplementedError

    def _parts(self, arrays: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any], Sequence[Any]]:
        return arrays[: self._inputs], arrays[self._inputs : self.primals], arrays[self.primals :]

    def push(self, inputs: Sequence[Any], outputs: Sequence[Any], tangents: Sequence[Any], frame: Frame) -> list[Any]:
        if any(tangent is not None for tangent in tangents[: self.primals]):
            return super().push(inputs, outputs, tangents, frame)
        pairs = zip(inputs[self.primals :], tangents[self.primals :], strict=True)
        seeds = [frame.zeros_like(seed) if tangent is None else tangent for seed, tangent in pairs]
        return self.work([*inputs[: self.primals], *seeds], frame)

    def pull(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], wanted: Mask, frame: Frame
    ) -> list[Any]:
        if not is_within(wanted, self.linear):
            return super().pull(inputs, outputs, cotangents, wanted, frame)
        return self._transposed(*self._parts(inputs)[:2], cotangents, wanted[self.primals :], frame)

    def _transposed(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], seeds: Mask, frame: Frame
    ) -> list[Any]:
        raise NotImplementedError


class Tangent(Derivative):
    rule = "jvp"

    def __init__(self, parent: Step, wanted: Mask) -> None:
        super().__init__(parent, wanted, list(compress(parent.input_specs, wanted)))
        self._floats = floating(parent.result_specs())

    def result_specs(self) -> list[Spec]:
        return list(compress(self.parent.result_specs(), self._floats))

    def _of(self, parent: Step) -> Step:
        return Tangent(parent, self.wanted)

    def cotangent(self, wanted: Mask, given: Mask) -> Step:
        if not is_within(wanted, self.linear):
            return super().cotangent(wanted, given)
        return Cotangent(self.parent, _among(self.wanted, wanted[self.primals :]), _among(self._floats, given))

    def work(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any] = ()) -> list[Any]:
        inputs, outputs, seeds = self._parts(arrays)
        return self.parent.push(inputs, outputs, spread(self.wanted, seeds), frame)

    def _transposed(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], seeds: Mask, frame: Frame
    ) -> list[Any]:
        return self.parent.pull(inputs, outputs, spread(self._floats, cotangents), _among(self.wanted, seeds), frame)


class Cotangent(Derivative):
    rule = "vjp"

    def __init__(self, parent: Step, wanted: Mask, given: Mask) -> None:
        super().__init__(parent, wanted, list(compress(parent.result_specs(), given)))
        self.role = *self.role, tuple(given)
        self.given, self.homes = given, list(compress(range(len(wanted)), wanted))

    def result_specs(self) -> list[Spec]:
        return list(compress(self.parent.input_specs, self.wanted))

    def _of(self, parent: Step) -> Step:
        return Cotangent(parent, self.wanted, self.given)

    def perform(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any], memo: Memo | None) -> list[Any]:
        if memo is None or memo.record is None or memo.record[:2] != (self.parent, self.wanted):
            return super().perform(arrays, frame, out, memo)
        call = self.operation.call
        # The record's framework sees neither changes to another's memory, nor all of those to its own.
        changes = self.operation.history.check(memo, call.backend) if memo.checks else []
        pull_back, memo.record = memo.record[2], None
        with call.transforms.as_written(changes) if changes else contextlib.nullcontext():
            gradients: list[Any] = pull_back(spread(self.given, arrays[self.primals :]))
        return gradients

    def work(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any] = ()) -> list[Any]:
        inputs, outputs, seeds = self._parts(arrays)
        return self.parent.pull(inputs, outputs, spread(self.given, seeds), self.wanted, frame)

    def _transposed(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], seeds: Mask, frame: Frame
    ) -> list[Any]:
        tangents = self.parent.push(inputs, outputs, spread(self.wanted, cotangents), frame)
        return list(compress(spread(floating(self.parent.result_specs()), tangents), _among(self.given, seeds)))


class Batched(Step):
    def __init__(self, parent: Step, mapped: Mask, size: int) -> None:
        self.parent, self.mapped, self.size = parent, mapped, size
        self.role, specs = (parent.role, tuple(mapped), size), parent.input_specs
        super().__init__(parent.operation, substitute(specs, mapped, self._stacked(list(compress(specs, mapped)))))
        self.order, self.varies, self.linear, self.homes = parent.order, parent.varies, parent.linear, parent.homes

    def _stacked(self, specs: Sequence[Spec]) -> list[Spec]:
        return [Spec((self.size, *spec.shape), spec.dtype) for spec in specs]

    def result_specs(self) -> list[Spec]:
        return self._stacked(self.parent.result_specs())

    def check(self) -> None:
        self.parent.check()

    def require(self, rule: str, wanted: Mask) -> None:
        self.parent.require(rule, wanted)

    def work(self, arrays: Sequence[Any], frame: Frame, out: Sequence[Any] = ()) -> list[Any]:
        parent = self.parent
        return map_over(self.operation, parent.work, parent.result_specs, arrays, self.mapped, self.size, frame)

    def _is_automatic(self, wanted: Mask) -> bool:
        return self.operation.is_automatic and not (self.order and is_within(wanted, self.linear))

    def _each(
        self,
        step: Step,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        seeds: Sequence[Any],
        mapped: Mask,
        frame: Frame,
    ) -> list[Any]:
        """Maps a derivative of the parent. `mapped` is of its seeds."""
        arrays = [*[*inputs, *outputs][: step.primals], *(seed for seed in seeds if seed is not None)]
        mapped = [*[*self.mapped, *[True] * len(outputs)][: step.primals], *mapped]
        return map_over(self.operation, step.work, step.result_specs, arrays, mapped, self.size, frame)

    def push(self, inputs: Sequence[Any], outputs: Sequence[Any], tangents: Sequence[Any], frame: Frame) -> list[Any]:
        wanted = [tangent is not None for tangent in tangents]
        if self._is_automatic(wanted):
            return super().push(inputs, outputs, tangents, frame)
        mapped = list(compress(self.mapped, wanted))
        return self._each(self.parent.tangent(wanted), inputs, outputs, tangents, mapped, frame)

    def pull(
        self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Sequence[Any], wanted: Mask, frame: Frame
    ) -> list[Any]:
        if self._is_automatic(wanted):
            return super().pull(inputs, outputs, cotangents, wanted, frame)
        given = [cotangent is not None for cotangent in cotangents]
        found = self._each(
            self.parent.cotangent(wanted, given), inputs, outputs, cotangents, [True] * sum(given), frame
        )
        return [
            gradient if is_mapped else frame.sum(gradient, len(frame.batch))
            for gradient, is_mapped in zip(found, compress(self.mapped, wanted), strict=True)
        ]


def _among(chosen: Mask, of_those: Mask) -> list[bool]:
    return substitute([False] * len(chosen), chosen, of_those)
