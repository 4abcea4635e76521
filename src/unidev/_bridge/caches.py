"""The functions under `functools.lru_cache` that would carry values from one run of a module to the next."""

import functools
import gc
import sys
import weakref
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from unidev._bridge.closures import objects_under

_Result = TypeVar("_Result")


@functools.lru_cache(1)
def _all_caches(_modules_imported: int) -> weakref.WeakSet[Any]:
    """Only the collector finds them all, and it is too slow to ask on every call."""
    kind = type(_all_caches)
    return weakref.WeakSet(each for each in gc.get_referrers(kind) if type(each) is kind)


def _calls() -> dict[Any, tuple[int, int]]:
    return {cache: cache.cache_info()[:2] for cache in _all_caches(len(sys.modules)) if cache is not _all_caches}


def _can_read(cache: Any, owners: Collection[int]) -> bool:
    """Whether the function, or the arguments that it remembers, lead to one of these objects."""
    tables = [each for each in gc.get_referents(cache) if type(each) is dict and each is not vars(cache)]
    roots = {"function": cache.__wrapped__, "arguments": list(tables[-1])}  # Any earlier dict is a result.
    return any(id(item) in owners for _, item in objects_under(roots))


class Caches:
    """Those that a module uses, and that can read it. Others, such as a table for each length, are left alone."""

    def __init__(self) -> None:
        self._found: list[Any] = []
        _all_caches.cache_clear()  # The module may have brought new ones.

    def learn(self, run: Callable[[], _Result], owners: Collection[Any]) -> _Result:
        """Calls `run` until it shows no more of them, since a remembered result hides the calls behind it."""
        while True:
            before, count = _calls(), len(self._found)
            try:
                result = run()
            finally:
                used = [cache for cache, calls in _calls().items() if calls != before.get(cache, (0, 0))]
                ids = set(map(id, owners))
                self._found += [cache for cache in used if cache not in self._found and _can_read(cache, ids)]
                self.clear()
            if len(self._found) == count:
                return result

    def clear(self) -> None:
        for cache in self._found:
            cache.cache_clear()
