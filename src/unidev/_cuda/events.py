"""A pool of events for each GPU. It takes no lock, because finalizers use it."""

from collections import defaultdict
from typing import Any

from unidev._cuda.driver import driver

_idle: defaultdict[int, list[Any]] = defaultdict(list)


def take_event(ordinal: int) -> Any:
    try:
        return _idle[ordinal].pop()
    except IndexError:
        return driver().create_event(ordinal)


def return_event(event: Any, ordinal: int) -> None:
    """A wait that is already queued keeps its meaning when the event is recorded again."""
    _idle[ordinal].append(event)
