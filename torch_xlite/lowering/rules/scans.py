"""Running sums, products and extremes along a dimension."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.promotion import Promote, convert, widen
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.shapes import axis
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

Scan = Callable[[Array, int], Array]


def _scan(function: Scan, x: Array, dim: int) -> Array:
    return function(x, axis(dim, x.ndim)) if x.ndim else x


@lowers(aten.cumsum)
def cumsum(x: Array, dim: int, *, out: Spec) -> Array:
    return _scan(lax.cumsum, widen(convert(x, out.dtype)), dim)


@lowers(aten.cumprod)
def cumprod(x: Array, dim: int, *, out: Spec) -> Array:
    return _scan(lax.cumprod, widen(convert(x, out.dtype)), dim)


@lowers(aten.logcumsumexp, aten._logcumsumexp, promote=Promote.WIDEN)
def logcumsumexp(x: Array, dim: int) -> Array:
    return _scan(lambda x, along: lax.associative_scan(jnp.logaddexp, x, axis=along), x, dim)


def _running_extreme(function: Scan, x: Array, dim: int) -> tuple[Array, Array]:
    """The values, and the last place at which each was met."""
    if x.ndim == 0:
        return x, jnp.zeros((), np.int64)
    x, dim = x.astype(np.uint8) if x.dtype == bool else x, axis(dim, x.ndim)
    values = function(x, dim)
    places = lax.broadcasted_iota(np.int64, x.shape, dim)
    return values, lax.cummax(jnp.where((x == values) | (x != x), places, 0), dim)


@lowers(aten.cummax, promote=Promote.WIDEN)
def cummax(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(lax.cummax, x, dim)


@lowers(aten.cummin, promote=Promote.WIDEN)
def cummin(x: Array, dim: int) -> tuple[Array, Array]:
    return _running_extreme(lax.cummin, x, dim)
