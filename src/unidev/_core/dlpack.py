"""Reading and making DLPack capsules.

NumPy builds each capsule, and its tensor is overwritten afterwards. That gives it a deleter written in C: one
written in Python would turn pending exceptions into `SystemError` and crash at exit.
"""

import atexit
import ctypes
import functools
import gc
import struct
import threading
import weakref
from ctypes import c_int32, c_size_t, c_uint8, c_uint32, c_uint64
from typing import Any

import numpy as np

from unidev._core import dtypes
from unidev._core.addresses import first_field
from unidev._core.errors import ExchangeError, UnsupportedTypeError
from unidev._core.foreign_threads import await_foreign_threads
from unidev._core.layout import ADDRESSES, MAX_DIMENSIONS, Layout, invalid, row_major_strides, validated

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
VERSION = (1, 3)

_LEGACY, _VERSIONED = b"dltensor", b"dltensor_versioned"
# A capsule keeps only a pointer to its name, so these must live as long as the process.
_USED = {_LEGACY: b"used_dltensor", _VERSIONED: b"used_dltensor_versioned"}
for _name in _USED.values():
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(_name))
_READ_ONLY, _COPIED = 1, 2

_TENSOR = [
    ("data", c_size_t), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32),
    ("code", c_uint8), ("bits", c_uint8), ("lanes", ctypes.c_uint16),
    ("shape", c_size_t), ("strides", c_size_t), ("byte_offset", c_uint64),
]  # fmt: skip
_OWNERSHIP = [("context", c_size_t), ("deleter", c_size_t)]


class _Legacy(ctypes.Structure):
    _fields_ = (*_TENSOR, *_OWNERSHIP)


class _Versioned(ctypes.Structure):
    _fields_ = (("major", c_uint32), ("minor", c_uint32), *_OWNERSHIP, ("flags", c_uint64), *_TENSOR)


_legacy_at = _Legacy.from_address
# The bytes of a tensor that follow its address.
_FORM = slice(_Legacy.device_type.offset, _Legacy.context.offset)
_MOST_FORMS = 4096
_INT64S_AT: dtypes.LazyTable[int, Any] = dtypes.LazyTable(lambda count: (ctypes.c_int64 * count).from_address)

_KINDS = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}
_FIRST_FLOAT8 = 7
# DLPack's code and bits for each dtype.
_TYPES: dict[str, tuple[int, int]] = {
    **{dtype.name: (_KINDS[dtype.kind], dtype.itemsize * 8) for dtype in (*dtypes.STANDARD, dtypes.FLOAT16)},
    "bfloat16": (4, 16),
    **{name: (code, 8) for code, name in enumerate(dtypes.FLOAT8_NAMES, start=_FIRST_FLOAT8)},
}
_NAMES = {dlpack_type: name for name, dlpack_type in _TYPES.items()}


def _python_api(name: str, result: Any, *arguments: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, ctypes.py_object, *arguments)((name, ctypes.pythonapi))


_capsule_name = _python_api("PyCapsule_GetName", ctypes.c_char_p)
_capsule_pointer = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.c_char_p)
_rename_capsule = _python_api("PyCapsule_SetName", ctypes.c_int, ctypes.c_char_p)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_size_t, ctypes.c_char_p, c_size_t)(
    ("PyCapsule_New", ctypes.pythonapi)
)
_raw_allocate = ctypes.PYFUNCTYPE(c_size_t, c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))
_RAW_FREE = ctypes.cast(ctypes.pythonapi.PyMem_RawFree, ctypes.c_void_p).value
_Deleter = ctypes.PYFUNCTYPE(None, ctypes.c_void_p)


def _tensor_by_call(capsule: Any) -> int:
    return _capsule_pointer(capsule, _LEGACY)  # type: ignore[no-any-return]


# The address in a legacy capsule of our own. Reading it from the object takes a third of the time of a ctypes call.
_tensor_in = (
    first_field if first_field(_probe := np.empty(1).__dlpack__()) == _tensor_by_call(_probe) else _tensor_by_call
)


def is_capsule(obj: object) -> bool:
    return type(obj).__name__ == "PyCapsule"


def device_of(ordinal: int | None) -> tuple[int, int]:
    return (CPU, 0) if ordinal is None else (CUDA, ordinal)


def ordinal_of(device_type: int, device_id: int) -> int | None:
    """The GPU of a DLPack device, or None for memory that the host reads."""
    if device_type in (CPU, CUDA_HOST):
        return None
    if device_type not in (CUDA, CUDA_MANAGED):
        raise UnsupportedTypeError(
            f"unidev does not support DLPack device type {int(device_type)}; move the array to the CPU or a CUDA GPU"
        )
    if device_id < 0:
        raise invalid("DLPack", f"its device id is {device_id}")
    return int(device_id)


# Making capsules


class _Exporter(np.ndarray[Any, Any]):
    """The array of which NumPy makes a capsule. It lasts until the capsule's tensor is freed."""

    __slots__ = ("keeper", "numbers", "tensor")


_ONE_BYTE = np.zeros((), np.uint8)
_write_tensor = struct.Struct(f"N{_FORM.stop - _FORM.start}s").pack_into
_write_whole = struct.Struct(f"N{ctypes.sizeof(_Legacy) - _FORM.start}s").pack_into


def make_capsule(layout: Layout, keeper: object, versioned: bool = False, copied: bool = False) -> Any:
    """A capsule that keeps `keeper` alive. One from before DLPack 1.0 cannot say read-only. Hot path."""
    exporter: Any = _ONE_BYTE.view(_Exporter)
    exporter.keeper = keeper
    form, exporter.numbers = _form_of(layout.shape, layout.strides, layout.dtype, layout.ordinal)
    ptr = 0 if 0 in layout.shape else layout.ptr
    if versioned:
        capsule = exporter.__dlpack__(max_version=VERSION)
        tensor = exporter.tensor = _Versioned.from_address(_capsule_pointer(capsule, _VERSIONED))
        _write_tensor(tensor, _Versioned.data.offset, ptr, form)
        tensor.flags = layout.readonly * _READ_ONLY | copied * _COPIED
        tensor.minor = max(tensor.minor, tensor.code >= _FIRST_FLOAT8)
    else:
        capsule = exporter.__dlpack__()
        exporter.tensor = _legacy_at(_tensor_in(capsule))
        _write_tensor(exporter.tensor, 0, ptr, form)
    return capsule


class UnownedCapsules:
    """Makes capsules of row-major memory that keep nothing alive, so that their deleter needs no interpreter.

    Each must be consumed while this lives, by a consumer that copies the shape. XLA would abort on one with no deleter.
    """

    def __init__(self, shape: tuple[int, ...], dtype: dtypes.DType, ordinal: int | None) -> None:
        self._lengths = (ctypes.c_int64 * len(shape))(*shape)
        form = *device_of(ordinal), len(shape), *_TYPES[dtype.name], 1, ctypes.addressof(self._lengths)
        self._rest = bytes(_Legacy(0, *form, deleter=_RAW_FREE))[_FORM.start :]

    def at(self, ptr: int) -> Any:
        """Hot path."""
        block = _raw_allocate(ctypes.sizeof(_Legacy))
        _write_whole(_legacy_at(block), 0, ptr, self._rest)
        return _new_capsule(block, _LEGACY, 0)


@functools.lru_cache(_MOST_FORMS)
def _form_of(
    shape: tuple[int, ...], strides: tuple[int, ...], dtype: dtypes.DType, ordinal: int | None
) -> tuple[bytes, object]:
    """All of a tensor but its address, and the lengths and strides to which that points."""
    _disarm_at_exit()
    ndim = len(shape)
    numbers = (ctypes.c_int64 * (2 * ndim))(*shape, *(stride // dtype.itemsize for stride in strides))
    pointers = (ctypes.addressof(numbers), ctypes.addressof(numbers) + 8 * ndim) if ndim else (0, 0)
    return bytes(_Legacy(0, *device_of(ordinal), ndim, *_TYPES[dtype.name], 1, *pointers))[_FORM], numbers


@functools.cache
def _disarm_at_exit() -> None:
    atexit.register(_disarm_deleters)


def _disarm_deleters() -> None:
    """A consumer's own thread that calls a deleter while the interpreter shuts down would abort the process."""
    does_nothing = ctypes.cast(ctypes.pythonapi.Py_IsInitialized, ctypes.c_void_p).value
    exporters: Any = [each for each in gc.get_objects() if type(each) is _Exporter and hasattr(each, "tensor")]
    made = [(each.tensor, weakref.ref(each)) for each in exporters]
    del exporters  # An exporter that is still alive now has its tensor.
    for tensor, exporter in made:
        if exporter() is not None:
            tensor.deleter = does_nothing
    await_foreign_threads()  # A deleter may have begun already.


# Reading capsules


def data_of(capsule: Any) -> int:
    """The address of the first element in a backend's own legacy capsule. Hot path."""
    tensor = _legacy_at(_tensor_in(capsule))
    return tensor.data + tensor.byte_offset  # type: ignore[no-any-return]


def data_and_steps_of(capsule: Any) -> tuple[int, tuple[int, ...] | None]:
    """Like `data_of`, with the strides in elements if the capsule has any. Hot path."""
    tensor = _legacy_at(_tensor_in(capsule))
    steps = tensor.strides
    return tensor.data + tensor.byte_offset, tuple(_INT64S_AT[tensor.ndim](steps)[:]) if steps else None


class ConsumedTensor:
    """Owns what a capsule held, and calls the producer's deleter when it goes."""

    # Whether the producer says that it made a copy, and whether its capsule was too old to say anything.
    copied = is_legacy = False
    _deleter: Any = None
    _thread = threading.local()

    def take(self, capsule: Any, name: bytes, address: int, deleter: int) -> None:
        self._address, free = address, _Deleter(deleter) if deleter else None
        try:
            _rename_capsule(capsule, _USED[name])
        finally:  # An interrupt comes only after the call, when the capsule no longer frees the tensor.
            self._deleter = free

    def __del__(self) -> None:
        if self._deleter is None:
            return
        # A deleter may free the tensor before it in a long chain, so the outermost finalizer calls them all in turn.
        due = getattr(self._thread, "due", None)
        if due is not None:
            due.append((self._deleter, self._address))
            return
        self._thread.due = due = [(self._deleter, self._address)]
        try:
            while due:
                deleter, address = due.pop()
                deleter(address)
        finally:
            self._thread.due = None


def consume(capsule: Any) -> tuple[Layout, ConsumedTensor]:
    """Take over an unknown producer's capsule. One that is refused stays the producer's to free."""
    if not is_capsule(capsule):
        raise ExchangeError(f"__dlpack__ returned {type(capsule).__name__}, which is not a DLPack capsule")
    name = _capsule_name(capsule)
    if name in _USED.values():
        raise ExchangeError("this DLPack capsule has been consumed already; export the array again")
    if name not in _USED:
        raise ExchangeError(f"a capsule named {name!r} is not a DLPack capsule")
    address, consumed = _capsule_pointer(capsule, name), ConsumedTensor()
    tensor: Any = (_Versioned if name == _VERSIONED else _Legacy).from_address(address)
    if name == _LEGACY:
        consumed.is_legacy = True
    elif tensor.major != VERSION[0]:
        raise ExchangeError(
            f"the capsule is of DLPack version {tensor.major}.{tensor.minor}, and unidev reads only 1.x"
        )
    else:
        consumed.copied = bool(tensor.flags & _COPIED)
    # A legacy capsule cannot say that its memory is read-only, so it may be.
    layout = _read_tensor(tensor, consumed.is_legacy or bool(tensor.flags & _READ_ONLY))
    consumed.take(capsule, name, address, tensor.deleter)
    return layout, consumed


def _read_tensor(tensor: Any, readonly: bool) -> Layout:
    ordinal, ndim = ordinal_of(tensor.device_type, tensor.device_id), tensor.ndim
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _NAMES:
        raise dtypes.unsupported(f"(DLPack code {tensor.code}, {tensor.bits} bits, {tensor.lanes} lanes)")
    dtype = dtypes.named(_NAMES[tensor.code, tensor.bits])
    if not 0 <= ndim <= MAX_DIMENSIONS:
        raise invalid("DLPack", f"it has {ndim} dimensions, and the limit is {MAX_DIMENSIONS}")
    if ndim and (tensor.shape not in ADDRESSES or (tensor.strides and tensor.strides not in ADDRESSES)):
        raise invalid("DLPack", "its shape or strides point nowhere")
    shape = tuple(_INT64S_AT[ndim](tensor.shape)) if ndim else ()
    if ndim and tensor.strides:
        # Some producers divide a negative stride as an unsigned number; multiplied in 64 bits, it wraps back.
        strides = tuple(_unwrapped(step * dtype.itemsize) for step in _INT64S_AT[ndim](tensor.strides))
    else:
        strides = row_major_strides(shape, dtype.itemsize)
    ptr = tensor.data and tensor.data + tensor.byte_offset
    return validated(Layout(ptr, shape, strides, dtype, ordinal, readonly), "DLPack")


def _unwrapped(stride: int) -> int:
    return stride - 2**64 if 2**63 <= stride < 2**64 else stride
