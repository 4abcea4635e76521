"""Keeps torch from reallocating a storage under a view."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from unidev._backends.registry import loaded_backends
from unidev._backends.torch.compiler import Uncompiled, skip_frames
from unidev._backends.torch.versions import Keeper
from unidev._core import hooks
from unidev._core.buffer import Buffer
from unidev._core.cuda.release import release_finished
from unidev._core.cuda.streams import HOST

_RESIZES = "refusing to resize a tensor under a view"
# `set_`, unwatched.
_set = torch._C.TensorBase.set_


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


def storage_of(tensor: Any) -> Any:
    try:
        with torch._C.DisableTorchFunction():
            return torch._C.TensorBase.untyped_storage(tensor)
    except (RuntimeError, TypeError):  # It is sparse, or stands for a tensor.
        return None


def _is_lent(buffer: Buffer) -> bool:
    """Whether a loan of torch's own memory is alive, or its keeper is held for work that has yet to run."""
    return any(type(listener()) is Keeper for listener in buffer.listeners.copy().values())


def _is_exposed(storage: Any) -> bool:
    """Whether torch would free this storage's memory under a loan. It refuses by itself for the host's."""
    found = getattr(storage, "_unidev", None)
    return isinstance(found, Buffer) and _is_lent(found) and storage.resizable()


def _require_no_view(storage: Any) -> None:
    """Views that are gone must not count, though their work may be pending, or only the collector may end them."""

    def finish_work() -> None:
        for stream in storage._unidev.pending_streams() - {HOST}:
            stream.synchronize()

    for remedy in (lambda: None, finish_work, gc.collect):  # The cheapest first.
        remedy()
        for _ in range(2):  # A view that is released may itself have been lent on.
            for backend in loaded_backends():
                backend.drop_references()
            release_finished()
        if not _is_exposed(storage):
            return
    raise RuntimeError(
        "this tensor's storage is not resizable while a view from unidev shares it, since that would free the view's "
        "memory; delete the view first, hand over with copy=True, or resize a clone()"
    )


def _storage_in(item: Any) -> Any:
    if isinstance(item, torch.Tensor):
        return storage_of(item)
    storage = getattr(item, "_untyped_storage", item)
    return storage if isinstance(storage, torch.UntypedStorage) else None


def _check_growth(method: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """Tries `method` on twins without memory, so that torch itself tells which storage it would grow."""
    exposed = [storage for storage in map(_storage_in, (*args, *kwargs.values())) if _is_exposed(storage)]
    if not exposed:
        return
    twins: dict[int, Any] = {}

    def twin_of(item: Any) -> Any:
        if (storage := _storage_in(item)) is None:
            return item
        twin = twins.setdefault(id(storage), torch.UntypedStorage(storage.nbytes(), device="meta"))
        if not isinstance(item, torch.Tensor):
            return twin
        empty = torch.empty(0, dtype=item.dtype, device="meta")
        return _set(empty, twin, item.storage_offset(), item.shape, item.stride())

    with torch._C.DisableTorchFunction(), torch._C._DisableFuncTorch(), torch._C._DisableTorchDispatch():
        args, kwargs = tree_map(twin_of, (args, kwargs))
        method(*args, **kwargs)
    for storage in exposed:
        if twins[id(storage)].nbytes() > storage.nbytes():
            _require_no_view(storage)


def _resize(resize: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if not (args and isinstance(args[0], torch.UntypedStorage)):
        _check_growth(resize, args, kwargs)
    elif _is_exposed(args[0]):  # It takes new memory whatever the size.
        _require_no_view(args[0])
    return resize(*args, **kwargs)


_uncompiled = Uncompiled(_resize)


def guarding(resize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resize)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return _uncompiled.call(resize, args, kwargs)

    return guarded


def _guard_resizes() -> None:
    """No Python call marks a GPU's storage as not resizable, so a resize from C++, as for `out=`, is not seen."""
    for name, owners in {"resize_": (torch.Tensor, torch.UntypedStorage), "resize_as_": (torch.Tensor, torch)}.items():
        for owner in owners:
            setattr(owner, name, guarded := guarding(getattr(owner, name)))
            path = name if owner is torch else f"{owner.__name__}.{name}"
            guarded.__module__, guarded.__qualname__ = "torch", path  # Where pickle looks for it.
    torch.jit._builtins._register_builtin(torch.resize_as_, "aten::resize_as_")  # TorchScript goes by identity.
    hooks.after_import("torch._dynamo", _RESIZES, functools.partial(skip_frames, guarded))


def install() -> None:
    hooks.after_import_or_warn("torch", _RESIZES, _guard_resizes)
