"""Fits the friction of a pendulum that JAX simulates, with PyTorch's autograd and optimizer."""

import jax
import jax.numpy as jnp
import torch

import torch_xlite  # noqa: F401


def swing(friction: jax.Array) -> jax.Array:
    """The angle at each of 200 steps."""

    def step(state, _):
        angle, speed = state
        speed -= 0.05 * (jnp.sin(angle) + friction * speed)
        return (angle + 0.05 * speed, speed), angle

    return jax.lax.scan(step, (1.0, 0.0), length=200)[1]


observed = torch.xlite.from_jax(swing(jnp.float32(0.3)))
friction = torch.zeros((), device="xlite", requires_grad=True)
optimizer = torch.optim.SGD([friction], lr=0.1)

for _ in range(200):
    optimizer.zero_grad()
    (torch.xlite.call_jax(swing, friction) - observed).square().mean().backward()
    optimizer.step()

print(f"friction {torch.xlite.to_jax(friction):.3f}")
