"""Each private entry point that a backend uses for speed has a public route behind it, which must work too."""

import gc
import importlib
import itertools

import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import GPU_NAMES, HOST_NAMES, assert_same, backend_of, has_gpu, make, param, pointer
from unidev._backends.numpy.memory import aligned_copy


@pytest.fixture(autouse=True)
def taken(monkeypatch):
    """Puts every public route in place. Gives the names of those that have run."""
    from unidev._backends.jax import capsules as jax_capsules
    from unidev._backends.jax import memory as jax_memory
    from unidev._backends.jax import shares
    from unidev._backends.numpy import memory as numpy_memory
    from unidev._backends.torch import memory as torch_memory
    from unidev._backends.torch import streams as torch_streams
    from unidev._core import addresses, dlpack

    names = set()

    def use(name, module, attribute, route):
        monkeypatch.setattr(module, attribute, lambda *args: (names.add(name), route(*args))[1])

    if has_gpu():
        cupy_memory = importlib.import_module("unidev._backends.cupy.memory")
        use("into cupy", cupy_memory, "_array_on", importlib.import_module("cupy").ndarray)
        monkeypatch.setattr(cupy_memory.arenas, "_CHUNK_FIELD", None)
    for module in (jax_capsules, jax_memory, shares):
        use("collect", module, "drop_references", lambda: gc.collect(0))
    use("capsule", dlpack, "_tensor_in", dlpack._tensor_by_call)
    use("from numpy", numpy_memory, "pointer_of", addresses._pointer_from_interface)
    use("into torch", torch_memory, "_import_capsule", torch.from_dlpack)
    use("torch's stream", torch_streams, "_stream_handle", torch_streams._public_stream_handle)
    use("into jax", jax_capsules, "_import_capsule", jax_capsules._public_import)
    use("from jax", jax_capsules, "export", jax_capsules._public_export)
    return names


# torch to NumPy takes no private route. The dtype keeps the others off the frameworks' own ways to and from NumPy.
@pytest.mark.parametrize(
    ("source", "target"),
    [
        param(*pair)
        for names in (HOST_NAMES, GPU_NAMES)
        for pair in itertools.permutations(names, 2)
        if pair != ("torch:cpu", "numpy")
    ],
)
def test_memory_is_shared(taken, source, target):
    values = np.arange(32).astype("bfloat16").reshape(2, 16)
    x = aligned_copy(values, values.dtype) if source == "numpy" else make(values, source)
    view = ud.to(x, target, copy=False)
    assert_same(view, values)
    assert pointer(view) == pointer(x)
    expected = {f"from {backend_of(source)}", f"into {backend_of(target)}"} - {"from torch", "from cupy", "into numpy"}
    assert expected
    assert expected <= taken


@pytest.mark.parametrize(("source", "target"), [param(*pair) for pair in itertools.permutations(GPU_NAMES, 2)])
def test_hand_overs_are_ordered(source, target):
    from tests.core import test_races
    from tests.support import races

    test_races.test_read_after_write_on_a_side_stream_that_was_left(races, source, target)
