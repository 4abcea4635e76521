"""Indexing and assignment act in program order across streams."""

import numpy as np
import pytest

import unidev as ud
from tests.support.arrays import make, read

pytestmark = pytest.mark.gpu
SIZE = 1024


@pytest.mark.parametrize("device", ["cupy:cuda:0", "torch:cuda:0"])
@pytest.mark.parametrize("use", ["element", "picks", "reversed", "overwrite"])
def test_a_write_on_one_stream_precedes_a_use_on_another(device, use):
    from tests.support.races import Lane, outcomes

    writer, user = Lane(device), Lane(device)
    picks = make([3], device)

    def attempt(wrap):
        native = make(np.zeros(SIZE, np.float32), device)
        x = wrap(native)
        with writer.current():
            writer.stall()
            x[1:] += 1
        with user.current():
            if use == "overwrite":
                x[3:4] = 5
                writer.stream.synchronize()
                return float(read(native)[3]) == 5
            if use == "reversed":
                return float(((x[::-1] if wrap is ud.asarray else x[3:]) * 1)[0]) == 1
            return float(x[3] if use == "element" else x[picks][0]) == 1

    assert all(outcomes(lambda: attempt(ud.asarray)))
    assert not any(outcomes(lambda: attempt(lambda native: native)))


@pytest.mark.parametrize("device", ["jax:cuda:0", "torch:cuda:0"])
def test_assigning_a_scalar_does_not_wait_for_a_busy_stream(device):
    from tests.support.races import Lane, outcomes

    lane = Lane(device)

    def attempt():
        with lane.current():
            x = ud.asarray(make(np.arange(SIZE, dtype=np.float32), device))
            lane.stall(200)
            x[x > 5] = 0
            x[::-2] = 1
            x[0] = x[1]
            return lane.busy

    assert all(outcomes(attempt, tries=2))
