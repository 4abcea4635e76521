"""A pipeline that alternates JAX and CuPy on 256 MiB, beside its two kernels each running alone."""

import unidev as ud
from benchmarks.harness import Row, compare, has_gpu
from benchmarks.natives import ones

STEPS = 40


def rows():
    if not has_gpu():
        return
    import cupy
    import jax

    jax_step = jax.jit(lambda x: jax.numpy.sin(x) + 1)
    on_jax, on_cupy = ones("jax:cuda", 2**26), ones("cupy:cuda", 2**26)

    def alternate():
        x = on_cupy
        for _ in range(STEPS):
            x = cupy.cos(ud.to(jax_step(ud.to(x, "jax")), "cupy"))

    def alone(step, x):
        for _ in range(STEPS):
            x = step(x)

    calls = alternate, lambda: alone(jax_step, on_jax), lambda: alone(cupy.cos, on_cupy)
    ours, *kernels = compare(*calls, number=1)
    yield Row("a JAX kernel, then a CuPy one, on 256 MiB", ours / STEPS, "the two kernels", sum(kernels) / STEPS, 1.05)
