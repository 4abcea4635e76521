"""Arrays as a C++ extension would make them: one protocol and nothing else, written without unidev.

Every field can be set to anything, so these also describe arrays that are invalid.
"""

import ctypes
import weakref

import numpy as np

CPU, CUDA = 1, 2
READ_ONLY, COPIED = 1, 2

_TYPE_CODES = {"i": 0, "u": 1, "f": 2, "c": 5, "b": 6}


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_uint64),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.c_uint64),
        ("strides", ctypes.c_uint64),
        ("byte_offset", ctypes.c_uint64),
    )


class DLManagedTensor(ctypes.Structure):
    _fields_ = (("tensor", DLTensor), ("context", ctypes.c_void_p), ("deleter", ctypes.c_void_p))


class DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", DLTensor),
    )


_get_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_get_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def capsule_name(capsule):
    return _get_name(capsule).decode()


def managed_tensor(capsule):
    """The structure in an unconsumed capsule, to read or change. It is valid while the capsule is."""
    name = _get_name(capsule)
    kind = {b"dltensor": DLManagedTensor, b"dltensor_versioned": DLManagedTensorVersioned}[name]
    return kind.from_address(_get_pointer(capsule, name))


class _Export(np.ndarray):
    """Lends its capsule NumPy's deleter, since one written in Python is not safe, and dies when that runs."""


class DLPackOnly:
    """Memory at `ptr` that only DLPack reaches. Each capsule keeps `owner` alive until its deleter runs.

    `strides` count elements, and None makes them null. `version=None` answers every request with a legacy capsule.
    `stream` is the CuPy stream that writes the memory. `fields` replace those of the `DLTensor`.
    """

    def __init__(
        self, ptr, shape, dtype, *, owner=None, strides=None, device=(CPU, 0), version=(1, 1), flags=0, stream=None,
        **fields,
    ):  # fmt: skip
        dtype = np.dtype(dtype)
        self._axes = [None if axes is None else (ctypes.c_int64 * len(axes))(*axes) for axes in (shape, strides)]
        shape_at, strides_at = (0 if axes is None else ctypes.addressof(axes) for axes in self._axes)
        self._fields = {
            "data": ptr,
            "device_type": device[0],
            "device_id": device[1],
            "ndim": len(shape),
            "code": _TYPE_CODES[dtype.kind],
            "bits": dtype.itemsize * 8,
            "lanes": 1,
            "shape": shape_at,
            "strides": strides_at,
            "byte_offset": 0,
            **fields,
        }
        self._owner, self._device, self._version, self._flags, self._stream = owner, device, version, flags, stream
        self._exports = []

    @property
    def open_exports(self):
        """How many of its capsules have not had their deleter run."""
        return sum(export() is not None for export in self._exports)

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if self._stream is not None and stream != -1:
            import cupy

            written = self._stream.record()
            cupy.cuda.runtime.streamWaitEvent(stream or 1, written.ptr)
        export = _Export(1)
        export.keeps = self._owner, self._axes
        self._exports.append(weakref.ref(export))
        versioned = self._version is not None and max_version is not None and max_version[0] >= 1
        capsule = export.__dlpack__(max_version=(1, 0) if versioned else None)
        managed = managed_tensor(capsule)
        if versioned:
            (managed.major, managed.minor), managed.flags = self._version, self._flags
        for name, value in self._fields.items():
            setattr(managed.tensor, name, value)
        return capsule


class OldDLPackOnly(DLPackOnly):
    """From before DLPack 1.0: it knows no keyword but `stream`."""

    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class CAIOnly:
    """GPU memory at `ptr` that only the CUDA Array Interface reaches. This object keeps `owner` alive.

    `strides` count bytes. `stream` is the CuPy stream that writes the memory. `entries` replace the interface's.
    """

    def __init__(self, ptr, shape, dtype, *, owner=None, strides=None, readonly=False, stream=None, **entries):
        self._keeps = owner, stream
        self.__cuda_array_interface__ = {
            "version": 3,
            "data": (ptr, readonly),
            "shape": shape,
            "strides": strides,
            "typestr": np.dtype(dtype).str,
            "stream": None if stream is None else stream.ptr or 1,
            **entries,
        }


def dlpack_only(array, cls=DLPackOnly, **options):
    """A producer with the memory and layout of a NumPy or CuPy array."""
    on_host = isinstance(array, np.ndarray)
    described = {
        "owner": array,
        "strides": [stride // array.itemsize for stride in array.strides],
        "device": (CPU, 0) if on_host else (CUDA, array.device.id),
    }
    return cls(array.ctypes.data if on_host else array.data.ptr, array.shape, array.dtype, **described | options)


def cai_only(array, **options):
    """A producer with the memory and layout of a CuPy array."""
    return CAIOnly(array.data.ptr, array.shape, array.dtype, **{"owner": array, "strides": array.strides} | options)
