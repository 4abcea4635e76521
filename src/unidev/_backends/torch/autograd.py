"""A step as a `torch.autograd.Function`. Its derivatives and its batches are the same Function on other steps."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import torch

from unidev._backends.protocol.transforms import Memo, Step, floating, spread
from unidev._backends.torch import custom_op
from unidev._backends.torch.compiler import require_no_recording


def conjugates(tensors: Sequence[Any]) -> list[Any]:
    """Autograd's complex cotangents are the conjugates of a `Step`'s."""
    return [each.conj().resolve_conj() if each is not None and each.is_complex() else each for each in tensors]


def apply(step: Step, memo: Memo, tensors: Sequence[Any]) -> list[Any]:
    step.check()
    if not step.order and torch.is_grad_enabled() and any(keeps := [tensor.requires_grad for tensor in tensors]):
        memo.keeps, memo.checks = keeps, True
    return list(_Step.apply(step, memo, *tensors))


def _with_memory(tensor: Any) -> Any:
    return torch.zeros(tensor.shape, dtype=tensor.dtype, device=tensor.device) if tensor._is_zerotensor() else tensor


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(step: Step, memo: Memo, *tensors: Any) -> tuple[Any, ...]:
        if any(map(custom_op.is_stand_in, tensors)):
            return tuple(custom_op.stage(step, memo, tensors))
        require_no_recording()
        return tuple(step.run([_with_memory(tensor).detach() for tensor in tensors], memo))

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        context.step, context.memo, *primals = arguments
        primals += outputs if context.step.lends_outputs else ()
        context.set_materialize_grads(False)
        context.save_for_backward(*primals)
        context.save_for_forward(*primals)

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        step = context.step
        wanted = [needs and varies for needs, varies in zip(context.needs_input_grad[2:], step.varies, strict=True)]
        floats = floating(step.result_specs())
        given = [is_float and seed is not None for is_float, seed in zip(floats, cotangents, strict=True)]
        if not (any(wanted) and any(given)):
            return (None,) * (2 + len(wanted))
        derivative = step.cotangent(wanted, given)
        tensors = *context.saved_tensors[: derivative.primals], *conjugates(list(compress(cotangents, given)))
        return None, None, *spread(wanted, conjugates(apply(derivative, context.memo, tensors)))

    @staticmethod
    def jvp(context: Any, _step: None, _memo: None, *tangents: Any) -> tuple[Any, ...]:
        step = context.step
        wanted = [varies and seed is not None for varies, seed in zip(step.varies, tangents, strict=True)]
        floats = floating(step.result_specs())
        if not (any(wanted) and any(floats)):
            return (None,) * len(floats)
        derivative = step.tangent(wanted)
        tensors = *context.saved_tensors[: derivative.primals], *compress(tangents, wanted)
        return tuple(spread(floats, apply(derivative, context.memo, tensors)))

    @staticmethod
    def vmap(info: Any, axes: tuple[Any, ...], step: Step, memo: Memo, *tensors: Any) -> tuple[Any, Any]:
        batch, mapped = step.batched([axis is not None for axis in axes[2:]], info.batch_size)
        stacked = [
            tensor.movedim(axis, 0)
            if axis is not None
            else tensor.expand(info.batch_size, *tensor.shape)
            if is_mapped
            else tensor
            for tensor, axis, is_mapped in zip(tensors, axes[2:], mapped, strict=True)
        ]
        results = apply(batch, memo, stacked)
        return tuple(results), (0,) * len(results)
