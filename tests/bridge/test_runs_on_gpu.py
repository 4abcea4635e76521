"""`runs_on` behind busy streams. Each race has a control, written by hand, that comes out wrong."""

import contextlib
import functools
import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.experimental.buffer_callback import buffer_callback

import unidev as ud
from tests.support.arrays import assert_same, device_of, make, read
from tests.support.bodies import like, module_of

pytestmark = pytest.mark.gpu

BLOCKS, THREADS = 256, 128
SIZE = BLOCKS * THREADS
ONES = np.ones(SIZE, np.float32)
TARGETS = ["cupy", "torch", "numba"]


@pytest.fixture
def races():
    from tests.support import races

    return races


@functools.cache
def _numba_multiply():
    from numba import cuda

    @cuda.jit
    def multiply(x, y, out):
        at = cuda.grid(1)
        out[at] = x[at] * y[at]

    return multiply


def _multiply_into(target, x, y, out):
    if target == "numba":
        _numba_multiply()[BLOCKS, THREADS](x, y, out)
    else:
        module_of(target).multiply(x, y, out=out)


def _multiply(target, x, y):
    if target != "numba":
        return x * y
    from numba import cuda

    out = cuda.device_array(SIZE, np.float32)
    _multiply_into(target, x, y, out)
    return out


def _square(target, with_out=True):
    def vjp(inputs, outputs, cotangents):
        half = ud.to(_multiply(target, inputs[0], cotangents[0]), "cupy")
        return half + half

    def fills(x, *, out):
        _multiply_into(target, x, x, out)

    body = fills if with_out else lambda x: _multiply(target, x, x)
    return ud.runs_on(target, returns=like, vjp=vjp)(body)


def _bare_view(target, buffer):
    import cupy

    view = cupy.asarray(buffer)
    if target == "numba":
        from numba import cuda

        return cuda.as_cuda_array(view, sync=False)
    return torch.from_dlpack(view) if target == "torch" else view


def _current_handle(target):
    return (
        torch.cuda.current_stream().cuda_stream
        if target == "torch"
        else module_of(target).cuda.get_current_stream().ptr
    )


def _by_hand(body):
    return buffer_callback(body, jax.ShapeDtypeStruct((SIZE,), np.float32))


def _stream_scope(target, handle):
    import cupy

    if target == "torch":
        return torch.cuda.stream(torch.cuda.get_stream_from_external(handle, 0))
    return cupy.cuda.Stream.from_external(ud.Stream(handle))


@pytest.mark.parametrize("target", ["cupy", "torch"])
def test_the_body_runs_on_xlas_stream_and_leaves_the_callers_current(races, target):
    seen, before = [], _current_handle(target)

    @ud.runs_on(target, returns=like)
    def note(x, fail):
        seen.append(_current_handle(target))
        return None if fail else x

    jax.jit(lambda x: note(x, False))(ONES).block_until_ready()
    with pytest.raises(jax.errors.JaxRuntimeError, match="note failed"):
        jax.jit(lambda x: note(x, True))(ONES).block_until_ready()
    assert seen == [races.xla_stream().handle] * 2
    assert _current_handle(target) == before


@pytest.mark.parametrize("with_out", [True, False])
@pytest.mark.parametrize("target", TARGETS)
def test_the_body_waits_for_a_busy_xla_and_the_host_does_not(races, target, with_out):
    lane, counter = races.Lane("jax"), iter(range(2, 99))

    def unordered(context, out, x):
        x = _bare_view(target, x)
        _multiply_into(target, x, x, _bare_view(target, out))

    def attempt(step):
        value = next(counter)
        x = make(ONES * value, "jax:cuda:0")
        lane.stall(100)
        result = step(x)
        returned_early = lane.busy
        return bool((read(result) == (value + 1) ** 2 - 1).all()), returned_early

    def around(function):
        return functools.partial(attempt, jax.jit(lambda x: function(x + 1) - 1))

    ours = races.outcomes(around(_square(target, with_out)))
    assert all(right for right, _ in ours)
    if with_out or target != "numba":  # Numba's own allocator may wait for the device.
        assert all(early for _, early in ours)
    assert not any(right for right, _ in races.outcomes(around(_by_hand(unordered))))


def test_xla_waits_for_a_plain_numba_launch(races):
    import cupy

    def late(x, *, out):
        races.stall(cupy.cuda.Stream.null)
        _multiply_into("numba", x, x, out)

    def attempt(step, counter):
        value = next(counter)
        return bool((read(step(make(ONES * value, "jax:cuda:0"))) == value**2 + 1).all())

    def around(function, start):
        return functools.partial(attempt, jax.jit(lambda x: function(x) + 1), iter(range(start, 99)))

    control = _by_hand(lambda context, out, x: late(_bare_view("numba", x), out=_bare_view("numba", out)))
    assert all(races.outcomes(around(ud.runs_on("numba", returns=like)(late), 2)))
    assert not any(races.outcomes(around(control, 20)))


@pytest.mark.parametrize("hazard", ["written before", "written after", "freed after"])
@pytest.mark.parametrize("target", ["cupy", "torch"])
def test_what_the_body_closes_over_is_ordered_with_its_usual_stream(races, target, hazard):
    xla, usual, xp, state = races.Lane("jax"), races.Lane(target), module_of(target), {}
    x = make(ONES, "jax:cuda:0")
    where = {"device": "cuda"} if target == "torch" else {}

    def body(x, *, out):
        xp.multiply(x, state["weight"], out=out)

    def on_xlas_stream(context, out, x):
        x, out = _bare_view(target, x), _bare_view(target, out)
        with _stream_scope(target, context.stream):
            body(x, out=out)

    def attempt(step):
        with usual.current():
            state.clear()
            state["weight"] = xp.full((SIZE,), 3.0, dtype=xp.float32, **where)
            races.drain()
            if hazard == "written before":
                usual.stall()
                state["weight"] += 2
                return bool((read(step(x)) == 5).all())
            xla.stall()
            result = step(x)
            if hazard == "written after":
                state["weight"] += 2
            else:
                del state["weight"]
                state["reusers"] = [xp.full((SIZE,), 9.0, dtype=xp.float32, **where) for _ in range(32)]
            return bool((read(result) == 3).all())

    assert all(races.outcomes(functools.partial(attempt, jax.jit(ud.runs_on(target, returns=like)(body)))))
    assert not any(races.outcomes(functools.partial(attempt, jax.jit(_by_hand(on_xlas_stream)))))


@pytest.mark.parametrize(("caller", "target"), [("torch", "cupy"), ("cupy", "torch"), ("torch", "numba")])
@pytest.mark.parametrize("hazard", ["written before", "written after"])
def test_an_eager_call_is_ordered_both_ways(races, caller, target, hazard):
    import cupy

    ours, theirs = races.Lane(caller), races.Lane("cupy" if target == "numba" else target)
    kept = _bare_view(target, make(ONES, "cupy:cuda:0"))

    def body(x):
        if hazard == "written after":
            races.stall(cupy.cuda.Stream.null if target == "numba" else theirs.stream)
        _multiply_into(target, x, x, kept)

    def attempt(bridged):
        x = make(2 * ONES, f"{caller}:cuda:0")
        view = _bare_view(target, x)
        races.drain()
        with ours.current(), contextlib.nullcontext() if target == "numba" else theirs.current():
            if hazard == "written before":
                ours.stall()
                x += 1
            if bridged:
                ud.runs_on(target)(body)(x)
            else:
                body(view)
            if hazard == "written after":
                x += 1
        races.drain()
        return bool((cupy.asarray(kept) == (9 if hazard == "written before" else 4)).all())

    assert all(races.outcomes(functools.partial(attempt, True)))
    assert not any(races.outcomes(functools.partial(attempt, False)))


@pytest.mark.parametrize("target", TARGETS)
def test_gradients_through_a_kernel(target):
    square = _square(target)
    assert_same(jax.jit(jax.grad(lambda x: square(x).sum()))(3 * ONES), 6 * ONES)
    x = make(3 * ONES, "torch:cuda:0").requires_grad_()
    square(x).sum().backward()
    assert_same(x.grad, 6 * ONES)


@pytest.mark.parametrize("with_out", [True, False])
def test_numba_as_the_body_and_as_the_caller(gpu_device, with_out):
    from numba import cuda

    result = _square("numba", with_out)(make(3 * ONES, gpu_device))
    assert device_of(result) == gpu_device
    assert_same(result, 9 * ONES)
    doubled = ud.runs_on(gpu_device)(lambda x: x + x)(cuda.to_device(ONES))
    assert_same(doubled.copy_to_host(), 2 * ONES)


@pytest.mark.parametrize("target", TARGETS)
def test_memory_is_flat_over_ten_thousand_calls(races, target):
    import cupy

    square = _square(target, with_out=target == "numba")
    step = jax.jit(lambda x: square(x + 1) - 3)

    def usage_after(calls):
        x = jnp.asarray(ONES)
        for _ in range(calls):
            x = step(x)
        assert_same(x, ONES)
        races.drain()
        ud.asarray(x).synchronize()
        gc.collect()
        pools = cupy.get_default_memory_pool().total_bytes() + torch.cuda.memory_reserved()
        return pools + x.device.memory_stats()["bytes_in_use"], len(gc.get_objects())

    (bytes_before, objects_before), (bytes_after, objects_after) = usage_after(100), usage_after(10_000)
    # The pools keep a block for each step that has been in flight, and JAX queues 32.
    assert bytes_after - bytes_before <= 64 * ONES.nbytes
    assert objects_after - objects_before < 1000


@pytest.mark.parametrize("between", [lambda function: function, jax.jit], ids=["kept", "run-again"])
def test_the_host_does_not_wait_for_the_gradient_of_a_torch_body(races, between):
    lane, weight, x = races.Lane("jax"), torch.full((SIZE,), 3.0, device="cuda"), make(ONES, "jax:cuda:0")
    scale = between(ud.runs_on("torch", returns=like)(lambda x: x * x * weight))
    step = jax.jit(jax.grad(lambda x: (scale(x + 1) ** 2).sum()))

    def attempt():
        lane.stall(100)
        gradient = step(x)
        return lane.busy and bool((read(gradient) == 288).all())

    assert all(races.outcomes(attempt))
