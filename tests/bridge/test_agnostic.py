"""`agnostic`, unfused and fused, and `runs_on("native")`."""

import dataclasses
import inspect
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import array_api_strict
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.signal
import torch

import unidev as ud
from tests.support.arrays import make, param

VALUES = np.linspace(-1, 1, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture(params=[False, True], ids=["unfused", "fused"])
def jit(request):
    return request.param


def host(x):
    return ud.to(x, "numpy", copy=True)


def close(actual, expected):
    np.testing.assert_allclose(host(actual), expected, rtol=1e-5, atol=1e-6)


def softmax(x, axis=-1):
    """Along an axis."""
    assert type(x) is ud.UniArray
    xp = x.__array_namespace__()
    exponentials = xp.exp(x - xp.max(x, axis=axis, keepdims=True))
    return exponentials / xp.sum(exponentials, axis=axis, keepdims=True)


def expected_softmax(values, axis=-1):
    return np.exp(values) / np.exp(values).sum(axis, keepdims=True)


@ud.agnostic(jit=True)
def doubled(x):
    return x * 2


@dataclasses.dataclass(frozen=True)
class Pair:
    left: object
    right: object


def test_the_caller_gets_its_own_kind(device, jit):
    function, x = ud.agnostic(softmax, jit=jit), make(VALUES, device)
    for axis in (0, 1):
        result = function(x, axis=axis)
        assert type(result) is type(x)
        assert ud.asarray(result).device == ud.asarray(x).device
        close(result, expected_softmax(VALUES, axis))
    wrapped = function(ud.asarray(x))
    assert (type(wrapped), wrapped.device) == (ud.UniArray, ud.asarray(x).device)


def test_trees_and_results_that_the_body_made_elsewhere(device, jit):
    @ud.agnostic(jit=jit)
    def function(pair, *, more):
        return {"pair": Pair(pair.right, pair.left + more[0]), "made": ud.ones(2, dtype=ud.float32), "rank": [more[1]]}

    x = make(VALUES, device)
    for _ in range(2):
        result = function(Pair(x, x * 2), more=[x, "text"])
        assert {type(each) for each in (result["pair"].left, result["pair"].right, result["made"])} == {type(x)}
        close(result["pair"].right, VALUES * 2)
        assert result["rank"].pop() == "text"


@pytest.mark.parametrize(
    "values",
    [
        VALUES.T,
        VALUES[::-1, ::2],
        VALUES.astype(">f4"),
        np.broadcast_to(VALUES[0], (3, 4)),
        VALUES[0, 1, ...],
        VALUES[:0],
    ],
    ids=["transposed", "reversed", "big-endian", "broadcast", "no axes", "empty"],
)
def test_awkward_layouts(values, jit):
    result = ud.agnostic(lambda x: x * 2, jit=jit)(values)
    assert type(result) is np.ndarray
    assert result.flags.writeable
    np.testing.assert_array_equal(result, values * 2)


def test_other_kinds_and_mixed_ones(jit):
    function = ud.agnostic(lambda x, y=1: x + y, jit=jit)
    strict = array_api_strict.ones(2)
    assert type(function(strict)) is type(strict)
    assert type(function(np.ones(2), torch.ones(2))) is torch.Tensor
    assert isinstance(function(np.ones(2, "f"), jnp.ones(2, device=jax.devices("cpu")[0])), jax.Array)
    assert function(2) == 3


def test_gradients_pass_through(jit):
    function = ud.agnostic(softmax, jit=jit)
    x = torch.tensor(VALUES, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradcheck(function, x)
    close(torch.vmap(function)(x.detach()), expected_softmax(VALUES))
    ours, native = (jax.jit(jax.grad(lambda x, f=f: f(x)[0, 0]))(VALUES) for f in (function, jax.nn.softmax))
    close(ours, host(native))


def test_the_gradient_reaches_a_weight_that_the_body_closes_over(jit):
    class Scale(torch.nn.Module):
        @ud.agnostic(jit=jit)
        def forward(self, x):
            return x * self.weight

    module, x = Scale(), torch.ones(2, requires_grad=True)
    module.weight = torch.nn.Parameter(torch.ones(2))
    for step in (1, 2):
        with torch.no_grad():
            close(module(x), [step] * 2)
        module(x).sum().backward()
        close(module.weight.grad, [step] * 2)
        module.weight.data += 1


def test_the_gradient_passes_a_write_to_an_argument(jit):
    @ud.agnostic(jit=jit)
    def accumulate(total, x):
        total += x * x
        return total * 2

    for _ in range(2):
        x = torch.ones(2, requires_grad=True)
        total = x * 1
        (accumulate(total, x) + total).sum().backward()
        close(x.grad, [9, 9])


def test_it_can_be_called_from_a_body_that_xla_runs(jit):
    function = ud.agnostic(softmax, jit=jit)
    close(jax.jit(ud.runs_on("numpy", returns=lambda x: x)(function))(VALUES), expected_softmax(VALUES))


@pytest.mark.gpu
def test_it_can_be_part_of_a_replay(jit):
    function, runs = ud.agnostic(softmax, jit=jit), []
    replayed = ud.runs_on("torch", replay=True)(lambda x: runs.append(1) or function(x))
    for step in range(3):
        close(replayed(make(VALUES * step, "torch:cuda:0")), expected_softmax(VALUES * step))
    assert len(runs) == 2


@pytest.mark.gpu
@pytest.mark.parametrize("with_unidev", [True, False], ids=["unidev", "control"])
@pytest.mark.parametrize("late", ["the caller's stream", "XLA's stream"])
@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_a_fused_call_is_ordered_like_an_operation_of_the_callers(name, late, with_unidev):
    import cupy

    from tests.support import races

    lane, xla, doubled = races.Lane(name), races.Lane("jax"), jax.jit(lambda x: x * 2)
    fused = ud.agnostic(lambda x: x * 2, jit=True)

    def attempt():
        with lane.current():
            x = make(np.zeros(4096, np.float32), f"{name}:cuda:0")
            early = None if with_unidev else jax.dlpack.from_dlpack(x).block_until_ready()
            x += 1
            races.drain()
            (xla if late == "XLA's stream" else lane).stall()
            x += 1
            result = fused(x) + 0 if with_unidev else doubled(early)
            x += 1
        is_busy = lane.busy or xla.busy
        races.drain()
        return is_busy, bool((cupy.asarray(result) == 4).all())

    assert (races.outcomes(attempt) == [(True, True)] * 3) == with_unidev


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cupy", "torch"])
def test_fused_results_on_a_gpu_are_the_callers_own_arrays(name):
    runs, x = [], make(VALUES, f"{name}:cuda:0")
    function = ud.agnostic(lambda x: runs.append(1) or (x, x + 1, x + 2, ud.sum(x), x > 1), jit=True)
    expected = VALUES, VALUES + 1, VALUES + 2, VALUES.sum(), VALUES > 1
    held = len(jax.live_arrays())
    kept = [function(x) for _ in range(3)]
    assert len(runs) == 1
    assert len(jax.live_arrays()) <= held
    with jax.disable_jit():
        kept.append(function(x))
    x += 1
    for results in kept:
        for result, values in zip(results, expected, strict=True):
            close(result, values)
    assert ud.agnostic(lambda x: x[:0], jit=True)(x).shape == (0, VALUES.shape[1])
    close(ud.agnostic(lambda x: x + 1, jit=True)(x.T), VALUES.T + 2)


@pytest.mark.parametrize("device", [param("torch:cpu"), param("torch:cuda:0")])
def test_a_constant_is_fused_under_a_torch_transform(device):
    constant, function = make(VALUES, device), ud.agnostic(lambda x: x + 1, jit=True)
    close(torch.func.grad(lambda x: (x * function(constant)).sum())(constant), VALUES + 1)


def test_torch_compiles_it_whole(jit):
    function = ud.agnostic(softmax, jit=jit)
    compiled = torch.compile(lambda x: function(x + 1, axis=0) * 2, backend="aot_eager", fullgraph=True)
    close(compiled(torch.tensor(VALUES)), expected_softmax(VALUES, 0) * 2)


def test_a_write_to_an_argument_is_as_without_fusion(device, jit):
    @ud.agnostic(jit=jit)
    def bump(x, y):
        x[0] += 1
        return y * 1

    x, bumped = make(VALUES, device), VALUES + np.array([[1], [0], [0]])
    is_jax = device.startswith("jax")
    close(bump(x, make(VALUES, device)), VALUES)
    close(x, VALUES if is_jax else bumped)
    same = ud.asarray(make(VALUES, device))
    close(bump(same, same), bumped)
    close(same, bumped)


@pytest.mark.parametrize("writes", [False, True])
def test_an_index_out_of_bounds_is_an_error_as_without_fusion(device, jit, writes):
    @ud.agnostic(jit=jit)
    def function(x, index):
        if writes:
            x[index] = 0
        return x * 1 if writes else x[index]

    values = np.arange(1, 4, dtype="f")
    close(function(make(values, device), make(np.int32([-1, 0]), device)), [0, 2, 0] if writes else [3, 1])
    with pytest.raises(IndexError, match="out of bounds"):
        host(function(make(values, device), make(np.int32([3, 0]), device)))


@pytest.mark.parametrize("pick", [ud.take, ud.take_along_axis, lambda x, index: ud.scatter(x, index, 3.0)[::2]])
def test_take_and_scatter_check_their_indices_as_without_fusion(device, jit, pick):
    function, values = ud.agnostic(pick, jit=jit), np.float32([3, 2, 3])
    close(function(make(values, device), make(np.int32([-1, 0]), device)), [3, 3])
    with pytest.raises(IndexError, match="out of bounds"):
        host(function(make(values, device), make(np.int32([3, 0]), device)))


FORMULAS = """
    i/i i*1.5 i*f l*f l/l xp.mean(i) xp.sin(i) xp.zeros(2) xp.asarray([1.1])*f xp.arange(2)*f xp.linspace(0,1,3)
    xp.argmax(f) xp.where(f>0,1.0,0.1) xp.where(f>0,i,f) (f>0)*0.1 f*np.float64(2) xp.sum(f>0)/3 h*i d*f d/3
    xp.sum(i) xp.take(f,i*0)
    xp.concat([i,f]) xp.astype(f,xp.float64)/3 xp.fft.fftfreq(2) l+2**40 xp.std(l) xp.atan2(i,i+1) i**0.5 f[i*0]
""".split()


def test_fusion_keeps_the_callers_dtypes_and_precision(device):
    def formulas(operands):
        names = {**operands, "xp": operands["f"].__array_namespace__(), "np": np}
        return {text: eval(text, names) for text in FORMULAS if not (is_jax and "2**40" in text)}

    is_jax = device.startswith("jax")
    dtypes = {"i": "int32", "f": "float32", "h": "float16", "l": "int32" if is_jax else "int64"}
    operands = {name: make(np.array([7, 3], dtype), device) for name, dtype in dtypes.items()}
    operands["d"] = make(np.array([0.1, 1e30], "f" if is_jax else "d"), device)
    unfused, fused = (ud.agnostic(formulas, jit=jit)(operands) for jit in (False, True))
    for text, expected in host(unfused).items():
        found = host(fused[text])
        assert found.dtype == expected.dtype, text
        np.testing.assert_allclose(found, expected, rtol=4 * np.finfo(np.result_type(found, "e")).eps, err_msg=text)
    assert not jax.config.jax_enable_x64


def test_a_float64_jax_array_stays_so_while_x64_is_off():
    with jax.enable_x64(True):
        x = jnp.asarray([0.1])
    assert host(doubled(x)).tolist() == [0.2]


def test_a_fused_result_is_new_memory_and_no_copy(device):
    function, x = ud.agnostic(lambda x: (x, x * 2, x * 2), jit=True), make(VALUES, device)
    function(x)
    with ud.trace() as trace:
        results = function(x)
    assert len([event for event in trace.events if event.kind == "copy"]) == (device == "numpy")
    if not device.startswith("jax"):
        assert len({ud.asarray(each).ptr for each in (x, *results)}) == 4
        results[1][...] = 0
        close(results[2], VALUES * 2)


def test_the_body_is_traced_once_for_each_signature():
    runs = []
    function = ud.agnostic(lambda x, by: runs.append(x.backend) or x * by, jit=True)
    for shape, by in [(2, 3), (2, 3), (4, 3), (2, 5), (2, 3)]:
        close(function(torch.ones(shape), by), np.full(shape, by))
    assert runs == ["jax"] * 3
    close(ud.agnostic(lambda x, names: x * len(names), jit=True)(np.ones(1), {"a", "b"}), [2])


def test_threads_keep_their_own_settings():
    def work(number):
        return doubled(torch.full((number % 3 + 1,), 0.1, dtype=torch.float64)), jnp.ones(1).dtype

    with ThreadPoolExecutor(4) as threads:
        assert {(result[0].item(), dtype.name) for result, dtype in threads.map(work, range(24))} == {(0.2, "float32")}


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x[x > 0],
        lambda x: ud.unique_values(x),
        lambda x: np.asarray(x),
    ],
    ids=["branch", "mask", "unique", "to NumPy"],
)
@pytest.mark.parametrize("device", ["numpy", "torch:cpu", "jax:cpu"])
def test_an_untraceable_body_names_its_line(body, device):
    with pytest.raises(TypeError, match="cannot be traced for jit=True") as caught:
        ud.agnostic(body, jit=True)(make(VALUES, device))
    assert f"test_agnostic.py, line {body.__code__.co_firstlineno}: {inspect.getsource(body).strip()}" in str(
        caught.value
    )


@pytest.mark.parametrize("has_jax", [False, True])
def test_a_program_that_has_never_heard_of_jax(has_jax):
    program = f"""if True:
        import os, sys, numpy, unidev
        os.environ.pop("XLA_PYTHON_CLIENT_PREALLOCATE", None)
        if not {has_jax}:
            sys.modules["jax"] = None
        seen = []
        result = unidev.agnostic(lambda x: seen.append(x.backend) or x / 3, jit=True)(numpy.ones(1))
        print(seen[0], type(result).__name__, result[0] == 1 / 3, "XLA_PYTHON_CLIENT_PREALLOCATE" in os.environ)
    """
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["jax" if has_jax else "numpy", "ndarray", "True", "False"]


def test_it_is_a_decorator_of_functions_and_methods():
    class Scaler:
        by = 3

        @ud.agnostic
        def scale(self, x):
            return x * self.by

    close(Scaler().scale(torch.ones(1)), [3])
    function = ud.agnostic(softmax)
    assert (function.__doc__, inspect.signature(function)) == (softmax.__doc__, inspect.signature(softmax))
    with pytest.raises(TypeError, match="jit= is a keyword"):
        ud.agnostic(True)


def test_native_gives_the_body_the_arguments_own_arrays(device):
    x, seen = make(VALUES, device), []
    function = ud.runs_on("native")(lambda x, by: seen.append(x) or x * by)
    assert type(function(x, 2)) is type(x)
    result = function(ud.asarray(x), np.ones(4, "f") * 2)
    assert (result.device, [type(each) for each in seen]) == (ud.asarray(x).device, [type(x)] * 2)
    close(result, VALUES * 2)
    assert function(2, 3) == 6


def test_native_keeps_scipys_jax_paths_under_jit():
    convolve = ud.runs_on("Native")(scipy.signal.convolve)
    x, kernel = ud.asarray(jnp.arange(5.0)), ud.asarray(jnp.ones(2))
    close(jax.jit(convolve)(x, kernel), np.convolve(np.arange(5), [1, 1]))
    close(jax.grad(lambda x: convolve(x, kernel).sum().native)(x), [2] * 5)
    close(pickle.loads(pickle.dumps(ud.runs_on("native")(np.convolve)))(np.ones(1), np.ones(2)), [1, 1])


def test_fusion_for_another_framework_ignores_jaxs_mesh_and_trace():
    cpus = jax.devices("cpu")
    with jax.set_mesh(jax.make_mesh((len(cpus),), ("all",), devices=cpus)):
        close(doubled(torch.ones(2)), [2, 2])
    close(jax.jit(lambda x: x + doubled(np.ones(2, "f")))(jnp.ones(2)), [3, 3])


def _scanned(function):
    return lambda rows: jax.lax.scan(lambda _, row: (None, function(row)), None, rows)[1]


@pytest.mark.parametrize("transform", [jax.vmap, _scanned, lambda function: jax.vmap(jax.jit(function))])
def test_checks_stay_inside_a_transform_that_the_fused_body_applies(transform):
    def of_row(row):
        row = ud.asarray(row)
        return (row[ud.argmax(row)] * np.int64(2) + ud.sum(row)).native

    fused = ud.agnostic(lambda x: transform(of_row)(x.native), jit=True)
    assert fused(jnp.arange(4).reshape(2, 2)).tolist() == [3, 11]


@pytest.mark.parametrize("device", [param("torch:cpu"), param("torch:cuda:0")])
@pytest.mark.parametrize(
    "formula",
    [
        lambda x: ud.linalg.vector_norm(x[:, None] - x, axis=-1),
        lambda x: ud.std(x, axis=0),
        ud.abs,
        lambda x: ud.linalg.vector_norm(x, ord=1),
    ],
    ids=["distances", "std", "abs", "sum of magnitudes"],
)
def test_a_fused_gradient_is_torchs_where_the_result_is_zero(device, formula):
    x = make(np.float32([[1, 0], [2, 0]]), device).requires_grad_()
    fused, unfused = (torch.autograd.grad(ud.agnostic(formula, jit=jit)(x).sum(), x)[0] for jit in (True, False))
    assert unfused.isfinite().all()
    ud.testing.assert_close(fused, unfused)


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize("recorder", ["linearize", "make_fx", "jit.trace"])
def test_what_records_real_tensors_gets_no_foreign_work(recorder):
    from torch.fx.experimental.proxy_tensor import make_fx

    warnings.simplefilter("ignore", torch.jit.TracerWarning)  # As a marker, it would end a run that has no torch.
    x, other, ones = torch.zeros(2), torch.tensor([2.0, 3.0]), jnp.ones(2, device=jax.devices("cpu")[0])
    record = {
        "linearize": lambda function: torch.func.linearize(function, x)[1],
        "make_fx": lambda function: make_fx(function)(x),
        "jit.trace": lambda function: torch.jit.trace(function, x),
    }[recorder]
    fused, bridged = ud.agnostic(lambda x: x + x, jit=True), ud.runs_on("jax")(lambda x: x + x)
    assert record(lambda x: fused(x))(other).tolist() == [4, 6]
    assert record(lambda x: x * ud.to(ones, "torch"))(other).tolist() == [2, 3]
    with pytest.raises(RuntimeError, match="would miss"):
        record(lambda x: bridged(x) + x)
