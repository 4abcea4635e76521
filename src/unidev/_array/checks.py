"""Errors that depend on an array's values. On a GPU they are raised when the host next waits anyway."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

from unidev._array import dispatch
from unidev._backends.protocol.indexing import indexing_of
from unidev._core import runtime
from unidev._core.cuda.streams import is_capturing
from unidev._exchange.wrapper import Wrapper

# Each stream has flags of its own, so that none waits for another, until there are this many.
_MOST_APART = 8


class OwnTrace(NamedTuple):
    """A trace of unidev's own, which makes the checks after each run."""

    # False within a transform that the traced function applies, from which no flag may escape.
    is_innermost: Callable[[], bool]
    # The arguments of each `raise_if`.
    checks: list[tuple[Any, type[Exception], str]]


own_trace: ContextVar[OwnTrace | None] = ContextVar("own_trace", default=None)


class _Check:
    def __init__(self, flag: Wrapper, kind: tuple[Any, type[Exception], str]) -> None:
        self.flag, self.kind, self.stream = flag, kind, flag._device.current_stream()

    def __call__(self) -> None:
        device, error, message = self.kind
        if dispatch.run(lambda device, native: bool(native), (self.flag,)):
            raise error(f"{message} (in an earlier operation on {device.public}, which the host did not wait for)")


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
    if device.ordinal is None:
        if flag._native:
            raise error(message)
        return
    pending, check = runtime.current.pending_checks, _Check(flag, (device, error, message))
    alike = [other for other in tuple(pending) if type(other) is _Check and other.kind == check.kind]
    earlier = [other for other in alike if other.stream is check.stream] or alike[_MOST_APART:]
    if earlier:
        check.flag = dispatch.call("logical_or", (earlier[0].flag, flag))
        try:
            pending.remove(earlier[0])
        except ValueError:  # Another thread has taken it meanwhile.
            check.flag = flag
    pending.append(check)
