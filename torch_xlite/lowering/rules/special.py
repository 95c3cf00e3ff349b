"""Gamma, zeta and error functions."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from jax.scipy.special import ndtri

from torch_xlite.lowering.candidates import step
from torch_xlite.lowering.elementwise import binary, unary
from torch_xlite.lowering.promotion import Promote, convert
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.rules.transcendental import log1p

aten = torch.ops.aten


def in_double(function: Callable[..., Array]) -> Callable[..., Array]:
    """For a function that in float32 would be out by tens to thousands of ulps."""
    return lambda *args: function(*jnp.broadcast_arrays(*(convert(x, np.float64) for x in args)))


@step
def costly_function(op: Any, function: Callable[[Array], Array], x: Array) -> Array:
    return in_double(function)(x)


def costly(**functions: Callable[[Array], Array]) -> None:
    """Register functions that need double precision, and so are worth a backend's own kernel."""
    for name, function in functions.items():
        bound = functools.partial(costly_function, getattr(aten, name).default, function)
        unary(Promote.FLOAT, **{name: bound})


def _lgamma(x: Array) -> Array:
    return jnp.where((x == 1) | (x == 2), 0, lax.lgamma(x))


def _digamma(x: Array) -> Array:
    return jnp.where(x == 0, -1 / x, jnp.where(x == np.inf, x, lax.digamma(x)))


@lowers(aten.polygamma, promote=Promote.FLOAT)
def polygamma(n: int, x: Array) -> Array:
    x = convert(x, np.float64)
    if n == 0:
        return _digamma(x)
    if n == 1:
        right = jnp.where(x == np.inf, 0, lax.zeta(2.0, jnp.maximum(x, 1 - x)))
        return jnp.where(x < 0.5, (np.pi / jnp.sin(np.pi * x)) ** 2 - right, right)
    factorial = float(math.factorial(n)) if n <= 170 else math.inf
    return (-1) ** (n + 1) * factorial * _zeta(jnp.full_like(x, n + 1), x)


def _zeta(x: Array, q: Array) -> Array:
    # XLA sums nine terms, wherever they start. The terms left of zero are a difference of two sums.
    starts = jnp.stack([jnp.where(q > 0, q, q - jnp.floor(q)), jnp.ceil(q) - q, 1 - q])
    sums = lax.zeta(jnp.broadcast_to(x, starts.shape), starts)
    # A huge exponent overflows in XLA, and leaves only the first term.
    right, left, beyond = jnp.where(jnp.isnan(sums) & (starts < np.inf) & (x > 1), starts**-x, sums)
    sign = (-1.0) ** x
    value = jnp.where(q > 0, right, right + sign * left - sign * beyond)
    pole = (x == 1) | ((q <= 0) & (q == jnp.floor(q)))
    return jnp.select([x < 1, pole, q == np.inf], [np.nan, np.inf, np.nan], value)


def _incomplete_gamma(function: Callable[[Array, Array], Array], side: int) -> Callable[..., Array]:
    """`side` is 1 for the upper part and -1 for the lower.

    JAX's series takes about sqrt(a) terms, and for a huge `a` never ends. Temme's uniform expansion
    (DLMF 8.12) takes over there.
    """

    def rule(a: Array, x: Array) -> Array:
        large, excess = a > 1e5, x / a - 1
        eta = jnp.sign(excess) * jnp.sqrt(2 * (excess - jnp.log1p(excess)))
        eta = jnp.clip(eta, -1, 1)  # Beyond that, all has underflowed.
        first = jnp.polyval(np.array([1 / 2835, 1 / 864, -2 / 135, 1 / 12, -1 / 3]), eta)
        series = first - (1 / 540 + eta / 288) / a
        rest = jnp.exp(-a * eta * eta / 2) / jnp.sqrt(2 * np.pi * a) * series
        expansion = lax.erfc(side * eta * jnp.sqrt(a / 2)) / 2 + side * rest
        value = jnp.where(large, expansion, function(jnp.where(large, 1, a), x))

        none, whole = (x == 0) | (a == np.inf), ((a == 0) & (x > 0)) | (x == np.inf)
        undefined = (a < 0) | (x < 0) | ((a == x) & none)
        return jnp.select([undefined, none, whole], [np.nan, side > 0, side < 0], value)

    return rule


def _erfcx(x: Array) -> Array:
    # JAX's gives 0 near 26.6, where erfc underflows. This is Laplace's continued fraction.
    fraction = x
    for k in range(8, 0, -1):
        fraction = x + k / 2 / fraction
    return jnp.where(x > 15, 1 / math.sqrt(np.pi) / fraction, jnp.exp(x * x) * lax.erfc(x))


def _log_ndtr(x: Array) -> Array:
    t = x * math.sqrt(0.5)
    return jnp.where(x < -1, jnp.log(_erfcx(-t) / 2) - t * t, log1p(-lax.erfc(t) / 2))


costly(
    lgamma=_lgamma,
    digamma=_digamma,
    erfc=lax.erfc,
    erfinv=lax.erf_inv,
    special_erfcx=_erfcx,
    special_ndtri=ndtri,
    special_log_ndtr=_log_ndtr,
)
binary(
    Promote.FLOAT,
    "default",
    igamma=in_double(_incomplete_gamma(lax.igamma, -1)),
    igammac=in_double(_incomplete_gamma(lax.igammac, 1)),
    special_zeta=in_double(_zeta),
)
