"""Sees torch give a tensor other memory, or move a storage to shared memory as sending it to another process does."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from unidev._backends.registry import backend_named
from unidev._backends.torch.compiler import Uncompiled, skip_frames, trace_instead
from unidev._backends.torch.resizes import guarding, storage_of
from unidev._core import hooks
from unidev._core.buffer import Buffer
from unidev._core.loan import Loan

_MOVES = "following a wrapped tensor to other memory"


def _keeping_old_memory(move: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(move)
    def moved(storage: Any, *args: Any, **kwargs: Any) -> Any:
        notes = storage.__dict__
        is_lent = "_unidev_viewed" in notes or ("_unidev" in notes and "_unidev_ptr" not in notes)
        if is_lent and not storage.is_shared():
            # A lazy clone owns the same block, and every view of it keeps the storage. torch refuses to make one of
            # memory that it did not allocate.
            with contextlib.suppress(RuntimeError), torch.inference_mode():
                notes["_unidev_old"] = torch._lazy_clone(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        return move(storage, *args, **kwargs)

    return moved


def _install() -> None:
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(torch.UntypedStorage, name, _keeping_old_memory(getattr(torch.UntypedStorage, name)))


def _buffer_in(found: Buffer | Loan) -> Buffer:
    return found.buffer if isinstance(found, Loan) else found


def note_move(tensor: Any, found: Buffer | Loan, storage: object) -> None:
    """`tensor` has left `storage`. Its new memory is first seen now, and so on the current stream."""
    _buffer_in(found).desert(storage)
    backend = backend_named("torch")
    with contextlib.suppress(TypeError):  # No wrapper can take what it has become.
        device = backend.admit(tensor)[1]
        stream = device.current_stream()
        _buffer_in(backend.find(tensor) or backend.attach(tensor, device, stream)).observe(stream)


def _move(tensors: Any, move: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    storages = [storage_of(tensor) for tensor in tensors]
    result = move(*args, **kwargs)
    for tensor, storage in zip(tensors, storages, strict=True):
        if (found := getattr(storage, "_unidev", None)) is not None and storage_of(tensor) is not storage:
            note_move(tensor, found, storage)
    return result


_watched = Uncompiled(_move)


def _watching(move: Callable[..., Any], count: int) -> Callable[..., Any]:
    @functools.wraps(move)
    def watching(*args: Any, **kwargs: Any) -> Any:
        return _watched.call(args[:count], move, args, kwargs)

    return watching


def _watch_tensors() -> None:
    """A wrapper that looked for a move itself would pay for that in each operation."""
    cls: Any = torch.Tensor

    # Not a property in place of `data`, since subclasses know torch's own by its identity.
    def set_attribute(tensor: Any, name: str, value: Any) -> None:
        assign = super(cls, tensor).__setattr__  # A subclass may have another base with its own.
        if name == "data":
            _watched.call((tensor,), assign, (name, value), {})
        else:
            assign(name, value)

    # `set_` also grows the storage that it is given, to hold the shape that it is given.
    cls.__setattr__, cls.set_ = set_attribute, _watching(guarding(cls.set_), 1)
    trace_instead(cls.set_, lambda tensor, *args, **kwargs: tensor.set_(*args, **kwargs))
    trace_instead(set_attribute, lambda tensor, name, value: setattr(tensor, name, value))
    torch._C._swap_tensor_impl = _watching(torch._C._swap_tensor_impl, 2)
    hooks.after_import("torch._dynamo", _MOVES, functools.partial(skip_frames, set_attribute, cls.set_))


def install() -> None:
    hooks.guarded("share_memory_ under a view", _install)
    hooks.after_import_or_warn("torch", _MOVES, _watch_tensors)
