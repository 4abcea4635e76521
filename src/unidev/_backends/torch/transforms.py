"""PyTorch's part in `runs_on`."""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from itertools import compress
from typing import Any

import torch
from torch.autograd import forward_ad

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.transforms import (
    FlatFunction,
    Identity,
    Mask,
    Memo,
    Scope,
    Step,
    Transforms,
    spread,
    substitute,
)
from unidev._backends.torch import autograd, custom_op
from unidev._backends.torch.autograd import conjugates
from unidev._backends.torch.checksums import checksums
from unidev._backends.torch.compiler import is_recording
from unidev._backends.torch.memory import BACKEND
from unidev._backends.torch.streams import current_torch_stream, torch_stream
from unidev._backends.torch.writes import UseWatch
from unidev._core import runtime
from unidev._core.cuda.streams import Stream


class _OnStream:
    """Like `torch.cuda.stream`, at a fraction of its cost. Hot path."""

    __slots__ = ("_before", "_gpu", "_gpu_before", "_stream")

    def __init__(self, device: BackendDevice, stream: Stream) -> None:
        self._gpu, self._stream = device.ordinal, torch_stream(stream.handle, stream._ordinal)

    def __enter__(self) -> None:
        self._gpu_before, self._before = torch.cuda.current_device(), current_torch_stream(self._gpu)
        torch.cuda.set_stream(self._stream)  # This makes its GPU current too.

    def __exit__(self, *error: object) -> None:
        torch.cuda.set_stream(self._before)
        if self._gpu_before != self._gpu:
            torch.cuda.set_device(self._gpu_before)


@contextlib.contextmanager
def _outside_inference_mode() -> Iterator[None]:
    with torch.inference_mode(False), torch.no_grad():
        yield


def _isolated() -> Scope:
    return _outside_inference_mode() if torch.is_inference_mode_enabled() else torch.set_grad_enabled(False)


def _random_states(tensors: Sequence[Any]) -> list[Any]:
    gpus = sorted({tensor.device.index for tensor in tensors if tensor.is_cuda})
    if gpus and torch.cuda.is_current_stream_capturing():
        return []  # They cannot be read now, and the run before the capture has been checked.
    with torch._C._DisableFuncTorch():
        states = torch.get_rng_state(), *map(torch.cuda.get_rng_state, gpus)
        return [runtime.current.draws, *(state.numpy().tobytes() for state in states)]


def _is_wrapped(tensor: Any) -> bool:
    """By a transform of `torch.func`."""
    return torch.func.debug_unwrap(tensor, recurse=False) is not tensor


def _is_floating(tensor: Any) -> bool:
    return bool(tensor.is_floating_point() or tensor.is_complex())


def _state_on_host(tensor: Any) -> object:
    """A kernel takes a number on the host by value."""
    return tensor.data_ptr(), TRANSFORMS.count_writes([tensor]), tensor.item() if tensor.numel() == 1 else None


def _is_plain(tensor: Any) -> bool:
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (_is_wrapped(tensor) or tensor.is_nested or tensor.is_quantized)


def _refuse_changed(_at: int) -> None:
    raise RuntimeError(
        "a tensor that the body closes over has changed since the forward pass, so the gradient would be wrong; "
        "change it after the backward pass, or pass it as an argument"
    )


def _no_path(rule: str) -> TypeError:
    return TypeError(
        "autograd sees no path from the arguments to any result of the body, as after detach() or a "
        f"custom kernel, so the derivative would be zeros; give runs_on a {rule}="
    )


# For each run of a module within `_by_autograd`: what gives it that run's tensors again, or with False takes all away.
module_runs: ContextVar[list[Callable[[bool], Scope]] | None] = ContextVar("module_runs", default=None)


def _by_autograd(function: FlatFunction, primals: Sequence[Any], is_body: bool) -> tuple[list[Any], FlatFunction]:
    """Unlike `torch.func`, it takes every body, with old-style Functions, hooks and cuDNN's recurrent layers."""
    variables = [tensor.detach().requires_grad_() for tensor in primals]
    runs: list[Callable[[bool], Scope]] = []
    token = module_runs.set(runs)
    try:
        with torch.enable_grad():
            outputs = function(variables)
    finally:
        module_runs.reset(token)
    # Edges, and not the outputs themselves, which can then be handed over uncopied.
    ends = [
        (torch.autograd.graph.get_gradient_edge(each), each.device) if each.requires_grad else None for each in outputs
    ]

    def pull_back(cotangents: Sequence[Any]) -> list[Any]:
        flowing = [
            (end[0], seed.to(end[1])) for end, seed in zip(ends, cotangents, strict=True) if end and seed is not None
        ]
        found = [None] * len(variables)
        if flowing:
            edges, seeds = zip(*flowing, strict=True)
            # `torch.utils.checkpoint` calls parts of a module again. After several runs, it must fail and not guess.
            with runs[0](len(runs) == 1) if runs else contextlib.nullcontext():
                found = torch.autograd.grad(edges, variables, seeds, allow_unused=True)
        if is_body and len(flowing) == sum(map(bool, ends)) and all(each is None for each in found):
            raise _no_path("vjp")
        # An embedding, for one, may give a sparse gradient.
        pairs = zip(found, variables, strict=True)
        return [torch.zeros_like(variable) if each is None else each.to_dense() for each, variable in pairs]

    return [output.detach() for output in outputs], pull_back


def _by_functorch(function: FlatFunction, primals: Sequence[Any], is_body: bool) -> tuple[list[Any], FlatFunction]:
    def floats_and_all(*variables: Any) -> tuple[list[Any], list[Any]]:
        outputs = function(variables)
        if is_body and not any(output.requires_grad for output in outputs):
            raise _no_path("vjp")
        return [output for output in outputs if _is_floating(output)], outputs

    _, transpose, outputs = torch.func.vjp(floats_and_all, *primals, has_aux=True)

    def pull_back(cotangents: Sequence[Any]) -> list[Any]:
        pairs = [pair for pair in zip(outputs, cotangents, strict=True) if _is_floating(pair[0])]
        return list(transpose([torch.zeros_like(end) if seed is None else seed.to(end.device) for end, seed in pairs]))

    return outputs, pull_back


# torch has one level of forward mode for the whole process.
_forward_mode = threading.RLock()
_storage_users = getattr(torch._C, "_storage_Use_Count", lambda storage: None)


class TorchTransforms(Transforms):
    differentiates = True
    counts_writes = True
    has_hidden_randomness = True
    is_recording = staticmethod(is_recording)

    def on_stream(self, device: BackendDevice, stream: Stream) -> Scope:
        return _OnStream(device, stream)

    def isolation(self) -> Callable[[], Scope]:
        return _isolated

    def count_writes(self, arrays: Sequence[Any]) -> int:
        return sum([tensor._version for tensor in arrays if not tensor.is_inference()])

    def fingerprints(self, natives: Sequence[Any], may_wait: bool) -> list[Any]:
        plain = list(map(_is_plain, natives))
        sums = spread(plain, checksums(list(compress(natives, plain)), may_wait))
        return [
            (Identity(tensor), None if tensor.is_inference() else tensor._version, values)
            for tensor, values in zip(natives, sums, strict=True)
        ]

    @contextlib.contextmanager
    def as_written(self, changes: Sequence[tuple[Any, Any]]) -> Iterator[None]:
        tensors = [same() for (same, *_), now in changes if same == now[0]]
        counted = tuple(tensor for tensor in tensors if not tensor.is_inference())
        # Autograd refuses what it has saved, for any kernel. The user's own graphs then get their versions back.
        with torch.autograd._unsafe_preserve_version_counter(counted):
            torch.autograd.graph.increment_version(counted)
            # It does not know what was saved as `data`, nor what a checkpoint reads again.
            with UseWatch(tensors, _refuse_changed) if tensors else contextlib.nullcontext():
                yield

    def baked_in(self, native: Any) -> Callable[[Any], object] | None:
        if native.layout is not torch.strided or _is_wrapped(native) or custom_op.is_stand_in(native):
            return None
        read: Callable[[Any], object] = _state_on_host if native.is_cpu else torch.Tensor.data_ptr
        return read

    def owns_memory(self, native: Any) -> bool:
        if type(native) is not torch.Tensor or _is_wrapped(native):
            return False
        # Memory that came from elsewhere, or went to NumPy, is not resizable. The second user is `storage` itself.
        storage = native.untyped_storage()
        is_alone = native._use_count() == 1 and storage.resizable() and _storage_users(storage._cdata) == 2
        return bool(is_alone and native.is_contiguous())

    def linearize(
        self, function: FlatFunction, inputs: Sequence[Any], wanted: Mask, is_body: bool
    ) -> tuple[list[Any], FlatFunction]:
        # A step starts with gradients off, so if they are on, another derivative is being taken of this one.
        is_inner = torch.is_grad_enabled() or torch._C._are_functorch_transforms_active()
        outputs, pull_back = (_by_functorch if is_inner else _by_autograd)(
            lambda variables: function(substitute(inputs, wanted, variables)), list(compress(inputs, wanted)), is_body
        )

        def on_this_thread(cotangents: Sequence[Any]) -> list[Any]:
            # Autograd's own thread has no CUDA context before its first kernel, and warns if cuBLAS comes first.
            with torch.autograd.set_multithreading_enabled(False):
                return conjugates(pull_back(conjugates(cotangents)))

        return outputs, on_this_thread

    def push_forward(
        self, function: FlatFunction, inputs: Sequence[Any], tangents: Sequence[Any], is_body: bool
    ) -> tuple[list[Any], list[Any]]:
        wanted = [tangent is not None for tangent in tangents]

        def floats_and_all(*variables: Any) -> tuple[list[Any], list[Any]]:
            outputs = function(substitute(inputs, wanted, variables))
            floats = [output for output in outputs if _is_floating(output)]
            if is_body and all(forward_ad.unpack_dual(output).tangent is None for output in floats):
                raise _no_path("jvp")
            return floats, outputs

        is_inner = torch.is_grad_enabled()
        # With gradients off, some backward formulas use kernels that have no derivative.
        with _forward_mode, torch.enable_grad():
            primals = tuple(tensor.contiguous() for tensor in compress(inputs, wanted))
            _, found, outputs = torch.func.jvp(floats_and_all, primals, tuple(compress(tangents, wanted)), has_aux=True)
        return outputs, [
            each.clone() if each._is_zerotensor() else each if is_inner else each.detach() for each in found
        ]

    def vectorized(self, function: FlatFunction, inputs: Sequence[Any], mapped: Mask) -> list[Any]:
        return list(torch.vmap(lambda *rows: function(substitute(inputs, mapped, rows)))(*compress(inputs, mapped)))

    def repetition_check(self, inputs: Sequence[Any]) -> Callable[[Sequence[Any], Sequence[Any]], None]:
        states = _random_states(inputs)

        def check(outputs: Sequence[Any], again: Sequence[Any]) -> None:
            # The values decide, as another thread may have drawn the numbers; but comparing them waits for the GPU.
            if (
                outputs
                and states != _random_states(inputs)
                and not all(
                    torch.allclose(first, second.to(first), equal_nan=True)
                    for first, second in zip(outputs, again, strict=True)
                )
            ):
                raise RuntimeError(
                    "the body drew random numbers, so it gave other results when it ran again for a derivative; pass "
                    "the noise or the dropout mask as an argument, or use unidev.as_jax and its key="
                )

        return check

    def follows(self, native: Any) -> bool:
        return _is_wrapped(native) or custom_op.is_stand_in(native) or BACKEND.is_traced(native) or is_recording()

    def follow(self, step: Step, inputs: Sequence[Any]) -> list[Any]:
        return autograd.apply(step, Memo(checks=False), inputs)


TRANSFORMS = TorchTransforms()
