"""Lets a numba-cuda kernel take a `UniArray` or a `Ragged`. Importing this module does it.

The protocols alone are not enough. Numba releases a DLPack export before it launches the kernel, checks no argument
against an explicit signature, and lets atomics write to a read-only array. So each launch runs inside borrows.
"""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

from numba import cuda, types
from numba.core.errors import NumbaError, TypingError
from numba.cuda import cudadecl, extending
from numba.cuda.cudadrv.devicearray import DeviceNDArray
from numba.cuda.dispatcher import _Kernel
from numba.cuda.typing.typeof import typeof_impl

from unidev._array.array import UniArray
from unidev._backends.registry import backend_named
from unidev._core.cuda.streams import Stream, is_capturing, order, resolve_stream
from unidev._core.errors import ReadOnlyError
from unidev._exchange.borrow import borrow
from unidev._exchange.routes import packages_of
from unidev._interop.numba.device_arrays import LentDeviceArray, ReadOnlyDeviceArray, lent_under
from unidev._interop.numba.types import array_type, orders_of, ragged_type, teach_target
from unidev._interop.ragged import Ragged

_OURS = (UniArray, Ragged, LentDeviceArray, ReadOnlyDeviceArray)
_HOW_TO_WRITE = "to write to a JAX-backed UniArray or Ragged, launch inside borrow(x, 'numba', write=True)"


def _holds_ours(args: tuple[Any, ...]) -> bool:
    """Hot path: every launch in the process asks."""
    for arg in args:
        cls = type(arg)
        if cls in _OURS or (cls is DeviceNDArray and lent_under(arg)) or (isinstance(arg, tuple) and _holds_ours(arg)):
            return True
        if cls.__name__ == "Array" and "awkward" in packages_of(arg):
            return True
    return False


def _launch(
    kernel: Any, args: tuple[Any, ...], griddim: Any, blockdim: Any, stream: Any = 0, sharedmem: int = 0
) -> Any:
    if not _holds_ours(args):
        return _numba_launch(kernel, args, griddim, blockdim, stream, sharedmem)
    with contextlib.ExitStack() as scope:
        arguments = _Arguments(kernel, int(getattr(stream, "handle", stream)), scope)
        lent, honest_types = arguments.lend(args, kernel.argument_types)
        if honest_types != tuple(kernel.argument_types):
            _check_only_reads(getattr(kernel, "py_func", None), honest_types)
        return _numba_launch(kernel, lent, griddim, blockdim, stream, sharedmem)


class _Arguments:
    """Borrows the arguments of one launch until `scope` ends."""

    def __init__(self, kernel: Any, stream_handle: int, scope: contextlib.ExitStack) -> None:
        self._kernel, self._stream_handle, self._scope = kernel, stream_handle, scope

    def lend(self, args: tuple[Any, ...], declared: Any) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """What Numba gets for `args`, and their declared types, made read-only where the memory is."""
        if len(args) != len(declared):
            raise TypeError(f"the kernel's signature has {len(declared)} arguments, but {len(args)} were given")
        lent, honest = zip(*map(self._lend_one, args, declared), strict=True)
        return lent, honest

    def _lend_one(self, arg: Any, declared: Any) -> tuple[Any, Any]:
        if not _holds_ours((arg,)):
            return arg, declared
        if isinstance(arg, tuple):
            if not isinstance(declared, types.BaseTuple):
                raise _mismatch("a tuple", declared)
            lent, honest = self.lend(arg, declared)
            changed = honest != tuple(declared)
            return lent, types.BaseTuple.from_types(honest, type(arg)) if changed else declared
        if type(arg) is Ragged:
            return self._lend_ragged(arg, declared)
        if "awkward" in packages_of(arg):
            return _as_declared(arg, declared)
        if type(arg) is UniArray:
            write = getattr(declared, "mutable", False) and not arg.readonly
            on = self._stream_for(arg, arg._device.backend.name)
            arg = self._borrow(arg, "numba", write, on)
            readonly = type(arg) is ReadOnlyDeviceArray
        elif (loan := lent_under(arg)) is not None:
            self._enclose_in(loan.stream)
            readonly = loan.readonly
        else:  # It is empty.
            readonly = False
        _check_fits(arg, declared)
        return arg, declared.copy(readonly=True) if readonly and declared.mutable else declared

    def _lend_ragged(self, ragged: Ragged, declared: Any) -> tuple[Any, Any]:
        if not _are_alike(ragged_type(ragged), declared):
            raise _mismatch(f"{ragged!r} with offsets of {[str(level.dtype) for level in ragged.offsets]}", declared)
        handler = importlib.import_module("awkward").numba.cuda
        if handler not in self._kernel.extensions:
            self._kernel.extensions = [*self._kernel.extensions, handler]
        on = self._stream_for(ragged.values, "cupy")
        function, signature = getattr(self._kernel, "py_func", None), tuple(self._kernel.argument_types)
        if not ragged.values.readonly and _may_write_lists(function, signature, declared):
            return _as_declared(self._borrow(ragged, "awkward", True, on), declared)
        target = f"cupy:cuda:{on._ordinal}"
        values, *offsets = (self._borrow(part, target, False, on) for part in (ragged.values, *ragged.offsets))
        lists = importlib.import_module("unidev._interop.awkward").assemble(values, offsets, on)
        self._enclose_in(on)  # Its tables of pointers have just been queued there.
        return _as_declared(lists, declared)

    def _stream_for(self, array: UniArray, backend: str) -> Stream:
        """The stream to borrow on. Only the launch stream's handle is known, which a buffer would outlive."""
        ordinal = array._device.ordinal
        if ordinal is None:
            raise TypeError(
                f"this array is on {array.device}, and a kernel needs it on the GPU; use to_device(x, 'cuda')"
            )
        launch = resolve_stream(self._stream_handle, ordinal)
        return launch if is_capturing(launch) else backend_named(backend).device("cuda", ordinal).current_stream()

    def _borrow(self, x: Any, target: str, write: bool, on: Stream) -> Any:
        view = self._scope.enter_context(borrow(x, target, write=write, stream=on))
        self._enclose_in(on)
        return view

    def _enclose_in(self, stream: Stream) -> None:
        """Make the kernel run as if it were launched on `stream`."""
        launch = resolve_stream(self._stream_handle, stream._ordinal)
        order(launch, stream)
        self._scope.callback(order, stream, launch)


def _are_alike(actual: Any, declared: Any) -> bool:
    """Whether two types of lists differ at most in what is read-only."""
    from unidev._interop.numba.lists import is_lists, unwritable

    return is_lists(declared) and unwritable(actual) == unwritable(declared)


def _as_declared(lists: Any, declared: Any) -> tuple[Any, Any]:
    """An Awkward array that Awkward takes for `declared`, and the type that says which of its values are read-only."""
    actual = lists.numba_type
    if actual is declared or not _are_alike(actual, declared):  # Awkward refuses another type.
        return lists, declared
    from unidev._interop.numba.lists import typed_as, unwritable

    return typed_as(lists, declared), declared if declared == unwritable(declared) else actual


def _check_fits(array: Any, declared: Any) -> None:
    actual = array._numba_type_
    if not (
        isinstance(declared, types.Array)
        and (declared.dtype, declared.ndim) == (actual.dtype, actual.ndim)
        and declared.layout in orders_of(array.shape, array.strides, array.dtype.itemsize)
    ):
        raise _mismatch(actual, declared)


def _mismatch(actual: object, declared: Any) -> TypeError:
    return TypeError(
        f"the argument's type, {actual}, does not match the kernel's signature, which has {declared}; "
        "convert the argument, or compile the kernel for numba_type(x)"
    )


@functools.lru_cache(maxsize=256)
def _check_only_reads(function: Any, signature: tuple[Any, ...]) -> None:
    """A signature that does not say read-only may still belong to a kernel that only reads: then it compiles so."""
    problem = f"a read-only array was passed where the kernel may write; {_HOW_TO_WRITE}"
    if function is None:  # The kernel came from the disk cache.
        raise ReadOnlyError(f"{problem}; to read, put numba_type(x) in the signature")
    try:
        cuda.jit(function, device=True).compile_device(signature)
    except NumbaError as error:
        raise ReadOnlyError(problem) from error


@functools.lru_cache(maxsize=256)
def _may_write_lists(function: Any, signature: tuple[Any, ...], lists: Any) -> bool:
    from unidev._interop.numba.lists import unwritable

    if lists == unwritable(lists):
        return False
    if function is None:  # The kernel came from the disk cache.
        return True
    try:
        cuda.jit(function, device=True).compile_device(
            tuple(_replaced(each, lists, unwritable(lists)) for each in signature)
        )
    except NumbaError:
        return True
    return False


def _replaced(kind: Any, old: Any, new: Any) -> Any:
    if isinstance(kind, types.BaseTuple):
        return types.BaseTuple.from_types(
            [_replaced(each, old, new) for each in kind], getattr(kind, "instance_class", None)
        )
    return new if kind == old else kind


def _refusing_read_only(generic: Callable[..., Any]) -> Callable[..., Any]:
    def checked(template: Any, args: Any, kws: Any) -> Any:
        if args and isinstance(args[0], types.Array) and not args[0].mutable:
            raise TypingError(f"an atomic operation cannot modify a {args[0]}; {_HOW_TO_WRITE}")
        return generic(template, args, kws)

    return checked


typeof_impl.register(UniArray, lambda array, context: array_type(array))
typeof_impl.register(Ragged, lambda ragged, context: ragged_type(ragged))
teach_target(extending.register_model, extending.core_models.ArrayModel, extending.lower_cast)

_numba_launch, _Kernel.launch = _Kernel.launch, _launch
for _template in cudadecl.registry.functions:
    if _template.__name__.startswith("Cuda_atomic"):
        _template.generic = _refusing_read_only(_template.generic)
