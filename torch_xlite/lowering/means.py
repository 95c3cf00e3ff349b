"""Means that are exact for constant data, whose variance is then exactly zero.

A sum of equal terms is rounded, and a normalization magnifies what that leaves of `x - mean`. So
the terms are the differences from a pivot, which takes no further pass over the data.
"""

import math
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax


def pivot(x: Array, axes: Sequence[int]) -> Array:
    """A value to measure the elements from. It has size 1 along the axes.

    It is the median of two elements and zero, so one outlier cannot swamp the other elements.
    """
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.size == 0:
        return jnp.zeros(kept, x.dtype)
    middle = [size // 2 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    a = lax.slice(x, [0] * x.ndim, kept)
    b = lax.slice(x, middle, [start + size for start, size in zip(middle, kept)])
    nearer = jnp.where(jnp.abs(a) < jnp.abs(b), a, b)
    return jnp.where(((a < 0) == (b < 0)) & jnp.isfinite(nearer), nearer, 0)


def mean(x: Array, axes: Sequence[int]) -> Array:
    """The mean of a real array. It has size 1 along the axes, which count from the front."""
    origin = pivot(x, axes)
    offset = (x - origin).sum(axes, keepdims=True) / math.prod(x.shape[axis] for axis in axes)
    return lax.optimization_barrier(origin + offset)  # Or each reader finds the pivot again.
