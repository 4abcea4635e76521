"""Indexing and assignment. Both keep the indexed array's backend."""

from typing import Any

from unidev._array import dispatch, handover
from unidev._array.array import UniArray
from unidev._array.operands import is_scalar
from unidev._backends.base import Place


def _split(key: Any, place: Place) -> tuple[tuple[Any, ...], list[int], list[Any]]:
    """The key as a tuple, and the positions and values of its arrays, which may come from the host."""
    key = key if isinstance(key, tuple) else (key,)
    positions = [at for at, part in enumerate(key) if not (part is None or part is ... or _is_plain(part))]
    return key, positions, [handover.asarray(key[at], device=place.device) for at in positions]


def _is_plain(part: Any) -> bool:
    return isinstance(part, slice) or is_scalar(part)


def _joined(key: tuple[Any, ...], positions: list[int], natives: tuple[Any, ...]) -> tuple[Any, ...]:
    replacements = dict(zip(positions, natives, strict=True))
    return tuple(replacements.get(at, part) for at, part in enumerate(key))


def get_item(array: UniArray, key: Any) -> UniArray:
    key, positions, indices = _split(key, array._place)

    def index(place: Place, native: Any, *natives: Any) -> Any:
        return place.ops["getitem"](native, _joined(key, positions, natives))

    return dispatch.run(index, (array, *indices), at=array._place, views=True)  # type: ignore[no-any-return]


def set_item(array: UniArray, key: Any, value: Any) -> None:
    key, positions, indices = _split(key, array._place)
    if isinstance(value, list | tuple):
        value = handover.asarray(value, dtype=array.dtype, device=array.device)

    def assign(place: Place, native: Any, value: Any, *natives: Any) -> Any:
        return place.ops["setitem"](native, _joined(key, positions, natives), value)

    dispatch.write(array, (value, *indices), assign, assign)
