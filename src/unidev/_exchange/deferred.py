"""Errors that a kernel finds. They are raised when the host next waits anyway."""

from collections.abc import Callable
from typing import Any

from unidev._backends.protocol.backend import BackendDevice
from unidev._backends.protocol.indexing import indexing_of
from unidev._core import runtime
from unidev._exchange.copies import read_now
from unidev._exchange.lending import buffer_of
from unidev._exchange.shortage import with_room

# Each stream has flags of its own, so that none waits for another, until there are this many.
_MOST_APART = 8


class _Check:
    def __init__(self, flag: Any, device: BackendDevice, error: type[Exception], message: str) -> None:
        self.flag, self.device, self.stream, self.kind = flag, device, device.current_stream(), (device, error, message)

    def read(self, operation: Callable[[Any], Any]) -> Any:
        """`operation(flag)` on the current stream."""
        if self.device.current_stream() is self.stream:
            return with_room(operation, self.flag)
        buffer_of(self.flag, self.device, self.stream, is_home=True)
        return read_now(self.flag, self.device, lambda: operation(self.flag))

    def __call__(self) -> None:
        device, error, message = self.kind
        if self.read(lambda flag: flag.item()):
            raise error(f"{message} (in an earlier operation on {device.public}, which the host did not wait for)")


def raise_later_if(flag: Any, device: BackendDevice, error: type[Exception], message: str) -> None:
    """`flag` is a 0-dimensional array that the current stream has just computed, outside any graph capture.

    Flags with one `message` are folded together, so it must not vary.
    """
    pending, check = runtime.current.pending_checks, _Check(flag, device, error, message)
    alike = [other for other in tuple(pending) if type(other) is _Check and other.kind == check.kind]
    earlier = [other for other in alike if other.stream is check.stream] or alike[_MOST_APART:]
    if earlier:
        check.flag = earlier[0].read(lambda other: indexing_of[device.backend].either(device, other, flag))
        try:
            pending.remove(earlier[0])
        except ValueError:  # Another thread has taken it meanwhile.
            check.flag = flag
    pending.append(check)
