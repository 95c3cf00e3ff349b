"""Running sums, products and extremes along a dimension."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.candidates import step
from torch_xlite.lowering.padding import along
from torch_xlite.lowering.promotion import Promote, convert, is_inexact, widen
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.shapes import axis
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

Scan = Callable[[Array, int], Array]


def _scan(function: Scan, x: Array, dim: int) -> Array:
    return function(x, axis(dim, x.ndim)) if x.ndim else x


@step
def accumulate(op: Any, function: Scan, x: Array, dim: int) -> Array:
    """In double precision, as on the CPU."""
    wide = jnp.promote_types(x.dtype, np.float64) if is_inexact(x.dtype) else x.dtype
    return _scan(function, convert(x, wide), dim)


@lowers(aten.cumsum, padding=along(x=0))
def cumsum(x: Array, dim: int, *, out: Spec) -> Array:
    return accumulate(aten.cumsum.default, lax.cumsum, widen(convert(x, out.dtype)), dim)


@lowers(aten.cumprod, padding=along(x=1))
def cumprod(x: Array, dim: int, *, out: Spec) -> Array:
    return accumulate(aten.cumprod.default, lax.cumprod, widen(convert(x, out.dtype)), dim)


@lowers(aten.logcumsumexp, aten._logcumsumexp, promote=Promote.WIDEN)
def logcumsumexp(x: Array, dim: int) -> Array:
    function = _complex_logcumsumexp if x.dtype.kind == "c" else lax.cumlogsumexp
    return accumulate(aten.logcumsumexp.default, function, x, dim)


def _complex_logcumsumexp(x: Array, dim: int) -> Array:
    """One element after another, since the order decides the logarithm's multiple of 2πi."""

    def add(total: Array, term: Array) -> tuple[Array, Array]:
        rises = term.real >= total.real
        large, small = jnp.where(rises, term, total), jnp.where(rises, total, term)
        total = jnp.where(small.real == -np.inf, large, large + jnp.log1p(jnp.exp(small - large)))
        return total, total

    terms = jnp.moveaxis(x, dim, 0)
    return jnp.moveaxis(lax.scan(add, jnp.full_like(terms[0], -np.inf), terms)[1], 0, dim)


def _extremes(op: Any, function: Scan, x: Array, dim: int) -> tuple[Array, Array]:
    if x.ndim == 0:
        return x, jnp.zeros((), np.int64)
    x = x.astype(np.uint8) if x.dtype == bool else x
    return running_extreme(op, function, x, axis(dim, x.ndim))


@step
def running_extreme(op: Any, function: Scan, x: Array, dim: int) -> tuple[Array, Array]:
    """The values, and the last place at which each was met."""
    met = (x == function(x, dim)) | (x != x)
    places = lax.cummax(jnp.where(met, lax.broadcasted_iota(np.int64, x.shape, dim), 0), dim)
    return jnp.take_along_axis(x, places, dim, mode="clip"), places


@lowers(aten.cummax, promote=Promote.WIDEN)
def cummax(x: Array, dim: int) -> tuple[Array, Array]:
    return _extremes(aten.cummax.default, lax.cummax, x, dim)


@lowers(aten.cummin, promote=Promote.WIDEN)
def cummin(x: Array, dim: int) -> tuple[Array, Array]:
    return _extremes(aten.cummin.default, lax.cummin, x, dim)
