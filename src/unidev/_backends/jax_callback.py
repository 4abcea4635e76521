"""The one place that uses `jax.experimental.buffer_callback`."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback


def compute_stream_handle(device: Any) -> int:
    """The stream on which XLA runs every computation of a GPU. Only a callback is told it."""
    handle: Future[int] = Future()

    def ask() -> None:
        callback = buffer_callback(
            lambda context, out: handle.set_result(context.stream), jax.ShapeDtypeStruct((1,), np.float32)
        )
        with jax.default_device(device), jax.disable_jit(False):
            result = jax.jit(callback)()
        if not handle.done():
            result.block_until_ready()

    # A new thread is under none of the caller's traces.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(ask).result()
    return handle.result()
