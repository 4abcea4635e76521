"""Where an array's elements lie."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from unidev._core import runtime
from unidev._core.dtypes import DType
from unidev._core.errors import ExchangeError

MAX_DIMENSIONS = 64
_MOST_BYTES = 2**62
# Where memory can be: above the first page, and within the widest virtual addresses of any processor.
ADDRESSES = range(4096, 2**57)


@dataclass(slots=True, eq=False, repr=False)  # Each generated method slows the import.
class Layout:
    """Strides are in bytes. `ordinal` is the GPU's, or None on the host."""

    ptr: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    ordinal: int | None
    readonly: bool = False
    # False where the framework applies a pending conjugation or negation as it reads.
    literal: bool = True
    # True only if it is literal and row-major, which every framework can hold. It spares a look at the strides.
    plain: bool = False
    # A writable array that is exactly this and is on no loan, if others can import it by themselves, which is faster.
    array: Any = None

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def extent(self) -> tuple[int, int]:
        """The lowest address of the elements, and the one past the highest."""
        low = high = self.ptr
        if 0 in self.shape:
            return low, high
        for length, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                low += (length - 1) * stride
            else:
                high += (length - 1) * stride
        return low, high + self.dtype.itemsize

    def is_dense(self) -> bool:
        """Whether the elements fill one block upward from `ptr`, in some order of the axes."""
        expected = self.dtype.itemsize
        if len(self.shape) == 1:
            return self.strides[0] == expected or self.shape[0] <= 1
        for stride, length in sorted(zip(self.strides, self.shape, strict=True)):
            if length != 1:
                if stride != expected:
                    return False
                expected *= length
        return True

    def is_row_major(self) -> bool:
        expected = row_major_strides(self.shape, self.dtype.itemsize)
        return all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, expected, strict=True))


def repeats_elements(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    """Whether several indices lead to one element, as in a broadcast."""
    return 0 not in shape and any(length > 1 and not stride for length, stride in zip(shape, strides, strict=True))


def row_major_strides(shape: tuple[int, ...], itemsize: int) -> tuple[int, ...]:
    if len(shape) == 1:
        return (itemsize,)
    strides = []
    for length in reversed(shape):
        strides.append(itemsize)
        itemsize *= length or 1
    return tuple(reversed(strides))


@functools.lru_cache(4096)
def in_bytes(shape: tuple[int, ...], steps: tuple[int, ...] | None, itemsize: int) -> tuple[tuple[int, ...], bool]:
    """The byte strides for strides in elements, of which None means row-major, and whether they are. Hot path."""
    row_major = row_major_strides(shape, itemsize)
    strides = tuple([step * itemsize for step in steps]) if steps else row_major
    return strides, strides == row_major


def validated(layout: Layout, protocol: str) -> Layout:
    """`layout`, if it can describe real memory. Whatever an unknown producer says goes through here."""
    fault = _fault(layout)
    if fault:
        raise invalid(protocol, fault)
    return layout


def invalid(protocol: str, fault: str) -> ExchangeError:
    return ExchangeError(f"the producer's {protocol} description is invalid: {fault}")


def gpu_at(address: int) -> int:
    """The GPU of an address that a producer gave. A kernel that met any other would spoil the whole CUDA context."""
    kind, ordinal = runtime.current.driver.locate(address)
    if kind == "pageable":
        raise ExchangeError(f"the producer says that its array is on a GPU, but {address:#x} is not CUDA memory")
    return ordinal


def require_gpu_memory(layout: Layout) -> None:
    low, high = layout.extent()
    if low < high:
        gpu_at(low)
        gpu_at(high - 1)


def _fault(layout: Layout) -> str | None:
    shape, strides = layout.shape, layout.strides
    if len(shape) > MAX_DIMENSIONS:
        return f"it has {len(shape)} dimensions, and the limit is {MAX_DIMENSIONS}"
    if len(strides) != len(shape):
        return f"it has {len(strides)} strides for {len(shape)} dimensions"
    if any(length < 0 for length in shape):
        return f"its shape {shape} has a negative length"
    if math.prod(length or 1 for length in shape) * layout.dtype.itemsize >= _MOST_BYTES:
        return f"the size of its shape {shape} overflows"
    if 0 in shape:
        return None
    if layout.ptr == 0:
        return f"its pointer is null, yet its shape {shape} holds data"
    low, high = layout.extent()
    if low not in ADDRESSES or high not in ADDRESSES or any(abs(stride) >= _MOST_BYTES for stride in strides):
        return f"its pointer {layout.ptr:#x} and strides {strides} reach outside the address space"
    return None
