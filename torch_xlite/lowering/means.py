"""Means that are exact for constant data, whose variance is then exactly zero.

A sum of equal terms is rounded, and a normalization magnifies what that leaves of `x - mean`. So
the terms are the differences from a pivot, which takes no further pass over the data.
"""

from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from torch_xlite.lowering.padding import Extent


def pivot(x: Array, axes: Sequence[int], extent: Extent | None = None) -> Array:
    """A value to measure the elements from. It has size 1 along the axes.

    It is the median of two elements and zero, so one outlier cannot swamp the other elements.
    """
    kept = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    if x.size == 0:
        return jnp.zeros(kept, x.dtype)
    middle = [size // 2 if axis in axes else 0 for axis, size in enumerate(x.shape)]
    for axis in extent.padded(axes) if extent else ():
        middle[axis] = 1  # A padded dimension has at least two elements.
    a = lax.slice(x, [0] * x.ndim, kept)
    b = lax.slice(x, middle, [start + size for start, size in zip(middle, kept)])
    nearer = jnp.where(jnp.abs(a) < jnp.abs(b), a, b)
    return jnp.where(((a < 0) == (b < 0)) & jnp.isfinite(nearer), nearer, 0)


def mean(x: Array, axes: Sequence[int], extent: Extent | None = None) -> Array:
    """The mean of a real array. It has size 1 along the axes, which count from the front."""
    extent = extent or Extent(x.shape)
    origin = pivot(x, axes, extent)
    total = extent.fill(x - origin, 0, axes).sum(axes, keepdims=True)
    offset = total / jnp.asarray(extent.count(axes), x.dtype)
    return lax.optimization_barrier(origin + offset)  # Or each reader finds the pivot again.
