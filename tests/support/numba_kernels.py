"""Kernels for tests. It needs numba-cuda, so import it inside a test marked `gpu`."""

from numba import cuda
from numba.cuda import config

config.CUDA_LOW_OCCUPANCY_WARNINGS = False


@cuda.jit
def sum_positive(values, total):
    at = cuda.grid(1)
    if at < values.size and values[at] > 0:
        cuda.atomic.add(total, 0, values[at])


@cuda.jit
def copy(source, destination):
    at = cuda.grid(1)
    if at < source.size:
        destination[at] = source[at]


@cuda.jit
def copy_2d(source, destination):
    row, column = cuda.grid(2)
    if row < source.shape[0] and column < source.shape[1]:
        destination[row, column] = source[row, column]


@cuda.jit
def copy_pair(pair):
    at = cuda.grid(1)
    if at < pair[0].size:
        pair[1][at] = pair[0][at]


@cuda.jit
def fill(destination, value):
    at = cuda.grid(1)
    if at < destination.size:
        destination[at] = value


def sum_lists(lists, totals):
    """Not compiled yet: the tests give it a signature."""
    at = cuda.grid(1)
    if at < len(lists):
        total = 0
        for inner in range(len(lists[at])):
            for item in range(len(lists[at][inner])):
                total += lists[at][inner][item]
        totals[at] = total


def on(stream):
    """A CuPy stream as Numba's."""
    return cuda.external_stream(stream.ptr)
