"""Sees torch give a tensor other memory, resize a storage, or move one to shared memory for another process."""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch.utils._pytree import tree_map

from unidev._backends.registry import backend_named, loaded_backends
from unidev._backends.torch.compiler import Uncompiled, trace_instead
from unidev._backends.torch.versions import Keeper
from unidev._core import hooks
from unidev._core.buffer import Buffer
from unidev._core.cuda.release import release_finished
from unidev._core.cuda.streams import HOST
from unidev._core.loan import Loan

_MOVES = "following a wrapped tensor to other memory"
_RESIZES = "refusing to resize a tensor under a view"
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


def _is_lent(buffer: Buffer) -> bool:
    """Whether a loan of torch's own memory is alive, or its keeper is held for work that has yet to run."""
    return any(type(listener()) is Keeper for listener in buffer.listeners.copy().values())


def _is_exposed(storage: Any) -> bool:
    """Whether torch would free this storage's memory under a loan. It refuses by itself for the host's."""
    found = getattr(storage, "_unidev", None)
    return isinstance(found, Buffer) and _is_lent(found) and storage.resizable()


def _require_no_view(storage: Any) -> None:
    """Views that are gone must not count, though their work may be pending, or only the collector may end them."""
    for is_thorough in (False, True):
        if is_thorough:
            for stream in storage._unidev.pending_streams() - {HOST}:
                stream.synchronize()
            gc.collect()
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
        return _storage_of(item)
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


_guarded = Uncompiled(_resize)


def _guarding(resize: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(resize)
    def guarding(*args: Any, **kwargs: Any) -> Any:
        return _guarded.call(resize, args, kwargs)

    return guarding


def _guard_resizes() -> None:
    """No Python call marks a GPU's storage as not resizable, so a resize from C++, as for `out=`, is not seen."""
    for name, owners in {"resize_": (torch.Tensor, torch.UntypedStorage), "resize_as_": (torch.Tensor, torch)}.items():
        for owner in owners:
            setattr(owner, name, guarded := _guarding(getattr(owner, name)))
    hooks.after_import("torch._dynamo", _RESIZES, functools.partial(_skip_frames, guarded))


def _skip_frames(*functions: Any) -> None:
    for function in functions:
        sys.modules["torch._dynamo.eval_frame"].skip_code(function.__code__)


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

    # `set_` also grows the storage that it is given, to hold the shape that it is given.
    cls.__setattr__, cls.set_ = set_attribute, _watching(_guarding(cls.set_), 1)
    trace_instead(cls.set_, lambda tensor, *args, **kwargs: tensor.set_(*args, **kwargs))
    trace_instead(set_attribute, lambda tensor, name, value: setattr(tensor, name, value))
    torch._C._swap_tensor_impl = _watching(torch._C._swap_tensor_impl, 2)
    hooks.after_import("torch._dynamo", _MOVES, functools.partial(_skip_frames, set_attribute, cls.set_))


def install() -> None:
    hooks.guarded("share_memory_ under a view", _install)
    hooks.after_import_or_warn("torch", _MOVES, _watch_tensors)
    hooks.after_import_or_warn("torch", _RESIZES, _guard_resizes)
