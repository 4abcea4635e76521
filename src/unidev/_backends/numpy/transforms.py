"""NumPy's part in `runs_on`. It has neither streams nor transforms."""

from collections.abc import Callable
from typing import Any

import numpy as np

from unidev._backends.protocol.transforms import Identity, Transforms, checksum
from unidev._core.cuda.graphs import NotCapturableError

_MOST_WATCHED_BYTES = 2**20


class NumPyTransforms(Transforms):
    def fingerprint(self, native: Any) -> Any:
        if native.dtype.hasobject or (isinstance(native, np.memmap) and not native.flags.writeable):
            return Identity(native)
        return checksum(np, np.asarray(native))

    def baked_in(self, native: Any) -> Callable[[Any], object] | None:
        """A kernel takes a number on the host by value."""
        if isinstance(native, np.memmap) and not native.flags.writeable:
            return None
        if native.nbytes > _MOST_WATCHED_BYTES:
            raise NotCapturableError(
                "it closes over a NumPy array of more than 1 MiB, which is too slow to compare on each call; "
                "let it close over only what it uses"
            )
        return np.ndarray.tobytes

    def owns_memory(self, native: Any) -> bool:
        return bool(native.flags.owndata and native.flags.writeable)


TRANSFORMS = NumPyTransforms()
