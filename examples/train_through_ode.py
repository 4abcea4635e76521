"""Trains a torch network through a JAX differential-equation solver.

The network sees the start of a pendulum's swing and names its stiffness and damping. Its only teacher is the
solver: the swing that those two numbers give must match the whole of the true one.
"""

import os

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX shares the GPU with torch.

import jax
import jax.numpy as jnp
import torch
from jax.experimental.ode import odeint

import unidev as ud


@ud.runs_on("jax")
@jax.jit
def swing(constants, times):
    """The angle of each pendulum at `times`, after its release from one radian."""
    stiffness, damping = constants.T

    def slope(state, time):
        angle, speed = state
        return speed, -stiffness * jnp.sin(angle) - damping * speed

    start = jnp.ones_like(stiffness), jnp.zeros_like(stiffness)
    return odeint(slope, start, times, rtol=1e-4, atol=1e-4)[0].T


def main(steps=100):
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() and jax.default_backend() == "gpu" else "cpu"
    times = torch.linspace(0, 3, 16, device=device)
    constants = torch.rand(128, 2, device=device) * torch.tensor([3, 1], device=device) + 0.2
    observed = swing(constants, times)

    layers = torch.nn.Linear(8, 64), torch.nn.Tanh(), torch.nn.Linear(64, 2), torch.nn.Softplus()
    network = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.Adam(network.parameters(), lr=0.02)

    print(f"training on {device}")
    for step in range(steps + 1):
        loss = torch.nn.functional.mse_loss(swing(network(observed[:, :8]), times), observed)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if step % (steps // 5) == 0:
            print(f"step {step:3}  loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
