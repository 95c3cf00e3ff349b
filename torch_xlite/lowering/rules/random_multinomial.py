"""Drawing categories by weight."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import philox
from torch_xlite.lowering.checks import require
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Stream, lowers
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def _infer(op: Any, weights: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
    """A miniature would hide that there are too many categories."""
    if weights.ndim != 2 or len(weights) <= 1 or "out" in options:
        return op(weights, *arguments, **options)
    row = op(weights[:1], *arguments, **options)
    return row.new_empty(len(weights), row.shape[1], device="meta")


@lowers(aten.multinomial, promote=Promote.WIDEN, infer=_infer)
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


def log_waits(x: Spec, *, rng: Stream) -> Array:
    wait = functools.partial(philox.exponential, dtype=x.dtype)
    return philox.draw(rng, x.shape, lambda words: jnp.log(wait(words)), costly=True)


def points(x: Spec, *, rng: Stream) -> Array:
    return philox.draw(rng, x.shape, functools.partial(philox.unit, dtype=x.dtype))


def _by_race(weights: Array, count: int, rng: Stream) -> Array:
    """The first to arrive, where each category waits an exponential time at its weight's rate."""
    waits = log_waits(Spec(weights.shape, weights.dtype), rng=rng)
    return lax.top_k(jnp.log(weights) - waits, count)[1]


def _by_search(weights: Array, count: int, rng: Stream) -> Array:
    rows = jnp.atleast_2d(weights).astype(np.float64)
    ends = jnp.cumsum(rows / rows.max(-1, keepdims=True), -1)  # Unscaled, it could overflow.
    search = jax.vmap(functools.partial(jnp.searchsorted, side="right"))
    chosen = search(ends / ends[:, -1:], points(Spec((len(ends), count), ends.dtype), rng=rng))
    return chosen.reshape(*weights.shape[:-1], count)
