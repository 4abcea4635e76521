"""Reads and makes Awkward's arrays, whose buffers are NumPy's on the host and CuPy's on a GPU."""

import sys
from collections.abc import Sequence
from typing import Any

import awkward as ak

from unidev._cuda.streams import Stream
from unidev._errors import UnsupportedTypeError
from unidev._integrations.nesting import Nesting, missing_values, not_numbers, records

ARRAY_TYPES = (ak.Array, ak.Record, ak.contents.Content)


def take_apart(array: Any) -> Nesting:
    if isinstance(array, ak.Record):
        raise records("x['name']")
    if ak.backend(array) not in ("cpu", "cuda"):
        raise UnsupportedTypeError(f"this Awkward array's backend is {ak.backend(array)}; use ak.to_backend(x, 'cpu')")
    nesting, node = Nesting(), ak.materialize(array, highlevel=False)
    while nesting.values is None:
        node = _descend(node, nesting)
    return nesting


def _descend(node: Any, nesting: Nesting) -> Any:
    """Note what a node of a layout says, and return the node within."""
    if node.is_record:
        raise records("x['name']")
    if node.is_union:
        raise not_numbers("a union of types")
    if node.parameter("__array__") in ("string", "bytestring"):
        raise not_numbers("strings")
    if node.is_option and not node.mask_as_bool(valid_when=True).all():
        raise missing_values("ak.fill_none or ak.drop_none")
    if node.is_indexed:
        nesting.copied = True
        return node.project()
    if node.is_option:
        return node.content[: node.length]
    if node.is_regular:
        nesting.levels.append((node.length, node.size))
        return node.content[: node.length * node.size]
    if isinstance(node, ak.contents.ListArray):
        # Fancy indexing leaves starts and stops in any order.
        nesting.copied |= not (node.starts.data[1:] == node.stops.data[: node.length][:-1]).all()
        return node.to_ListOffsetArray64(False)
    if node.is_list:
        return node.content[nesting.add_offsets(node.offsets.data, node.content.length)]
    if node.is_unknown:
        return node.to_NumpyArray("float64")
    nesting.values = node.data
    return None


def assemble(values: Any, offsets: Sequence[Any], stream: Stream | None = None) -> Any:
    """An Awkward array on native buffers. On a GPU they are ready for `stream`, and so is the result."""
    node = ak.contents.NumpyArray(values)
    for level in reversed(offsets):
        node = ak.contents.ListOffsetArray(ak.index.Index(level), node)
    array = ak.Array(node)
    if stream is not None and "numba" in sys.modules:
        # Asking for the type makes the tables of pointers that a kernel reads. Left to the launch, they would be
        # filled and freed in the order of CuPy's current stream.
        with sys.modules["cupy"].cuda.Stream.from_external(stream):
            array.numba_type  # noqa: B018
    return array
