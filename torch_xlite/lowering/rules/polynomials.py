"""The orthogonal polynomials of `torch.special`, each by its three-term recurrence."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.lowering.elementwise import binary
from torch_xlite.lowering.promotion import Promote, convert, may_contract

Polynomial = Callable[[Array, Array], Array]
"""Takes `x` and an int64 degree of the same shape."""


def _recur(n: Array, first: Array, step: Callable[[Array, Array, Array], Array]) -> Array:
    """Degree 1 is `first`, and `step` gives degree `k + 1` from `k`, that degree and the last."""

    def unfinished(k: Array, current: Array) -> Array:
        return (k < n) & ~jnp.isnan(current)  # Overflow ends in NaN, long before a huge degree.

    def advance(state: tuple[Array, ...]) -> tuple[Array, ...]:
        k, current, previous = state
        with may_contract():  # As on the CPU. The terms nearly cancel.
            following = step(k.astype(first.dtype), current, previous)
        return k + 1, jnp.where(unfinished(k, current), following, current), current

    start: tuple[Array, ...] = jnp.ones((), n.dtype), first, jnp.ones_like(first)
    result = lax.while_loop(lambda state: unfinished(*state[:2]).any(), advance, start)[1]
    return jnp.where(n == 0, 1, result)


def _chebyshev(slope: int, offset: int) -> Polynomial:
    """The four kinds differ only in degree 1, which is `slope * x + offset`."""

    def polynomial(x: Array, n: Array) -> Array:
        closed = (jnp.abs(x) <= 1) & (n > 8)
        first = slope * x + offset
        recurred = _recur(jnp.where(closed, 0, n), first, lambda _, p, q: 2 * x * p - q)
        # By symmetry the angle is at most a right one, so its sine is accurate at both ends.
        wide = convert(x, np.float64)
        side, angle = jnp.where(x < 0, -1, 1), jnp.arccos(jnp.abs(wide))
        sines = jnp.where(angle == 0, n, jnp.sin(n * angle) / jnp.sin(angle))
        value = jnp.cos(n * angle) + side * ((slope - 1) * wide + offset) * sines
        return jnp.where(closed, jnp.where(n % 2 == 1, side * value, value), recurred)

    return polynomial


def _shifted(polynomial: Polynomial) -> Polynomial:
    return lambda x, n: polynomial(2 * x - 1, n)


def _hermite(scale: int) -> Polynomial:
    def polynomial(x: Array, n: Array) -> Array:
        refused = n > (128 if x.dtype == np.float32 else 512)  # PyTorch's limits.
        value = _recur(
            jnp.where(refused, 0, n), scale * x, lambda k, p, q: scale * x * p - scale * k * q
        )
        return jnp.where(refused, np.nan, value)

    return polynomial


def _laguerre(x: Array, n: Array) -> Array:
    n = jnp.where(x == 0, 0, n)
    return _recur(n, 1 - x, lambda k, p, q: ((2 * k + (1 - x)) * p - k * q) / (k + 1))


def _legendre(x: Array, n: Array) -> Array:
    n = jnp.where(jnp.abs(x) == 1, n % 2, n)
    return _recur(n, x, lambda k, p, q: ((2 * k + 1) * x * p - k * q) / (k + 1))


def _of_any_degree(polynomial: Polynomial) -> Callable[[Array, Array], Array]:
    def rule(x: Array, degree: Array) -> Array:
        x, n = jnp.broadcast_arrays(x, convert(degree, np.int64))
        return jnp.where(n < 0, 0, polynomial(x, n))

    return rule


_KINDS = {
    "t": _chebyshev(1, 0),
    "u": _chebyshev(2, 0),
    "v": _chebyshev(2, -1),
    "w": _chebyshev(2, 1),
}
_POLYNOMIALS = {
    **{f"chebyshev_polynomial_{kind}": p for kind, p in _KINDS.items()},
    **{f"shifted_chebyshev_polynomial_{kind}": _shifted(p) for kind, p in _KINDS.items()},
    "hermite_polynomial_h": _hermite(2),
    "hermite_polynomial_he": _hermite(1),
    "laguerre_polynomial_l": _laguerre,
    "legendre_polynomial_p": _legendre,
}
binary(
    Promote.FLOAT,
    "default",
    **{f"special_{name}": _of_any_degree(p) for name, p in _POLYNOMIALS.items()},
)
