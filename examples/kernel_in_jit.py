"""Uses a custom CuPy kernel and its gradient inside a jitted JAX training step. Without a GPU, NumPy stands in.

The kernel is the activation `x + sin(x) ** 2`, in a network that learns a wavy curve.
"""

import importlib.util
import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with CuPy.

import jax
import jax.numpy as jnp
import numpy as np

import unidev as ud

if jax.default_backend() == "gpu" and importlib.util.find_spec("cupy"):
    import cupy

    TARGET = "cupy"
    forward = cupy.ElementwiseKernel("T x", "T y", "T s = sin(x); y = x + s * s;", "snake")
    backward = cupy.ElementwiseKernel("T x, T dy", "T dx", "dx = dy * (1 + sin(2 * x));", "snake_backward")
else:
    TARGET = "numpy"

    def forward(x, y):
        np.add(x, np.sin(x) ** 2, out=y)

    def backward(x, dy):
        return dy * (1 + np.sin(2 * x))


def snake_vjp(inputs, outputs, cotangents):
    (x,), (dy,) = inputs, cotangents
    return (backward(x, dy),)


@ud.runs_on(TARGET, returns=lambda x: x, vjp=snake_vjp)
def snake(x, *, out):
    forward(x, out)


def loss_of(weights, x, y):
    hidden = snake(x * weights["scale"] + weights["shift"])
    return jnp.mean((hidden @ weights["mix"] - y) ** 2)


@jax.jit
def train(weights, velocity, x, y):
    loss, gradient = jax.value_and_grad(loss_of)(weights, x, y)
    velocity = jax.tree.map(lambda old, new: 0.95 * old + new, velocity, gradient)
    return jax.tree.map(lambda weight, change: weight - 0.01 * change, weights, velocity), velocity, loss


def main(steps=500):
    scale, shift = np.random.default_rng(0).normal(size=(2, 32)).astype(np.float32)
    weights = {"scale": 2 * scale, "shift": shift, "mix": np.zeros(32, np.float32)}
    velocity = jax.tree.map(np.zeros_like, weights)
    x = jnp.linspace(-1, 1, 256)[:, None]
    y = jnp.sin(5 * x[:, 0]) + x[:, 0]

    print(f"the activation runs on {TARGET}")
    for step in range(steps + 1):
        weights, velocity, loss = train(weights, velocity, x, y)
        if step % (steps // 5) == 0:
            print(f"step {step:3}  loss {loss:.6f}")


if __name__ == "__main__":
    main()
