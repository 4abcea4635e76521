"""torch's and CuPy's functions that write to an argument although their names do not say so."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import unidev as ud
from tests.support.arrays import assert_same, make, param, read
from tests.support.wrapped import check, wrapped

functional = torch.nn.functional
VALUES = np.arange(1, 17, dtype=np.float32)
on_torch = pytest.mark.parametrize("place", [param("torch:cpu"), param("torch:cuda:0")])


def batch(place):
    return make(np.arange(96).reshape(2, 16, 3), place, np.float32)


def ones(place):
    return make(np.ones(16), place, np.float32)


def in_inference_mode(x, place):
    with torch.inference_mode():
        functional.batch_norm(batch(place), x, ones(place), training=True)


TORCH_WRITES = {
    "batch_norm": lambda x, place: functional.batch_norm(batch(place), x, ones(place), training=True),
    "inference mode": in_inference_mode,
    "variance": lambda x, place: functional.batch_norm(batch(place), ones(place), running_var=x, training=True),
    "instance_norm": lambda x, place: functional.instance_norm(batch(place), x, ones(place)),
    "native": lambda x, place: torch.native_batch_norm(batch(place), None, None, x, ones(place), True, 0.1, 1e-5),
    "update_stats": lambda x, place: torch.batch_norm_update_stats(batch(place), x, ones(place), 0.1),
    "max_norm": lambda x, place: functional.embedding(make([3], place), x[:, None], max_norm=0.5),
    "noise": lambda x, place: torch.ops.aten.rrelu_with_noise(-ones(place), x, 0.5, 0.5, True),
    "second list": lambda x, place: torch._amp_foreach_non_finite_check_and_unscale_(
        [ones(place) / 0], x[5:6], ones(place)[:1]
    ),
    "positional inplace": lambda x, place: functional.threshold(x, 4, 0, True),
    "initialiser": lambda x, place: torch.nn.init.constant_(x, 3),
}


@on_torch
@pytest.mark.parametrize("name", TORCH_WRITES)
def test_a_write_to_memory_that_must_not_change_is_refused(place, name):
    original = make(VALUES, place.replace("torch", "jax"))
    frozen = VALUES.copy()
    frozen.flags.writeable = False
    arrays = [ud.asarray(original), ud.asarray(original).to_device("torch"), wrapped(VALUES[::-1], place)[::-1]]
    for x in arrays + [ud.asarray(frozen)] * (place == "torch:cpu"):
        if name == "second list" and x is arrays[2]:
            continue  # One element has no direction, so it can be written.
        with pytest.raises(ud.ReadOnlyError, match="borrow"):
            TORCH_WRITES[name](x, place)
        assert_same(x.native, VALUES)
    assert_same(original, VALUES)


@on_torch
@pytest.mark.parametrize("name", TORCH_WRITES)
def test_a_write_to_memory_that_jax_shares_ends_the_share(place, name):
    expected = make(VALUES, place)
    TORCH_WRITES[name](expected, place)
    assert not np.array_equal(read(expected), VALUES)
    x = wrapped(VALUES, place)
    in_jax = x.to_device("jax")
    assert in_jax.ptr == x.ptr
    TORCH_WRITES[name](x, place)
    check(x, read(expected), place)
    assert_same(in_jax.native, VALUES)


@on_torch
@pytest.mark.parametrize("mode", ["plain", "inference"])
def test_a_function_that_only_reads_shares(place, mode):
    x, mutable = wrapped(VALUES, place.replace("torch", "jax")), wrapped(VALUES, place)
    share = ud.to(mutable, "jax", copy=False)
    with ud.trace() as trace, torch.inference_mode() if mode == "inference" else contextlib.nullcontext():
        result = functional.batch_norm(batch(place), x, mutable, weight=x)
        functional.batch_norm(batch(place), None, None, weight=x, bias=mutable, training=True)
    assert not [event for event in trace.events if event.kind == "copy"]
    assert not share.is_deleted()
    native = make(VALUES, place)
    assert_same(result, read(functional.batch_norm(batch(place), native, native, weight=native)))


@on_torch
def test_a_result_is_no_view_of_memory_that_must_not_change(place):
    original = make(VALUES, place.replace("torch", "jax"))
    x = ud.asarray(original)
    for result in (torch.flatten(x), functional.dropout(x, training=False), *torch.split(x, 8)):
        result.zero_()
    assert_same(original, VALUES)


@on_torch
def test_gradients_flow_through_a_watched_call(place):
    weights = ones(place).requires_grad_()
    torch.dot(weights, wrapped(VALUES, place.replace("torch", "jax"))).backward()
    assert_same(weights.grad, VALUES)
    rows = torch.vmap(lambda row: torch.dot(row, wrapped(VALUES, place.replace("torch", "jax"))))(ones(place)[None])
    assert_same(rows, [VALUES.sum()])


CUPY_WRITES = {
    "positional": lambda cupy, a, x: cupy.negative(a, x),
    "second output": lambda cupy, a, x: cupy.modf(-a, a.copy(), x),
    "keyword": lambda cupy, a, x: cupy.negative(a, out=x),
    "beside starred arguments": lambda cupy, a, x: cupy.negative(*[a], out=x),
    "forwarded": lambda cupy, a, x: (lambda *args, **options: cupy.negative(*args, **options))(a, out=x),
    "through a function": lambda cupy, a, x: cupy.clip(-a, -99, 0, out=x),
    "kernel": lambda cupy, a, x: cupy.ElementwiseKernel("T a", "T b", "b = -a")(a, x),
    "copyto": lambda cupy, a, x: cupy.copyto(x, -a, where=a > 0),
    "reduction": lambda cupy, a, x: cupy.ReductionKernel("T x", "T y", "x", "a + b", "y = -a", "0")(
        a[None], axis=0, out=x
    ),
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CUPY_WRITES)
def test_cupys_outputs_are_written_or_refused(name):
    import cupy

    source, original = make(VALUES, "cupy:cuda:0"), make(VALUES, "jax:cuda:0")
    with pytest.raises(ud.ReadOnlyError, match="borrow"):
        CUPY_WRITES[name](cupy, source, ud.asarray(original))
    assert_same(original, VALUES)
    x = wrapped(VALUES, "torch:cuda:0")
    in_jax = x.to_device("jax")
    CUPY_WRITES[name](cupy, source, x)
    check(x, -VALUES, "torch:cuda:0")
    assert_same(in_jax.native, VALUES)
    assert cupy.asarray(in_jax, dtype="float32").data.ptr == in_jax.ptr


def test_a_call_with_out_is_recognised_on_this_python():
    import sys

    from unidev._interop.cupy_outputs import is_passing_out

    others, outputs = {"dtype": 3}, {"out": 2}

    def forward(*args, **options):
        return callee(*args, **options)

    def callee(*args, **kwargs):
        return is_passing_out(sys._getframe(1))

    assert callee(1, out=2, dtype=3)
    assert not callee("out", dtype=3)
    assert dict(out=callee(1)) == {"out": False}  # noqa: C408
    assert callee(*[1], out=2)
    assert callee(1, order=3, out=2, **others)
    assert callee(1, **others, **outputs)
    assert forward(1, out=2)
    assert not forward(1, out=None)
    assert not callee(dict(**outputs), dict(*[], out=2, order=3), **others)
    assert not callee(1, **SimpleNamespace(outputs=others).outputs)
    assert not callee(1, **(others or outputs))
    assert not callee(1, names={"out": 2, "in": 3}, **others)
    assert not callee(outputs["out"], order=3, **others)
    assert dict(out=callee(1, **others)) == {"out": False}  # noqa: C408
