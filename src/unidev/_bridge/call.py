"""One call of a decorated function, from flat lists of arrays at the body's place to more of them."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from unidev._array.array import UniArray
from unidev._array.operands import is_scalar
from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._backends.protocol.transforms import Spec, transforms_of
from unidev._backends.registry import backend_of_type
from unidev._bridge import templates
from unidev._bridge.function import Function
from unidev._core import runtime, trees
from unidev._core.dtypes import DType, kind_rank, supported
from unidev._core.errors import NarrowingError, UnsupportedTypeError
from unidev._exchange.foreign import is_array
from unidev._exchange.handover import hand_over
from unidev._exchange.wrapper import unwrap

_ONE_RESULT = templates.Slot(0)


def spec_of(native: Any, backend: Backend) -> Spec:
    return Spec(tuple(map(int, native.shape)), supported(backend.dtype_of(native)))


def as_array(obj: Any, staying: Backend | None) -> tuple[Any, BackendDevice] | None:
    """`obj` as a native array and its place, or None if it passes as it is.

    What unidev cannot hand over, such as a random key or a sparse matrix, passes unless it must change framework.
    """
    backend = backend_of_type[type(obj)]
    if (
        backend is None
        and type(obj) is not UniArray
        and (is_scalar(obj) or isinstance(obj, bytes) or not is_array(obj))
    ):
        return None
    try:
        return unwrap(obj) if backend is None else backend.admit(obj)
    except UnsupportedTypeError:
        if backend is None or backend is staying:
            return None
        raise


class Call:
    """`arguments` is a template of the positional and the keyword ones. It holds no array, so a trace may keep it."""

    def __init__(self, function: Function, arguments: Any, caller: Backend | None) -> None:
        self.function, self.target = function, function.target
        self.backend = function.target.backend()
        self.transforms = transforms_of(self.backend)
        self.isolation = self.transforms.isolation()
        self.differentiates = self.transforms.differentiates
        self._has_caller = caller is not None
        self.crosses = caller is not None and not function.target.is_native_to(caller)
        self._checks_writes = function.copy is False and self.crosses and self.transforms.counts_writes
        self.fills_out = function.has_out and function.returns is not None and self.target.can_be_filled()
        if function.needs_out and not self.fills_out:
            raise TypeError(
                f"{function.name} takes `out`, but a {self.target} array cannot be filled; return the results"
            )
        self._args, self._kwargs = arguments
        if function.has_out or function.returns is not None:
            self.bound = function.bind(*arguments)
        # The template of the results, and their specs if `returns` has declared them.
        self.results: Any = None
        self.result_specs: list[Spec] | None = None
        # Their specs for a call that is followed, however they were found.
        self.found_specs: list[Spec] | None = None
        self._result_slots: dict[trees.Path, int] = {}
        # Whether the caller's framework follows the call, so that the arguments go through an `Operation`.
        self.is_followed = False
        # Whether the body has given wider integers than `returns` declares.
        self._is_wide = False

    def closure_roots(self, code: list[Any]) -> dict[Any, Any]:
        """What leads to the arrays that `code` can use although they are no inputs."""
        return {} if self.function.is_pure else {"code": code, **dict(enumerate(self._args)), **self._kwargs}

    @functools.cached_property
    def structure(self) -> tuple[Any, ...]:
        return templates.structure_of_arguments(self._args, self._kwargs)

    def lessons(self) -> tuple[Any, ...]:
        """What a run of the body has shown, for a like call that does not run it to `adopt`."""
        return templates.detached(self.results), self.result_specs, self.found_specs, self._result_slots, self._is_wide

    def adopt(self, lessons: tuple[Any, ...]) -> None:
        results, self.result_specs, self.found_specs, self._result_slots, self._is_wide = lessons
        self.results = templates.detached(results)

    @functools.cached_property
    def bound(self) -> Any:
        return self.function.bind(self._args, self._kwargs)

    def declare(self, input_specs: Sequence[Spec]) -> None:
        if self.function.returns is not None and self.result_specs is None:
            self.results, self.result_specs = self.function.declare(self.bound, input_specs)
            self._result_slots = templates.slots(self.results)

    def forward(
        self, inputs: Sequence[Any], device: BackendDevice, out: Sequence[Any] = (), batch: tuple[int, ...] = ()
    ) -> list[Any]:
        """The outputs, before `narrowed`. A body that takes `out` gets these arrays, or else new ones. Hot path."""
        if self.result_specs is None and self.function.returns is not None:
            self.declare([spec_of(array, device.backend) for array in inputs])
        if self.fills_out and not out:
            out = [device.backend.empty((*batch, *spec.shape), spec.dtype, device) for spec in self.result_specs or ()]
        writes = self.transforms.count_writes(inputs) if self._checks_writes else 0
        outputs: list[Any] = self.target.show(inputs, out, device, self.function.copy, self._run_body, out, batch)
        if self._checks_writes and self.transforms.count_writes(inputs) != writes:
            raise RuntimeError(
                f"{self.function.name} wrote to an argument, which copy=False shares with its caller; leave that out"
            )
        return outputs

    def _run_body(
        self, shown: Sequence[Any], device: BackendDevice, out: Sequence[Any], batch: tuple[int, ...]
    ) -> list[Any]:
        """`shown` is the body's form of the inputs, and then of `out`. Hot path."""
        args = [templates.fill(argument, shown) for argument in self._args]
        kwargs = {name: templates.fill(each, shown) for name, each in self._kwargs.items()} if self._kwargs else {}
        shown_out = shown[len(shown) - len(out) :]
        if self.fills_out:
            kwargs["out"] = templates.fill(self.results, shown_out)
        returned = self.function.body(*args, **kwargs)
        if self.result_specs is None:
            if type(returned) is device.array_type and self.crosses and not batch:
                self.results = _ONE_RESULT
                return [returned]
            self.results, outputs = templates.cut_out(returned, lambda leaf: self._undeclared(leaf, device))
            if batch and any(tuple(output.shape[: len(batch)]) != batch for output in outputs):
                raise ValueError(
                    f"{self.function.name} has vmap='batched', but a result lacks the leading axes {batch}"
                )
            return outputs
        if returned is None and self.fills_out:
            return list(out)
        found = (
            {(): returned}
            if type(returned) is device.array_type
            else templates.without_none(templates.leaves(returned))
        )
        if found.keys() != self._result_slots.keys():
            raise ValueError(
                f"{self.function.name} returned {listed('result', found)}, "
                f"but its returns= declares {listed('result', self._result_slots)}"
            )
        return [
            out[index]
            if out and found[path] is shown_out[index]
            else self._result(found[path], self.result_specs[index], batch, device, path)
            for path, index in self._result_slots.items()
        ]

    def _undeclared(self, leaf: Any, device: BackendDevice) -> Any:
        if not self._has_caller:
            return None
        # NumPy gives a scalar where the others give an array with no axes.
        if isinstance(leaf, np.generic) and is_scalar(leaf) and self.crosses:
            leaf = np.asarray(leaf)
        array = as_array(leaf, None if self.crosses else self.backend)
        return None if array is None else _in_backend(*array, device)

    def _result(self, value: Any, spec: Spec, batch: tuple[int, ...], device: BackendDevice, path: trees.Path) -> Any:
        """Hot path."""
        if batch:
            spec = Spec((*batch, *spec.shape), spec.dtype)
        native, actual = self.conforming(value, spec, device)
        if actual is None:
            return native
        if isinstance(actual, Spec) and actual.shape == spec.shape and _is_narrowing(actual.dtype, spec.dtype):
            self._is_wide = True
            return native
        where = trees.spelled("result", path)
        raise ValueError(f"{self.function.name} gave {actual} as its {where}, but its returns= declares {spec}")

    def conforming(self, value: Any, spec: Spec, device: BackendDevice) -> tuple[Any, Spec | str | None]:
        """`value` as an array of the body's backend, and what it is if that is not what `spec` says. Hot path."""
        native, backend = value, device.backend
        if type(value) is not device.array_type:
            if is_scalar(value):
                weak = not isinstance(value, np.generic) and kind_rank(np.dtype(type(value))) <= kind_rank(spec.dtype)
                value = np.asarray(value, spec.dtype if weak else None)
            if not is_array(value):
                return None, f"a {type(value).__name__}"
            native = _in_backend(*unwrap(value), device)
        if native.shape == spec.shape and backend.dtype_of(native) == spec.dtype:
            return native, None
        actual = spec_of(native, backend)
        # A body that computes at another precision than its caller's is asked to by `dtype`.
        if self.function.dtype and actual.shape == spec.shape and 1 < kind_rank(actual.dtype) == kind_rank(spec.dtype):
            return backend.copy(native, spec.dtype, backend.admit(native)[1]), None
        return native, None if actual == spec else actual

    def narrowed(self, outputs: list[Any]) -> list[Any]:
        """With the integers that `returns` declares. It looks at values, so it comes after any `vmap`. Hot path."""
        if not self._is_wide:
            return outputs
        assert self.result_specs is not None
        return [self._fitted(output, spec.dtype) for output, spec in zip(outputs, self.result_specs, strict=True)]

    def _fitted(self, output: Any, dtype: DType) -> Any:
        backend = backend_of_type[type(output)] or self.backend
        own, device = backend.dtype_of(output), backend.admit(output)[1]
        if own == dtype:
            return output
        if self.transforms.follows(output):
            raise NarrowingError(f"{self.function.name} gave {own} for {dtype} under a transform; cast it in the body")
        if device.ordinal is not None:
            runtime.report("host wait", 1, f"a result of {self.function.name} is checked to fit {dtype}")
        narrow = backend.copy(output, dtype, device)
        if not bool((backend.copy(narrow, own, device) == output).all()):
            raise NarrowingError(
                f"{self.function.name} gave {own} values that do not fit its returns=, which is {dtype}"
            )
        return narrow


def _is_narrowing(actual: DType, declared: DType) -> bool:
    return actual.kind == declared.kind and actual.kind in "iu" and actual.itemsize > declared.itemsize


def _in_backend(native: Any, origin: BackendDevice, device: BackendDevice) -> Any:
    return native if origin.backend is device.backend else hand_over(native, origin, device)


def listed(root: str, paths: dict[trees.Path, Any]) -> str:
    return ", ".join(trees.spelled(root, path) if path else f"a single {root}" for path in paths) or "nothing"
