"""A loop of small steps in three frameworks: a torch MLP, four CuPy operations and a jitted JAX update.

Without a GPU, NumPy stands in for CuPy, nothing is replayed, and the loop has no targets.
"""

import importlib

import numpy as np

import unidev as ud
from benchmarks.harness import Row, compare, has_gpu

STEPS, SHAPE, LAYERS = 200 if has_gpu() else 20, (256, 64), 6


def _loop_rows():
    import jax
    import torch

    gpu = has_gpu()
    name, place = ("cupy", "cuda") if gpu else ("numpy", "cpu")
    xp = importlib.import_module(name)
    layers = [each for _ in range(LAYERS) for each in (torch.nn.Linear(SHAPE[1], SHAPE[1]), torch.nn.Tanh())]
    network = torch.nn.Sequential(*layers).to(place).requires_grad_(False)
    start = ud.to(np.random.default_rng(0).normal(size=SHAPE).astype(np.float32), f"jax:{place}")
    update = jax.jit(lambda x, force: 0.9 * x + 0.1 * force)

    def sense(y):
        return xp.sin(y * 2) * 0.5 + y

    def both(x):
        return ud.to(sense(ud.to(network(x), name)), "torch")

    def eager(force):
        def run():
            x = start
            for _ in range(STEPS):
                x = update(x, force(x))
            return x.block_until_ready()

        return run

    def compiled(force, steps=STEPS):
        run = jax.jit(lambda x: jax.lax.fori_loop(0, steps, lambda _, x: update(x, force(x)), x))
        return lambda: run(start).block_until_ready()

    def bridged(target, body, replay):
        return ud.runs_on(target, returns=lambda x: x, copy=False, replay=replay)(body)

    def in_turn(replay):
        first, second = bridged("torch", network, replay), bridged(name, sense, replay)
        return lambda x: second(first(x))

    def on_the_host(x):
        return ud.to(both(ud.to(np.array(x), f"torch:{place}")), "numpy")

    def shared(x, target):
        # JAX cannot hold NumPy's memory unless that happens to be aligned.
        return ud.to(x, target, copy=False if gpu or target != "jax" else None)

    # The limits are ratios to the loop by `from_dlpack`.
    ways = {
        "`replay=True` in `fori_loop`, a graph for each body": (compiled(in_turn(True)), 1 / 8),
        "`replay=True` in `fori_loop`, one graph for both": (compiled(bridged("torch", both, True)), 1 / 8),
        "`replay=True`, eager": (eager(in_turn(True)), None),
        "`runs_on` in `fori_loop`": (compiled(in_turn(False)), None),
        "`to(..., copy=False)`, eager": (
            eager(lambda x: shared(sense(shared(network(shared(x, "torch")), name)), "jax")),
            1,
        ),
    }
    by_dlpack = eager(lambda x: jax.numpy.from_dlpack(sense(xp.from_dlpack(network(torch.from_dlpack(x))))))
    for run, _ in ways.values():
        np.testing.assert_allclose(run(), by_dlpack(), atol=1e-4)
    by_callback = compiled(lambda x: jax.pure_callback(on_the_host, x, x))
    *ours, dlpack, callback = compare(*(run for run, _ in ways.values()), by_dlpack, by_callback, number=1, repeats=5)
    for (way, (_, limit)), seconds in zip(ways.items(), ours, strict=True):
        yield Row(f"a mixed step by {way}", seconds / STEPS, "`from_dlpack`", dlpack / STEPS, limit if gpu else None)
    yield Row(f"a mixed step by {next(iter(ways))}", ours[0] / STEPS, "`pure_callback`", callback / STEPS)
    if gpu:
        (kernels,) = compare(_bare_graph(network), number=STEPS)
        yield Row("a mixed step in one graph", ours[1] / STEPS, "the two bodies' kernels in a bare CUDA graph", kernels)


def _bare_graph(network):
    """No replay can take less time than the GPU needs for the kernels."""
    import torch

    x, graph = torch.ones(SHAPE, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = network(x)
        torch.sin(y * 2) * 0.5 + y
    return lambda: (graph.replay(), x)


def _eager_call(place):
    import jax
    import torch

    body, x = jax.jit(lambda x: x * 2), torch.ones(8, device=place)
    bridged = ud.runs_on(f"jax:{place}")(body)
    ours, theirs = compare(
        lambda: bridged(x), lambda: torch.from_dlpack(body(jax.numpy.from_dlpack(x))).clone(), number=100, repeats=30
    )
    what = f"an eager `runs_on` call of a tiny jitted body, from torch on the {'CPU' if place == 'cpu' else 'GPU'}"
    return Row(what, ours, "`from_dlpack` both ways, and a clone", theirs, at_most=1)


def rows():
    yield from _loop_rows()
    yield from map(_eager_call, ["cpu", "cuda"] if has_gpu() else ["cpu"])
