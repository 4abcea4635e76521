"""Reads and makes Awkward's arrays, whose buffers are NumPy's on the host and CuPy's on a GPU."""

import contextlib
import importlib
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import awkward as ak

from unidev._core.cuda.streams import Stream
from unidev._core.errors import UnsupportedTypeError
from unidev._core.runtime import report
from unidev._interop.awkward_guard import kept_from_kernels
from unidev._interop.nesting import Nesting, missing_values, namespace_of, not_numbers, records

ARRAY_TYPES = (ak.Array, ak.Record, ak.contents.Content)


def take_apart(array: Any) -> Nesting:
    if isinstance(array, ak.Record):
        raise records("x['name']")
    if ak.backend(array) not in ("cpu", "cuda"):
        raise UnsupportedTypeError(f"this Awkward array's backend is {ak.backend(array)}; use ak.to_backend(x, 'cpu')")
    nesting, node = Nesting(), ak.materialize(array, highlevel=False)
    rows = slice(0, node.length)
    while not (node.is_numpy or node.is_unknown):
        rows, node = _rows_below(node, rows, nesting), node.content
    nesting.values = (node if node.is_numpy else node.to_NumpyArray("float64")).data[rows]
    return nesting


def _rows_below(node: Any, rows: Any, nesting: Nesting) -> Any:
    """Note what a node says of its `rows`, a slice or indices, and return those of its content that they hold.

    It works on the buffers, since Awkward's own operations need a further package on a GPU.
    """
    if node.is_record:
        raise records("x['name']")
    if node.is_union:
        raise not_numbers("a union of types")
    if node.parameter("__array__") in ("string", "bytestring"):
        raise not_numbers("strings")
    if node.is_option and not node.mask_as_bool(valid_when=True)[rows].all():
        raise missing_values("ak.fill_none or ak.drop_none")
    if node.is_indexed:
        nesting.copied, index = True, node.index.data[rows]
        if ((index < 0) | (index >= node.content.length)).any():
            raise ValueError(f"this array's index points outside the {node.content.length} items below it")
        return index.astype("int64")
    if node.is_option:
        return rows
    if node.is_regular and isinstance(rows, slice):
        nesting.levels.append((rows.stop - rows.start, node.size))
        return slice(rows.start * node.size, rows.stop * node.size)
    if node.is_regular:
        nesting.levels.append((len(rows), node.size))
        return (rows[:, None] * node.size + namespace_of(rows).arange(node.size)).reshape(-1)
    if isinstance(node, ak.contents.ListOffsetArray) and isinstance(rows, slice):
        return nesting.add_offsets(node.offsets.data[rows.start : rows.stop + 1], node.content.length)
    return nesting.add_lists(node.starts.data[rows], node.stops.data[rows], node.content.length)


def assemble(values: Any, offsets: Sequence[Any], stream: Stream | None = None) -> Any:
    """An Awkward array on native buffers. On a GPU they are ready for `stream`, and so is the result."""
    node = ak.contents.NumpyArray(kept_from_kernels(values))
    for level in reversed(offsets):
        node = ak.contents.ListOffsetArray(ak.index.Index(level), node)
    array = ak.Array(node)
    if stream is not None and "numba" in sys.modules:
        importlib.import_module("numba.np.arrayobj")  # Awkward uses it for `numpy.asarray` in a kernel, unimported.
        # Asking for the type makes the tables of pointers that a kernel reads. Left to the launch, they would be
        # filled and freed in the order of CuPy's current stream.
        with _working_on(stream):
            array.numba_type  # noqa: B018
    return array


@contextlib.contextmanager
def packed_for_writing(values: Any, stream: Stream | None) -> Iterator[Any]:
    """Row-major `values`, or such a copy that is committed. Awkward would give a kernel a copy, and drop it."""
    if values.flags.c_contiguous:
        yield values
        return
    report("copy", values.nbytes, "a kernel can write an Awkward array's values only if they are packed")
    with _working_on(stream):
        packed = values.copy(order="C")
    yield packed
    with _working_on(stream):
        values[...] = packed


def _working_on(stream: Stream | None) -> Any:
    return contextlib.nullcontext() if stream is None else sys.modules["cupy"].cuda.Stream.from_external(stream)
