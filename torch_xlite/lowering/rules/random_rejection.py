"""Gamma, Dirichlet, Poisson and binomial: distributions that need a loop.

Each element retries on turns of its own Philox counter, so it does not depend on its neighbours.
All work is in float64, since the tests for acceptance subtract large logarithms.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import philox
from torch_xlite.lowering.checks import require
from torch_xlite.lowering.padding import BY_POSITION
from torch_xlite.lowering.registry import Stream, lowers

aten = torch.ops.aten

_SMALL_MEAN = 10
"""Counts with a smaller mean are drawn by inversion, and the rest by transformed rejection."""
_MOST_TERMS = 128
"""Ends an inversion whose terms, once rounded, do not quite add up to 1."""


def _until_accepted(
    rng: Stream, wanted: Array, propose: Callable[[philox.Words], tuple[Array, Array]]
) -> Array:
    """Each wanted element's first accepted proposal, from turn 1 on. The others are zero."""

    def retry(state: tuple[Array, Array]) -> tuple[Array, Array]:
        turn, values = state
        proposal, accepted = propose(philox.blocks(rng, wanted.shape, turn))
        return turn + 1, jnp.where(jnp.isnan(values) & accepted, proposal, values)

    start = jnp.ones((), np.uint64), jnp.where(wanted, np.nan, np.float64(0))
    return lax.while_loop(lambda state: jnp.isnan(state[1]).any(), retry, start)[1]


def _log_of_gamma(alpha: Array, rng: Stream) -> Array:
    """Marsaglia and Tsang, "A Simple Method for Generating Gamma Variables".

    It gives the logarithm, because draws for a small shape underflow.
    """
    require(alpha >= 0, "invalid gamma concentration, expected it to be non-negative")
    alpha = alpha.astype(np.float64)
    d = jnp.where(alpha < 1, alpha + 1, alpha) - 1 / 3

    def propose(words: philox.Words) -> tuple[Array, Array]:
        z = philox.normal(words[:2], np.float64)
        log_v = 3 * jnp.log1p(z * lax.rsqrt(9 * d))  # NaN, and so refused, where v is negative.
        log_ratio = z * z / 2 + d * (log_v - jnp.expm1(log_v))
        return log_v, -philox.exponential(words[2:], np.float64) < log_ratio

    log_v = _until_accepted(rng, (alpha >= 0) & (alpha < np.inf), propose)
    shrink = philox.exponential(philox.blocks(rng, alpha.shape), np.float64) / alpha
    return jnp.log(d) + log_v - jnp.where(alpha < 1, shrink, 0)


@lowers(aten._standard_gamma, padding=BY_POSITION)
def standard_gamma(alpha: Array, *, rng: Stream) -> Array:
    return jnp.maximum(jnp.exp(_log_of_gamma(alpha, rng)), jnp.finfo(alpha.dtype).tiny)


def finite_log_of_gamma(alpha: Array, *, rng: Stream) -> Array:
    return jnp.maximum(_log_of_gamma(alpha, rng), np.finfo(np.float64).min)


@lowers(aten._sample_dirichlet)
def dirichlet(alpha: Array, *, rng: Stream) -> Array:
    logs = finite_log_of_gamma(alpha, rng=rng)
    shares = jax.nn.softmax(jnp.atleast_1d(logs)).reshape(alpha.shape)
    limits = jnp.finfo(alpha.dtype)
    return jnp.clip(shares, limits.tiny, 1 - limits.epsneg)


def _by_inversion(rng: Stream, wanted: Array, first: Array, ratio: Callable[..., Array]) -> Array:
    """A count whose probabilities are `first` at 0, and at `k` are `ratio(k)` times the last."""

    def add_term(state: Any) -> Any:
        k, term, rest, count = state
        term *= ratio(k)
        return k + 1, term, rest - term, count + (rest >= 0)

    def unfinished(state: Any) -> Array:
        return (state[2] >= 0).any() & (state[0] < _MOST_TERMS)

    rest = jnp.where(wanted, philox.unit(philox.blocks(rng, wanted.shape), np.float64) - first, -1)
    start = np.float64(1), first, rest, jnp.zeros_like(first)
    return lax.while_loop(unfinished, add_term, start)[3]


def _by_transformed_rejection(
    rng: Stream,
    wanted: Array,
    log_mass: Callable[[Array], Array],
    *,
    a: Array,
    b: Array,
    centre: Array,
    height: Array,
    squeeze: Array,
) -> Array:
    """Hörmann's method. `log_mass` is -inf where a count is impossible."""

    def propose(words: philox.Words) -> tuple[Array, Array]:
        u, v = philox.signed_unit(words[:2], np.float64) / 2, philox.unit(words[2:], np.float64)
        edge = 0.5 - jnp.abs(u)
        k = jnp.floor((2 * a / edge + b) * u + centre)
        surely = (edge >= 0.07) & (v <= squeeze)
        return k, surely | (jnp.log(v * height / (a / (edge * edge) + b)) < log_mass(k))

    return _until_accepted(rng, wanted, propose)


def _log_factorial(k: Array) -> Array:
    return jnp.where(k < 0, np.inf, lax.lgamma(k + 1))


@lowers(aten.poisson, padding=BY_POSITION)
def poisson(rate: Array, *, rng: Stream) -> Array:
    """Hörmann, "The Transformed Rejection Method for Generating Poisson Random Variables"."""
    require(rate >= 0, "invalid Poisson rate, expected rate to be non-negative")
    rate = rate.astype(np.float64)
    small = rate < _SMALL_MEAN
    b = 0.931 + 2.53 * jnp.sqrt(rate)
    many = _by_transformed_rejection(
        rng,
        ~small & (rate < np.inf),
        lambda k: k * jnp.log(rate) - rate - _log_factorial(k),
        a=0.02483 * b - 0.059,
        b=b,
        centre=rate + 0.43,
        height=1.1239 + 1.1328 / (b - 3.4),
        squeeze=0.9277 - 3.6224 / (b - 2),
    )
    few = _by_inversion(rng, small & (rate > 0), jnp.exp(-rate), lambda k: rate / k)
    return jnp.where(small, few, jnp.where(rate < np.inf, many, rate))


@lowers(aten.binomial, padding=BY_POSITION)
def binomial(count: Array, prob: Array, *, rng: Stream) -> Array:
    """Hörmann, "The Generation of Binomial Random Variates"."""
    n, prob = jnp.broadcast_arrays(jnp.floor(count.astype(np.float64)), prob.astype(np.float64))
    valid = (n >= 0) & (n < np.inf), (prob >= 0) & (prob <= 1)
    require(valid[0], "invalid binomial count, expected it to be finite and non-negative")
    require(valid[1], "invalid binomial probability, expected it to be in [0, 1]")
    p = jnp.minimum(prob, 1 - prob)  # The rarer outcome is counted.
    small, wanted = n * p < _SMALL_MEAN, valid[0] & valid[1]
    odds, deviation = p / (1 - p), jnp.sqrt(n * p * (1 - p))

    def log_weight(k: Array) -> Array:
        return k * jnp.log(odds) - _log_factorial(k) - _log_factorial(n - k)

    at_mode = log_weight(jnp.floor((n + 1) * p))
    b = 1.15 + 2.53 * deviation
    many = _by_transformed_rejection(
        rng,
        wanted & ~small,
        lambda k: log_weight(k) - at_mode,
        a=0.0248 * b + 0.01 * p - 0.0873,
        b=b,
        centre=n * p + 0.5,
        height=(2.83 + 5.1 / b) * deviation,
        squeeze=0.92 - 4.2 / b,
    )
    none = jnp.exp(n * jnp.log1p(-p))
    few = _by_inversion(rng, wanted & small, none, lambda k: odds * (n - k + 1) / k)
    rare = jnp.where(small, jnp.minimum(few, n), many)
    return jnp.where(prob > 0.5, n - rare, rare)
