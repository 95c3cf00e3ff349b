"""How a gamma or beta draw moves with its parameter while its quantile is held, for `rsample`."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.registry import lowers

aten = torch.ops.aten

_MOST_TERMS = 10_000
"""The terms needed grow as the root of the parameters, so this serves up to 10**8 and beyond."""
_STEP = 1e-30
"""An imaginary step gives the derivative where the loop can see it. It can converge later than the
value, which is exact after b terms if b is an integer."""


@lowers(aten._standard_gamma_grad)
def standard_gamma_grad(alpha: Array, x: Array) -> Array:
    return lax.random_gamma_grad(*jnp.broadcast_arrays(alpha.astype(float), x.astype(float)))


@lowers(aten._dirichlet_grad)
def dirichlet_grad(x: Array, alpha: Array, total: Array) -> Array:
    """dx/dalpha / (1 - x), for x drawn from Beta(alpha, total - alpha).

    dx/dalpha is -(dF/dalpha) / density. JAX's `betainc` has no derivative in its parameters.
    """
    x, alpha, total = jnp.broadcast_arrays(*(each.astype(float) for each in (x, alpha, total)))
    # The continued fraction converges on the left of the mean, so the right is mirrored.
    left = x < (alpha + 1) / (total + 2)
    a = jnp.where(left, alpha, total - alpha)
    y, da = jnp.where(left, x, 1 - x), left.astype(float)
    stepped = _beta_fraction(
        lax.complex(a, da * _STEP), lax.complex(total - a, (1 - da) * _STEP), y
    )
    fraction, slope = stepped.real, stepped.imag / _STEP
    # F(y) is y**a * (1 - y)**b / (a * B(a, b)) * fraction.
    of_prefix = jnp.log(x) - da / a - lax.digamma(alpha) + lax.digamma(total)
    return jnp.where(x == 0, 0, jnp.where(left, -x, x) / a * (fraction * of_prefix + slope))


def _beta_fraction(a: Array, b: Array, x: Array) -> Array:
    """The continued fraction of the incomplete beta function (DLMF 8.17.22), by Lentz's method."""

    def advance(state: Any) -> Any:
        m, c, d, value, _ = state
        even = m * (b - m) * x / ((a + 2 * m - 1) * (a + 2 * m))
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        before = value
        for term in (even, odd):
            c, d = 1 + term / c, 1 / (1 + term * d)
            value *= c * d
        change = value / before - 1
        return m + 1, c, d, value, jnp.abs(change.real) + jnp.abs(change.imag) / _STEP

    def unfinished(state: Any) -> Array:
        return (state[4] > 1e-10).any() & (state[0] < _MOST_TERMS)

    d, ones = 1 / (1 - (a + b) * x / (a + 1)), jnp.ones_like(x)
    return lax.while_loop(unfinished, advance, (np.float64(1), ones + 0j, d, d, ones))[3]
