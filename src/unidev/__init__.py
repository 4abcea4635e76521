"""Share arrays between NumPy, CuPy, JAX and PyTorch: without copies, correctly ordered, under one Array API."""

import unidev.fft
import unidev.linalg
import unidev.special
from unidev import _checking  # noqa: F401
from unidev._array.array import UniArray
from unidev._array.handover import asarray, explain, from_dlpack, to, to_device
from unidev._borrow import borrow
from unidev._bridge import *  # noqa: F403
from unidev._cuda.pinned import pinned_pool
from unidev._cuda.streams import Stream
from unidev._device import Device
from unidev._exchange.trace import *  # noqa: F403
from unidev._functions import *  # noqa: F403
from unidev._integrations import jax_pytree as _jax_pytree  # noqa: F401
from unidev._integrations import torch_compile as _torch_compile  # noqa: F401
from unidev._integrations.dask import *  # noqa: F403
from unidev._integrations.kernels import *  # noqa: F403
from unidev._namespace import *  # noqa: F403
from unidev._ragged import *  # noqa: F403
from unidev._version import __version__

__all__ = [
    "Device",
    "Stream",
    "UniArray",
    "__version__",
    "asarray",
    "borrow",
    "explain",
    "from_dlpack",
    "pinned_pool",
    "to",
    "to_device",
]
