"""A state of many small arrays in one call, beside a loop of `from_dlpack`."""

import time

import unidev as ud
from benchmarks.harness import Row, best_of, compare, drain, has_gpu
from benchmarks.natives import backend_of, module_of, ones

LEAVES = 300


def state(device, leaves=LEAVES):
    seed = ones(device, 64)
    return {f"layer {number}": seed + seed for number in range(leaves)}


def shares(source, target, at_most):
    tree, name, native = state(source), backend_of(target), module_of(target).from_dlpack
    what = f"{LEAVES} arrays, {backend_of(source)} to {name}"
    copy = "clone" if name == "torch" else "copy"
    ours, peer, our_copies, peers_copies = compare(
        lambda: ud.to(tree, name, copy=False),
        lambda: {key: native(x) for key, x in tree.items()},
        lambda: ud.to(tree, name),
        lambda: {key: getattr(native(x), copy)() for key, x in tree.items()},
        number=2,
        repeats=15,
    )
    yield Row(f"{what}, shared", ours, "`from_dlpack` on each", peer, at_most)
    yield Row(f"{what}, copied", our_copies, f"`from_dlpack(x).{copy}()` on each", peers_copies, 1)


def behind_a_busy_stream():
    """The time until the call returns, while the source's stream has about 100 ms of work ahead."""
    tree, native = state("torch:cuda"), module_of("jax").from_dlpack

    def timed(hand_over):
        def batch():
            drain()
            module_of("torch").cuda._sleep(2 * 10**8)
            start = time.perf_counter()
            _kept = hand_over()
            return time.perf_counter() - start

        return batch

    calls = lambda: ud.to(tree, "jax", copy=False), lambda: [native(x) for x in tree.values()]
    ours, peer = best_of(map(timed, calls), repeats=3)
    yield Row(f"{LEAVES} arrays behind a busy stream, torch to jax", ours, "`from_dlpack` on each", peer)


def filling():
    tree, model, native = state("jax:cuda"), state("torch:cuda"), module_of("torch").from_dlpack
    calls = lambda: ud.to(tree, "torch", out=model), lambda: [model[key].copy_(native(x)) for key, x in tree.items()]
    ours, peer = compare(*calls, number=2)
    yield Row(f"{LEAVES} arrays, jax into torch's with `out=`", ours, "`copy_(from_dlpack(x))` on each", peer)


def growth():
    few, many = state("numpy", 10_000), state("numpy", 100_000)
    large, small = compare(lambda: ud.to(many, "torch"), lambda: ud.to(few, "torch"), number=1, repeats=2)
    yield Row("one leaf of 100,000, numpy to torch", large / 100_000, "one of 10,000", small / 10_000, 1.5)


def rows():
    if has_gpu():
        yield from shares("torch:cuda", "jax:cuda", 1 / 3)
        yield from shares("jax:cuda", "torch:cuda", 1 / 1.25)
        yield from shares("cupy:cuda", "jax:cuda", None)
        yield from behind_a_busy_stream()
        yield from filling()
    yield from growth()
