"""Deleting a JAX array under a view would end the process, so each case is a program of its own."""

import pytest

from tests.support.arrays import param
from tests.support.programs import output_of

PROGRAM = """
import gc, sys
import jax, numpy as np, torch
import unidev as ud

kind = sys.argv[1].partition(":")[2]

def fresh(value):
    return jax.device_put(np.zeros(4096, np.float32), jax.devices(kind)[0]) + value

def check(view, value):
    gc.collect()
    others = jax.block_until_ready([fresh(-1) for _ in range(8)])
    assert view.eq(value).all()

for with_alias in (False, True):
    x = fresh(1)
    view = ud.to(x, "torch", copy=False)
    if with_alias:
        jax.device_put(x, x.device).delete()
    x.delete()
    assert x.is_deleted()
    del x
    check(view, 1)

# unidev itself deletes a share before a write, and the arrays at its address if the share was lost.
state = ud.asarray(torch.ones(4096, device=kind))
exported = torch.from_dlpack(ud.to(state, "jax", copy=False))
state += 1
check(exported, 2)

state = ud.asarray(ud.to(ud.asarray(fresh(1)) + 1, "torch"))
alias = jax.device_put(ud.to(state, "jax", copy=False), jax.devices(kind)[0])
state += 1
check(state.native, 3)
del state, exported, view, alias
ud.asarray(fresh(0)).synchronize()
print("done")
"""


@pytest.mark.parametrize("device", [param("jax:cpu"), param("jax:cuda")])
def test_a_view_outlives_the_deletion_of_its_array(device):
    assert output_of(PROGRAM, device) == "done\n"


def test_a_view_of_a_shard_outlives_the_deletion_of_the_whole():
    program = """
        import jax, unidev as ud

        mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], "rows")
        x = jax.device_put(jax.numpy.arange(4), jax.NamedSharding(mesh, jax.P("rows")))
        view = ud.to(x.addressable_shards[1].data, "torch", copy=False)
        x.delete()
        del x
        print(view.tolist())
    """
    assert output_of(program) == "[2, 3]\n"
