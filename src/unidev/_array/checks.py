"""Errors that depend on an array's values. On a GPU they are raised when the host next waits anyway."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from unidev._backends.protocol.indexing import indexing_of
from unidev._core.cuda.streams import is_capturing
from unidev._exchange.deferred import raise_later_if
from unidev._exchange.wrapper import Wrapper


class OwnTrace(NamedTuple):
    """A trace of unidev's own, which makes the checks after each run."""

    # False within a transform that the traced function applies, from which no flag may escape.
    is_innermost: Callable[[], bool]
    # The arguments of each `raise_if`.
    checks: list[tuple[Any, type[Exception], str]]


own_trace: ContextVar[OwnTrace | None] = ContextVar("own_trace", default=None)


def _collected() -> list[tuple[Any, type[Exception], str]] | None:
    trace = own_trace.get()
    return trace.checks if trace is not None and trace.is_innermost() else None


def can_check(array: Wrapper) -> bool:
    """False under a trace that is not unidev's own."""
    return indexing_of[array._device.backend].has_values(array._native) or _collected() is not None


def raise_if(flag: Wrapper, error: type[Exception], message: str) -> None:
    """Raises if a 0-dimensional array is true. Flags with one `message` are folded together, so it must not vary.

    Under a trace or a graph capture, nothing has been computed that could be checked.
    """
    device = flag._device
    if not indexing_of[device.backend].has_values(flag._native):
        if (found := _collected()) is not None:
            found.append((flag, error, message))
        return
    if is_capturing(device.current_stream()):
        return
    if device.ordinal is not None:
        raise_later_if(flag._native, device, error, message)
    elif flag._native:
        raise error(message)
