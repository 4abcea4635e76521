"""Copies many small arrays with one kernel. CuPy has no call for that, and a launch takes longer than such a copy."""

import functools
from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np

from unidev._core.dtypes import DType

_MOST_BYTES = 2**20
# A kernel's parameters can take 4 KiB.
_JOBS = 128
_TABLE = np.dtype([("jobs", np.uint64, (_JOBS, 3))])
_BLOCKS_FOR_EACH, _THREADS = 32, 256
_SOURCE = f"""
struct Job {{ char* to; const char* from; unsigned long long bytes; }};
struct Table {{ Job jobs[{_JOBS}]; }};
extern "C" __global__ void unidev_copy_many(const Table table) {{
    const Job job = table.jobs[blockIdx.y];
    for (unsigned at = blockIdx.x * blockDim.x + threadIdx.x; at < job.bytes; at += gridDim.x * blockDim.x)
        job.to[at] = job.from[at];
}}
"""


@functools.cache
def _kernel() -> Any:
    return cupy.RawKernel(_SOURCE, "unidev_copy_many")


def can_join(array: Any, dtype: DType) -> bool:
    return bool(array.dtype == dtype and array.flags.c_contiguous and 0 < array.nbytes <= _MOST_BYTES)


def copy_together(arrays: Sequence[Any]) -> list[Any]:
    """Each copy has an allocation of its own, so that none keeps the others' memory."""
    copies = [cupy.ndarray(array.shape, array.dtype) for array in arrays]
    jobs = [(copy.data.ptr, array.data.ptr, array.nbytes) for copy, array in zip(copies, arrays, strict=True)]
    for start in range(0, len(jobs), _JOBS):
        table, part = np.zeros(1, _TABLE), jobs[start : start + _JOBS]
        table["jobs"][0, : len(part)] = part
        _kernel()((_BLOCKS_FOR_EACH, len(part)), (_THREADS,), (table,))
    return copies
