"""Tells autograd of writes that torch cannot see. It learns of them through the version counter that views share."""

from typing import Any

import torch
from torch.autograd.graph import increment_version

from unidev._core.buffer import Buffer, WriteListener

_NO_MEMORY = torch.empty(0, device="cpu")
# `data =`, unseen by `moves`.
_set_data = torch._C.TensorBase.__dict__["data"].__set__


class Keeper:
    """Keeps a tensor's memory. It has the storage too, because `set_` and `data =` give a tensor another one."""

    __slots__ = ("__weakref__", "storage", "tensor")
    storage: Any
    tensor: Any


class _Version(WriteListener):
    """Refers to a keeper or a counter."""

    __slots__ = ()

    def before_write(self) -> bool:
        holder = self()
        if holder is not None:
            increment_version(holder.tensor if type(holder) is Keeper else holder)
        return holder is not None


def keeper_of(tensor: Any, storage: Any, buffer: Buffer) -> object:
    """For a loan of torch's own memory. All views of one tensor get the same. Hot path."""
    base = tensor._base
    if base is None:
        base = tensor
    listener = buffer.listeners.get(id(base))
    keeper = None if listener is None else listener()
    if keeper is None:
        keeper = Keeper()
        keeper.tensor, keeper.storage = base, storage
        buffer.listen(id(base), _Version(keeper))
    return keeper


def counter_of(tensor: Any) -> Any:
    """A tensor that shares the version counter of `tensor`, and keeps none of its memory."""
    counter = tensor.detach()
    _set_data(counter, _NO_MEMORY)
    return counter


def counting_writes(tensor: Any, buffer: Buffer) -> tuple[Any, Any]:
    """A new tensor on lent memory, with the counter of all others on that memory, which it must keep. Hot path."""
    if tensor.is_inference():  # Autograd saves no such tensor.
        return tensor, None
    listener = buffer.listeners.get(_Version)
    counter = None if listener is None else listener()
    try:
        if counter is None:
            counter = counter_of(tensor)
            buffer.listen(_Version, _Version(counter))
            return tensor, counter
        view = counter.detach()
        _set_data(view, tensor)
        return view, counter
    except RuntimeError:  # Inside a torch.func transform, `data` cannot be set.
        buffer.listen(id(tensor), _Version(tensor))
        return tensor, None
