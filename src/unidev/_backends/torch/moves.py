"""Sees torch give a tensor other memory, or move a storage to shared memory as sending it to another process does."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from unidev._backends.registry import backend_named
from unidev._backends.torch.compiler import Uncompiled, trace_instead
from unidev._backends.torch.versions import Keeper
from unidev._core import hooks
from unidev._core.buffer import Buffer
from unidev._core.cuda.streams import HOST
from unidev._core.loan import Loan

_MOVES = "following a wrapped tensor to other memory"
# `set_`, unwatched.
_set = torch._C.TensorBase.set_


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


def host_buffer() -> Buffer:
    buffer = Buffer(HOST)
    buffer.hold_in_place = _forbid_resizing
    return buffer


def _forbid_resizing(keeper: Any) -> None:
    """Growing would free the lent memory. Only `numpy()` can forbid that. Hot path."""
    if type(keeper) is not Keeper or not keeper.storage.resizable():  # Any other serves a loan within one framework.
        return
    try:
        keeper.tensor.numpy()
    except (RuntimeError, TypeError):  # It needs a gradient, say, or NumPy lacks its dtype.
        with torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
            _set(torch.empty(0, dtype=torch.uint8, device="cpu"), keeper.storage).numpy()


def _install() -> None:
    for name in ("_share_fd_cpu_", "_share_filename_cpu_"):
        setattr(torch.UntypedStorage, name, _keeping_old_memory(getattr(torch.UntypedStorage, name)))


def _storage_of(tensor: Any) -> Any:
    try:
        with torch._C.DisableTorchFunction():
            return torch._C.TensorBase.untyped_storage(tensor)
    except (RuntimeError, TypeError):  # It is sparse, or stands for a tensor.
        return None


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
    storages = [_storage_of(tensor) for tensor in tensors]
    result = move(*args, **kwargs)
    for tensor, storage in zip(tensors, storages, strict=True):
        if (found := getattr(storage, "_unidev", None)) is not None and _storage_of(tensor) is not storage:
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

    cls.__setattr__, cls.set_ = set_attribute, _watching(cls.set_, 1)
    trace_instead(cls.set_, lambda tensor, *args, **kwargs: tensor.set_(*args, **kwargs))
    trace_instead(set_attribute, lambda tensor, name, value: setattr(tensor, name, value))
    torch._C._swap_tensor_impl = _watching(torch._C._swap_tensor_impl, 2)

    def skip_frames() -> None:
        for function in (set_attribute, cls.set_):
            sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)

    hooks.after_import("torch._dynamo", _MOVES, skip_frames)


def install() -> None:
    hooks.guarded("share_memory_ under a view", _install)
    hooks.after_import_or_warn("torch", _MOVES, _watch_tensors)
