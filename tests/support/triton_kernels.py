"""Kernels for tests. It needs Triton, so import it inside a test marked `gpu`."""

import triton
import triton.language as tl


@triton.jit
def add_doubled(source, destination, size, block: tl.constexpr):
    at = tl.program_id(0) * block + tl.arange(0, block)
    inside = at < size
    tl.store(destination + at, tl.load(destination + at, inside) + 2 * tl.load(source + at, inside), inside)
