"""Drawing categories by weight."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import philox
from torch_xlite.lowering.checks import require
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Stream, lowers

aten = torch.ops.aten


@lowers(aten.multinomial, promote=Promote.WIDEN)
def multinomial(weights: Array, count: int, replacement: bool, *, rng: Stream) -> Array:
    invalid = "invalid multinomial distribution"
    repeats = replacement and count > 1
    if repeats:
        require(weights >= 0, f"{invalid} (encountering probability entry < 0)")
        require(weights < np.inf, f"{invalid} (encountering probability entry = infinity or NaN)")
    else:
        require(
            (weights >= 0) & (weights < np.inf),
            "probability tensor contains either `inf`, `nan` or element < 0",
        )
    require(jnp.any(weights != 0, -1), f"{invalid} (sum of probabilities <= 0)")
    return (_by_search if repeats else _by_race)(weights, count, rng)


def _by_race(weights: Array, count: int, rng: Stream) -> Array:
    """The first to arrive, where each category waits an exponential time at its weight's rate."""
    wait = functools.partial(philox.exponential, dtype=weights.dtype)
    log_wait = philox.draw(rng, weights.shape, lambda words: jnp.log(wait(words)), costly=True)
    return lax.top_k(jnp.log(weights) - log_wait, count)[1]


def _by_search(weights: Array, count: int, rng: Stream) -> Array:
    rows = jnp.atleast_2d(weights).astype(np.float64)
    ends = jnp.cumsum(rows / rows.max(-1, keepdims=True), -1)  # Unscaled, it could overflow.
    points = philox.draw(rng, (len(ends), count), functools.partial(philox.unit, dtype=np.float64))
    search = jax.vmap(functools.partial(jnp.searchsorted, side="right"))
    chosen = search(ends / ends[:, -1:], points)
    return chosen.reshape(*weights.shape[:-1], count)
