"""Buffer records for owners that take no attribute of their own."""

import weakref

from unidev._cuda.streams import Stream
from unidev._memory.record import Record


class _Anchor(weakref.ref[object]):
    __slots__ = ("key", "record")
    key: int
    record: Record


_anchors: dict[int, _Anchor] = {}
_by_owner: weakref.WeakValueDictionary[int, Record] = weakref.WeakValueDictionary()


def _forget(anchor: _Anchor, anchors: dict[int, _Anchor] = _anchors) -> None:
    # `anchors` is bound here because module globals are gone when the interpreter exits.
    anchors.pop(anchor.key, None)


def find_anchored(anchor: object, owner: object = None) -> Record | None:
    entry = _anchors.get(id(anchor))
    if entry is not None:
        return entry.record
    return None if owner is None or id(owner) not in _by_owner else anchored(anchor, None, owner)


def anchored(anchor: object, home: Stream | None, owner: object = None) -> Record:
    """The record that lives as long as `anchor`, made with `home` if there is none. Hot path.

    An `owner` that takes no weak reference may stand behind several anchors; they then get one record.
    """
    key = id(anchor)
    entry = _anchors.get(key)
    if entry is None:
        entry = _Anchor(anchor, _forget)
        entry.key = key
        entry.record = Record(home) if owner is None else _by_owner.setdefault(id(owner), Record(home))
        entry = _anchors.setdefault(key, entry)
    return entry.record
