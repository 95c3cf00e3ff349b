"""The p-norm distances between all pairs of rows, and their gradients."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.matrices import broadcast_batches
from torch_xlite.lowering.registry import lowers
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

# XLA may store the differences before it sums them, so no more than these exist at once.
_MOST_DIFFERENCES = 1 << 20


def _by_rows(function: Callable[..., Array], x: Array, y: Array, *more: Array) -> Array:
    """For each row of `x`, the function of its differences from `y` and of that row of `more`."""
    x, y, *others = broadcast_batches(x, y, *more)
    rows = [jnp.moveaxis(a, -2, 0) for a in (x, *others)]

    def one(row: list[Array]) -> Array:
        return function(row[0][..., None, :] - y, *row[1:])

    if y.size * x.shape[-2] <= _MOST_DIFFERENCES:
        return jax.vmap(one, out_axes=-2)(rows)
    return jnp.moveaxis(lax.map(one, rows, batch_size=max(_MOST_DIFFERENCES // y.size, 1)), 0, -2)


@lowers(aten._cdist_forward)
def cdist(x: Array, y: Array, p: Any, compute_mode: int | None = None) -> Array:
    return _by_rows(lambda difference: jnp.linalg.norm(difference, p, -1), x, y)


@lowers(aten._cdist_backward)
def cdist_backward(
    grad: Array, x: Array, y: Array, p: float, distances: Array, *, out: Spec
) -> Array:
    if grad.size == 0:
        return jnp.zeros(*out)

    def pull(difference: Array, grad: Array, distance: Array) -> Array:
        return (grad[..., None] * _slope(difference, distance[..., None], p)).sum(-2)

    return _by_rows(pull, x, y, grad, distances)


def _slope(difference: Array, distance: Array, p: float) -> Array:
    """The derivative of the distance, taken as zero where it has none."""
    if p == 0:
        return jnp.zeros_like(difference)
    if p == 1:
        return jnp.sign(difference)
    if p == math.inf:
        return jnp.sign(difference) * (jnp.abs(difference) == distance)
    share = difference / distance
    slope = share if p == 2 else jnp.sign(share) * jnp.abs(share) ** (p - 1)
    return jnp.where((distance == 0) | (difference == 0), 0, slope)


def _place(i: Array, j: Array, count: int) -> Array:
    """Where `pdist` puts the pair of rows `i < j`."""
    return i * (2 * count - i - 3) // 2 + j - 1


@lowers(aten._pdist_forward)
def pdist(x: Array, p: float, *, out: Spec) -> Array:
    count, place = len(x), jnp.arange(out.size)
    middle = count - 0.5
    i = (middle - jnp.sqrt(middle**2 - 1 - 2 * place.astype(np.float64))).astype(np.int64)
    return cdist(x, x, p)[i, place - _place(i, 0 * i, count)]


@lowers(aten._pdist_backward)
def pdist_backward(grad: Array, x: Array, p: float, distances: Array, *, out: Spec) -> Array:
    if grad.size == 0:
        return jnp.zeros(*out)
    i, j = jnp.indices((len(x), len(x)))
    place = _place(jnp.minimum(i, j), jnp.maximum(i, j), len(x))
    grad, distances = (jnp.where(i == j, 0, pairs[place]) for pairs in (grad, distances))
    return cdist_backward(grad, x, x, p, distances, out=out)
