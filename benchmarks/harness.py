"""Times unidev and a peer in the same run, and prints the result."""

import functools
import gc
import importlib.util
import os
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
os.environ.setdefault("SCIPY_ARRAY_API", "1")


@dataclass
class Row:
    """Seconds for unidev and for its peer. The target is an upper limit on their ratio, if there is one."""

    what: str
    ours: float
    peer_name: str
    peer: float
    at_most: float | None = None

    @property
    def ratio(self) -> float:
        return self.ours / self.peer

    @property
    def missed(self) -> bool:
        return self.at_most is not None and self.ratio > self.at_most


@functools.cache
def has_gpu() -> bool:
    import jax
    import torch

    return bool(importlib.util.find_spec("cupy") and torch.cuda.is_available() and jax.default_backend() == "gpu")


def drain() -> None:
    """Wait for everything queued on the GPU."""
    if has_gpu():
        import torch

        torch.cuda.synchronize()


def best_of(batches: Iterable[Callable[[], float]], repeats: int) -> list[float]:
    """The least result of each batch. They take turns, so that a slow spell of the machine hits them alike."""
    batches = list(batches)
    gc.collect()
    rounds = [[batch() for batch in batches] for _ in range(1 + repeats)]
    return [min(results) for results in zip(*rounds[1:], strict=True)]


def compare(*calls: Callable[[], object], number: int = 1000, repeats: int = 7) -> list[float]:
    """Seconds for one call of each callable, in the best of `repeats` batches of `number`, queued GPU work included."""

    def batch(call: Callable[[], object]) -> float:
        drain()
        start = time.perf_counter()
        for _ in range(number):
            call()
        drain()
        return (time.perf_counter() - start) / number

    return best_of((functools.partial(batch, call) for call in calls), repeats)


def duration(seconds: float) -> str:
    scale, unit = (1e6, "µs") if seconds < 1e-3 else (1e3, "ms")
    return f"{seconds * scale:.{2 if seconds * scale < 10 else 1}f} {unit}"


def print_table(rows: Iterable[Row]) -> list[Row]:
    """Prints each row as it is measured, in Markdown."""
    print("| what | unidev | peer | its time | ratio | target |\n|---|--:|---|--:|--:|---|", flush=True)
    printed = []
    for row in rows:
        target = "" if row.at_most is None else f"≤ {row.at_most:.3g}" + (", **missed**" if row.missed else "")
        cells = row.what, duration(row.ours), row.peer_name, duration(row.peer), f"{row.ratio:.3g}", target
        print(f"| {' | '.join(cells)} |", flush=True)
        printed.append(row)
    return printed
