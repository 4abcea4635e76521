"""Under `make_fx` and `torch.jit.trace`, a tensor cannot leave torch: the graph would hold the example's result."""

import warnings
from concurrent.futures import ThreadPoolExecutor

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


def test_a_compiled_body_may_hand_over_what_it_closes_over():
    weight = torch.tensor([2.0, 10.0])
    scaled = ud.runs_on("jax")(lambda x: x * ud.to(weight, "jax"))
    with warnings.catch_warnings(action="ignore"):
        assert torch.compile(lambda x: scaled(x) + 1, backend="aot_eager")(torch.ones(2)).tolist() == [3, 11]


def test_an_export_lets_other_tensors_leave_on_any_thread():
    weight = torch.tensor([2.0, 10.0])

    class Scaled(torch.nn.Module):
        def forward(self, x):
            with ThreadPoolExecutor(1) as pool:
                return x * float(ud.to(weight, "numpy")[0] + pool.submit(ud.to, weight, "numpy").result()[1])

    with warnings.catch_warnings(action="ignore"):
        exported = torch.export.export(Scaled(), (torch.zeros(2),), strict=False).module()
    assert exported(torch.ones(2)).tolist() == [12, 12]
