"""What `runs_on` needs to know of a framework, as the one that runs a body and as the one that calls it."""

import contextlib
import functools
import importlib
import weakref
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Protocol, TypeAlias

from unidev._backends.protocol.backend import Backend, BackendDevice
from unidev._core.cuda.streams import Stream
from unidev._core.dtypes import DType, kind_rank

Scope: TypeAlias = contextlib.AbstractContextManager[Any]
# Maps a flat list of native arrays to another. Among tangents and cotangents, None stands for zeros.
FlatFunction: TypeAlias = Callable[[Sequence[Any]], list[Any]]
# A choice among the arrays of such a list.
Mask: TypeAlias = Sequence[bool]


@dataclass(frozen=True, slots=True)
class Spec:
    """An array without its values."""

    shape: tuple[int, ...]
    dtype: DType

    def __str__(self) -> str:
        return f"{self.dtype} of shape {self.shape}"


def has_gradient(dtype: DType) -> bool:
    return kind_rank(dtype) > 1


@dataclass(eq=False)
class Memo:
    """What a forward pass leaves for its derivatives. The caller's framework carries it from the one to the others."""

    # The inputs for whose gradient the body's own record of its work is to be kept, and that record.
    keeps: Mask = ()
    record: Any = None
    # Whether what the body closes over can change in between, and which of its states the forward pass saw.
    checks: bool = True
    stamp: int = 0
    # For a stamp that is dear to get.
    read_stamp: Callable[[], int] | None = None


class Step(Protocol):
    """A call, or a transform of one: a function from arrays of the caller's framework to more of them.

    The arguments of a derivative are its parent's inputs and outputs, as many as `primals` says, and then its seeds.
    Complex cotangents are not conjugated: that of `z` in `w = f(z)` is the cotangent of `w` times `f'(z)`.
    """

    name: str
    # How many derivatives it is away from the body.
    order: int
    primals: int
    # The inputs that the results are differentiable in, and those that they are linear in.
    varies: Mask
    linear: Mask
    # For gradients: the inputs beside which they belong.
    homes: Sequence[int]
    # Whether the body is in the caller's own framework, and whether it has a `vjp` and no other rule.
    is_native: bool
    has_only_vjp: bool

    @property
    def lends_outputs(self) -> bool:
        """Whether its derivatives are given its outputs."""

    def result_specs(self) -> list[Spec]:
        """What it gives, for a caller that must know beforehand."""

    def check(self) -> None:
        """Raises if a rule is missing. Frameworks make steps that they never run, so making one does not."""

    def tangent(self, wanted: Mask) -> "Step":
        """From the tangents of the `wanted` inputs to those of all floating-point outputs."""

    def cotangent(self, wanted: Mask, given: Mask) -> "Step":
        """From the cotangents of the `given` outputs to those of the `wanted` inputs."""

    def batched(self, mapped: Mask, size: int) -> tuple["Step", Mask]:
        """The step over a leading axis, and the inputs that must have that axis, which include the `mapped` ones."""

    def run(self, arrays: Sequence[Any], memo: Memo | None) -> list[Any]:
        """Do the work now."""

    def on_buffers(self, origin: BackendDevice, stream: Stream) -> Callable[[Sequence[int], Memo | None], None]:
        """A function that does the work, given the addresses of the arguments and then of the results.

        They are row-major, at `origin`, and valid in the order of `stream` until that function returns.
        """


class Identity(weakref.ref[Any]):
    """Equal to another for the same living object."""

    __slots__ = ()
    __hash__ = None  # type: ignore[assignment]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and self() is other() is not None

    def __ne__(self, other: object) -> bool:
        return not self == other


def checksum(xp: Any, array: Any) -> Any:
    """For NumPy and CuPy, which count no writes. The sum is as quick as a read, and the sample notices a new order."""
    flat = array.ravel("K")
    words = flat.view(xp.uint8 if flat.nbytes % 4 else xp.uint32)
    sample = words[:: words.size // 4096 | 1]
    return array.shape, array.dtype, int(words.sum(dtype=xp.uint64)), zlib.crc32(sample.tobytes())


class Transforms:
    """The defaults suit a framework with neither streams nor transforms."""

    differentiates = False
    counts_writes = False
    # Whether a body can draw numbers from a generator that is not among its arguments.
    has_hidden_randomness = False

    def on_stream(self, device: BackendDevice, stream: Stream) -> Scope:
        """A scope in which the GPU of `device` and `stream` are the current ones."""
        raise NotImplementedError

    def isolation(self) -> Callable[[], Scope]:
        """Makes scopes, on any thread, in which a body has today's settings and none of its framework's transforms."""
        return contextlib.nullcontext

    def count_writes(self, arrays: Sequence[Any]) -> int:
        """A number that grows when one of `arrays` is written. Asked only if `counts_writes`."""
        raise NotImplementedError

    def fingerprint(self, native: Any) -> Any:
        """Equal to an earlier one if the array is as it was then."""
        return Identity(native)

    def fingerprints(self, natives: Sequence[Any], may_wait: bool) -> list[Any]:
        """Of many at once. Unless it `may_wait` for a GPU, a framework that counts writes goes by that count there."""
        return list(map(self.fingerprint, natives))

    def as_written(self, changes: Sequence[tuple[Any, Any]]) -> Scope:
        """A scope in which a record of its own refuses the arrays that went from one fingerprint to the other."""
        return contextlib.nullcontext()

    def baked_in(self, native: Any) -> Callable[[Any], object] | None:
        """Reads what a CUDA graph that uses `native` has fixed of it, if that can change."""
        return None

    def owns_memory(self, native: Any) -> bool:
        """Whether `native` is dense, and its memory can be reached through no other object."""
        return False

    # As the framework of a body that it `differentiates`

    def linearize(
        self, function: FlatFunction, inputs: Sequence[Any], wanted: Mask, is_body: bool
    ) -> tuple[list[Any], FlatFunction]:
        """The outputs, and the function from their cotangents to the gradients of the `wanted` inputs.

        If `function` `is_body`, and no derivative of one, a gradient that the framework cannot follow raises.
        """
        raise NotImplementedError

    def push_forward(
        self, function: FlatFunction, inputs: Sequence[Any], tangents: Sequence[Any], is_body: bool
    ) -> tuple[list[Any], list[Any]]:
        """The outputs, and the tangents of the floating-point ones."""
        raise NotImplementedError

    def vectorized(self, function: FlatFunction, inputs: Sequence[Any], mapped: Mask) -> list[Any]:
        """Maps `function` over the first axis of the `mapped` inputs with one call, or raises."""
        raise NotImplementedError

    def repetition_check(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any], Sequence[Any]], None]:
        """Made before a body runs again. Given its first and second outputs, it raises if chance made them differ."""
        return lambda first, second: None

    def traced_specs(self, function: FlatFunction, specs: Sequence[Spec]) -> list[Spec] | None:
        """What `function` would give, if the framework can tell without running it."""
        return None

    # As the caller's framework

    def is_recording(self) -> bool:
        """Whether it is making a graph of its own operations on real arrays, which no other framework's can join."""
        return False

    def follows(self, native: Any) -> bool:
        """Whether one of its transforms or its compiler stands behind this array."""
        return False

    def follow(self, step: Step, inputs: Sequence[Any]) -> list[Any]:
        """The outputs of `step`, for inputs that it `follows`."""
        raise NotImplementedError


@functools.cache
def transforms_of(backend: Backend) -> Transforms:
    transforms: Transforms = importlib.import_module(f"unidev._backends.{backend.name}.transforms").TRANSFORMS
    return transforms


def substitute(values: Sequence[Any], chosen: Sequence[bool], replacements: Sequence[Any]) -> list[Any]:
    """`values`, with the next of `replacements` at each chosen position."""
    remaining = iter(replacements)
    return [next(remaining) if choice else value for value, choice in zip(values, chosen, strict=True)]


def floating(specs: Sequence[Spec]) -> list[bool]:
    return [has_gradient(spec.dtype) for spec in specs]


def is_within(chosen: Mask, allowed: Mask) -> bool:
    return all(compress(allowed, chosen))


def spread(chosen: Mask, values: Sequence[Any]) -> list[Any]:
    """`values` at the chosen positions, and None at the others."""
    return substitute([None] * len(chosen), chosen, values)
