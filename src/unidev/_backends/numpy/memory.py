"""NumPy's memory."""

import math
from collections.abc import Hashable
from typing import Any

import numpy as np

from unidev._backends.protocol.backend import Backend, BackendDevice, always
from unidev._backends.registry import backend_of_type
from unidev._core import dtypes
from unidev._core.addresses import pointer_of
from unidev._core.buffer import Buffer
from unidev._core.carrier import Carrier, host_view
from unidev._core.cuda.streams import HOST, Stream
from unidev._core.dtypes import DType
from unidev._core.errors import UnsupportedTypeError
from unidev._core.layout import Layout
from unidev._core.loan import Loan
from unidev._core.owners import buffer_in_use, find_in_use
from unidev._core.plan import Abilities

_ABILITIES = Abilities("numpy", None, dtypes.IS_SUPPORTED, unaligned_elements=True, marks_readonly=True)


def _owner(array: Any) -> Any:
    """The last of the bases of `array`, which may be itself or no array at all."""
    base = array.base
    while base is not None:
        if not isinstance(base, np.ndarray):
            # A memoryview and the stand-in of `as_strided` can each hide an array.
            base = base.obj if type(base) is memoryview else getattr(base, "base", base)
            if not isinstance(base, np.ndarray):
                return base
        array, base = base, base.base
    return array


class NumPyBackend(Backend):
    name = "numpy"
    array_type = np.ndarray
    namespace_name = "numpy"

    def __init__(self) -> None:
        super().__init__()
        self._device = self.device("cpu", 0)

    def count(self, kind: str) -> int:
        return int(kind == "cpu")

    def _make_device(self, kind: str, number: int) -> BackendDevice:
        return BackendDevice(self, "numpy", "cpu", always(_ABILITIES))

    def default_device(self) -> BackendDevice:
        return self._device

    def admit(self, native: Any) -> tuple[Any, BackendDevice]:
        if type(native) is not self.array_type:
            if isinstance(native, np.ma.MaskedArray):
                raise UnsupportedTypeError(
                    "this is a masked array, and its mask would be lost; pass x.filled(value), or x.data and x.mask"
                )
            native = np.asarray(native)
        if not dtypes.IS_SUPPORTED[native.dtype]:
            dtypes.supported(native.dtype)
        return native, self._device

    def is_readonly(self, native: Any) -> bool:
        return not native.flags.writeable

    def layout(self, native: Any, device: BackendDevice) -> Layout:
        flags = native.flags
        plain = flags.c_contiguous and 1 not in native.shape  # The stride of an axis of length 1 can be anything.
        return Layout(
            pointer_of(native), native.shape, native.strides, native.dtype, None, not flags.writeable, True, plain
        )

    def identity(self, native: Any) -> Hashable:
        return pointer_of(native), native.shape, native.strides, native.dtype, native.flags.writeable

    def describe(self, native: Any, device: BackendDevice, stream: Stream) -> tuple[Layout, Buffer, object]:
        """Hot path."""
        if native.base is not None:
            return super().describe(native, device, stream)
        layout = self.layout(native, device)
        if not layout.readonly and layout.dtype.isbuiltin == 1:
            layout.array = native
        return layout, buffer_in_use(native, HOST), native

    def find(self, native: Any) -> Buffer | Loan | None:
        owner = _owner(native)
        if type(owner) is Carrier:
            return owner.keeper  # type: ignore[return-value]
        lender = backend_of_type[type(owner)]
        if lender is None or lender is self or lender.immutable:
            return find_in_use(owner)
        # A view that its own framework made, as `numpy_view` does.
        found = lender.find(owner) or lender.attach(owner, lender.device("cpu", 0), HOST)
        return found if isinstance(found, Loan) else Loan(found, lender.keeper(owner, found), False)

    def attach(self, native: Any, device: BackendDevice, stream: Stream, is_home: bool = False) -> Buffer:
        return buffer_in_use(_owner(native), HOST)

    def view(self, layout: Layout, loan: Loan, device: BackendDevice) -> Any:
        return host_view(layout, loan)

    def empty(self, shape: tuple[int, ...], dtype: DType, device: BackendDevice) -> Any:
        return np.empty(shape, dtype)

    def copy(self, native: Any, dtype: DType, device: BackendDevice) -> Any:
        return native.astype(dtype, order="C")


def aligned_empty(shape: tuple[int, ...], dtype: DType) -> np.ndarray[Any, Any]:
    """A row-major array that every host backend can hold: JAX needs a 64-byte boundary."""
    memory = np.empty(math.prod(shape) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -pointer_of(memory) % 64)


def aligned_copy(array: np.ndarray[Any, Any], dtype: DType) -> np.ndarray[Any, Any]:
    result = aligned_empty(array.shape, dtype)
    result[...] = array
    return result


BACKEND = NumPyBackend()
