"""Making and checking `UniArray`s."""

import unidev as ud
from tests.support.arrays import GPU_NAMES, HOST_NAMES, assert_same, make, param

# Two devices whose memories mix, and a GPU device with a host one.
PAIRS = [param(a, b) for names in (HOST_NAMES, GPU_NAMES) for a in names for b in names]
GPU_AND_HOST = [param(a, b) for a in GPU_NAMES for b in HOST_NAMES]


def wrapped(values, device, dtype=None):
    return ud.asarray(make(values, device, dtype))


def check(array, expected, device):
    assert type(array) is ud.UniArray
    assert array.device == device
    assert_same(array.native, expected)
