"""Under `make_fx` and `torch.jit.trace`, a tensor cannot leave torch: the graph would hold the example's result."""

import warnings

import numpy as np
import pytest
import torch

import unidev as ud


@pytest.fixture(params=["make_fx", "jit.trace"])
def record(request):
    from torch.fx.experimental.proxy_tensor import make_fx

    def recorded(function):
        example = torch.zeros(2)
        with warnings.catch_warnings(action="ignore"):
            return make_fx(function)(example) if request.param == "make_fx" else torch.jit.trace(function, example)

    return recorded


def _borrowed(x):
    with ud.borrow(x, "numpy") as view:
        return view.copy()


WAYS_OUT = {
    "numpy": lambda x: ud.to(x, "numpy"),
    "jax": lambda x: ud.to(x, "jax"),
    "cast": lambda x: ud.to(x, "numpy", dtype="float64"),
    "tree": lambda x: ud.to([x, x + 1], "jax")[0],
    "borrow": _borrowed,
    "to_device": lambda x: ud.asarray(x).to_device("numpy"),
    "np.asarray": lambda x: np.asarray(ud.asarray(x)),
    "dlpack": lambda x: np.from_dlpack(ud.asarray(x)),
}
WAYS_WITHIN = {
    "to": lambda x: ud.to(x, "torch"),
    "cast": lambda x: ud.to(x, "torch", dtype="float64"),
    "tree": lambda x: ud.to([x, x + 1], "torch", copy=True)[0],
    "mixed": lambda x: (ud.asarray(x) * np.ones(2, "f")).native,
}


@pytest.mark.parametrize("way", WAYS_OUT)
def test_leaving_torch_is_refused(record, way):
    with pytest.raises(RuntimeError, match="would miss"):
        record(lambda x: ud.to(WAYS_OUT[way](x) * 2, "torch"))


@pytest.mark.parametrize("way", WAYS_WITHIN)
def test_what_stays_in_torch_is_recorded(record, way):
    assert record(lambda x: WAYS_WITHIN[way](x) * 2)(torch.tensor([2.0, 3.0])).tolist() == [4, 6]
