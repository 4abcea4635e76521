"""Keeps Numba kernels from writing to the values of an Awkward array that unidev has lent read-only."""

import importlib
import weakref
from collections.abc import Iterator
from typing import Any

from unidev._core import hooks
from unidev._exchange.copies import snapshot
from unidev._exchange.foreign import admit
from unidev._exchange.handover import report_copy
from unidev._exchange.lending import is_readonly

_FEATURE = "sharing read-only values with Awkward"
_VIEWS = "awkward._connect.numba.arrayview"
# By id: the arrays of which read-only values are views. Awkward's slices are views of them too.
_lent: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_is_off = False


def kept_from_kernels(values: Any) -> Any:
    """`values`, of NumPy or CuPy, for an Awkward array whose kernels may write only what is writable."""
    native, device = admit(values)
    if not is_readonly(native, device):
        return values
    if _is_off:
        hooks.warn_if_disabled(_FEATURE)
        report_copy(native, device, "a kernel could write to these read-only values of an Awkward array")
        return snapshot(native, device, native.dtype)
    root = _root_of(values)
    _lent[id(root)] = root
    return values


def _root_of(native: Any) -> Any:
    while isinstance(getattr(native, "base", None), type(native)):
        native = native.base
    return native


def _which_are_lent(node: Any) -> Iterator[bool]:
    """For each array of values in a layout, depth first."""
    if node.is_numpy or node.is_unknown:
        yield node.is_numpy and id(_root_of(node.data)) in _lent and is_readonly(*admit(node.data))
        return
    for content in node.contents if node.is_record or node.is_union else [node.content]:
        yield from _which_are_lent(content)


def _give_read_only_types() -> None:
    from unidev._interop.numba import lists

    lists.teach_numba()
    views = importlib.import_module(_VIEWS)
    of_array, of_record = views.ArrayView.fromarray, views.RecordView.fromrecord
    to_layout = importlib.import_module("awkward").to_layout

    def mark(view: Any, layout: Any) -> None:
        if _lent and any(readonly := list(_which_are_lent(layout))):
            view.type = lists.marked(view.type, iter(readonly))

    def fromarray(array: Any) -> Any:
        view = of_array(array)
        mark(view, to_layout(array))
        return view

    def fromrecord(record: Any) -> Any:
        view = of_record(record)
        mark(view.arrayview, to_layout(record).array)
        return view

    views.ArrayView.fromarray, views.RecordView.fromrecord = staticmethod(fromarray), staticmethod(fromrecord)


def _turn_off() -> None:
    global _is_off
    _is_off = True
    if _lent:
        hooks.warn_if_disabled(_FEATURE)


hooks.after_import(_VIEWS, _FEATURE, _give_read_only_types, _turn_off)
