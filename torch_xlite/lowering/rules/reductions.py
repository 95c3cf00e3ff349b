"""Sums, extremes, norms and moments over any dimensions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from torch_xlite.lowering import means
from torch_xlite.lowering.elementwise import quotient
from torch_xlite.lowering.padding import (
    Extent,
    Padded,
    Padding,
    along,
    filling,
    highest,
    lowest,
    told,
)
from torch_xlite.lowering.promotion import Promote, convert, is_inexact, widen
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.shapes import axes
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

Dims = int | Sequence[int] | None


@lowers(aten.sum.default, aten.sum.dim_IntList, padding=along(x=0))
def sum_(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Spec) -> Array:
    x = widen(convert(x, out.dtype))
    total = jnp.sum(x, axes(dim, x.ndim), keepdims=keepdim)
    # XLA may give a lone -0 back as it is.
    return jnp.where(total == 0, 0, total) if total.size == x.size else total


@lowers(aten.nansum, padding=along(x=0))
def nansum(x: Array, dim: Dims, keepdim: bool, *, out: Spec) -> Array:
    return sum_(jnp.where(x == x, x, jnp.zeros_like(x)), dim, keepdim, out=out)


@lowers(aten.count_nonzero.dim_IntList, padding=along(x=0))
def count_nonzero(x: Array, dim: Dims, *, out: Spec) -> Array:
    return sum_(x != 0, dim, out=out)


@lowers(aten.hash_tensor)
def hash_tensor(x: Array, dim: Dims, *, keepdim: bool, mode: int, out: Spec) -> Array:
    wide = convert(x, np.float64 if is_inexact(x.dtype) else np.int64)
    bits = lax.bitcast_convert_type(wide, np.uint64)
    return lax.reduce_xor(bits, axes(dim, x.ndim)).reshape(out.shape)


@lowers(aten.mean.default, aten.mean.dim, padding=told())
def mean(
    x: Array, dim: Dims = None, keepdim: bool = False, *, out: Spec, extent: Extent | None = None
) -> Array:
    extent, reduced = extent or Extent(x.shape), axes(dim, x.ndim)
    total = sum_(extent.fill(x, 0, reduced), dim, keepdim, out=out)
    return quotient(total, jnp.asarray(extent.count(reduced), total.dtype))


@lowers(
    aten.logsumexp,
    promote=Promote.FLOAT,
    when=lambda x, *_: not x.is_complex(),
    padding=along(x=-np.inf),
)
def logsumexp(x: Array, dim: Dims, keepdim: bool, *, out: Spec) -> Array:
    peak = jnp.max(x, axes(dim, x.ndim), keepdims=True, initial=-np.inf)
    peak = jnp.where(jnp.isinf(peak), 0, peak)
    total = jnp.sum(jnp.exp(x - peak), axes(dim, x.ndim), keepdims=True)
    return (jnp.log(total) + peak).reshape(out.shape)


@lowers(aten.prod.default, aten.prod.dim_int, padding=along(x=1))
def prod(x: Array, dim: Dims = None, keepdim: bool = False, *, out: Spec) -> Array:
    x = widen(convert(x, out.dtype))
    return jnp.prod(x, axes(dim, x.ndim), keepdims=keepdim)


def _extreme_on_host(largest: bool, x: Tensor, dim: Any = (), keepdim: bool = False) -> Tensor:
    """The rules rank 0 above -0. ATen gives either, according to where they lie in its vectors."""
    extreme, negative = (x.amax, torch.all) if largest else (x.amin, torch.any)
    found = extreme(dim, keepdim)
    if found.all():
        return found
    signs = negative(x.signbit(), None if dim in ((), []) else dim, keepdim)
    return torch.where(signs, -found.abs(), found.abs())


def _extremes_on_host(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    dims = () if dim is None else dim
    return tuple(_extreme_on_host(largest, x, dims, keepdim) for largest in (False, True))


@lowers(
    aten.amax,
    aten.max.default,
    host=partial(_extreme_on_host, True),
    host_if=is_inexact,
    padding=along(True, x=lowest),
)
def amax(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.max(x, axes(dim, x.ndim), keepdims=keepdim)


@lowers(
    aten.amin,
    aten.min.default,
    host=partial(_extreme_on_host, False),
    host_if=is_inexact,
    padding=along(True, x=highest),
)
def amin(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.min(x, axes(dim, x.ndim), keepdims=keepdim)


def _padded_extremes(call: Padded) -> tuple[Array, Array]:
    dims = axes(call.arguments.get("dim"), call.arguments["x"].ndim)
    low, high = (call.run(x=call.filled("x", value, dims)) for value in (highest, lowest))
    return low[0], high[1]


@lowers(
    aten.aminmax,
    aten._aminmax.default,
    aten._aminmax.dim,
    host=_extremes_on_host,
    host_if=is_inexact,
    padding=Padding(_padded_extremes, True),
)
def aminmax(x: Array, dim: int | None = None, keepdim: bool = False) -> tuple[Array, Array]:
    return amin(x, dim, keepdim), amax(x, dim, keepdim)


@lowers(aten.any.default, aten.any.dim, aten.any.dims, padding=filling(True, x=0))
def any_(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return jnp.any(x != 0, () if dim == () else axes(dim, x.ndim), keepdims=keepdim)


@lowers(aten.all.default, aten.all.dim, aten.all.dims, padding=filling(True, x=1))
def all_(x: Array, dim: Dims = None, keepdim: bool = False) -> Array:
    return ~any_(x == 0, dim, keepdim)


def _padded_search(loser: Any, call: Padded) -> Array:
    """Without a dimension, the result is a place in row-major order."""
    x, extent = call.arguments["x"], call.extents["x"]
    if call.arguments["dim"] is not None:
        return call.run(x=extent.fill(x, loser))
    return call.run(
        x=Extent((extent.count(),)).fill(extent.pack(x).ravel(), loser).reshape(x.shape)
    )


@lowers(aten.argmax, padding=Padding(partial(_padded_search, lowest), True))
def argmax(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmax(x, dim if x.ndim else None, keepdims=keepdim)


@lowers(aten.argmin, padding=Padding(partial(_padded_search, highest), True))
def argmin(x: Array, dim: int | None = None, keepdim: bool = False) -> Array:
    return jnp.argmin(x, dim if x.ndim else None, keepdims=keepdim)


def _with_values(x: Array, places: Array, dim: int, keepdim: bool) -> tuple[Array, Array]:
    """The elements at these places, so a zero keeps its sign, and the places."""
    if x.ndim == 0:
        return x, places
    values = jnp.take_along_axis(x, places, dim, mode="clip")
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


@lowers(aten.max.dim, padding=along(True, x=lowest))
def max_dim(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return _with_values(x, argmax(x, dim, True), dim, keepdim)


@lowers(aten.min.dim, padding=along(True, x=highest))
def min_dim(x: Array, dim: int, keepdim: bool = False) -> tuple[Array, Array]:
    return _with_values(x, argmin(x, dim, True), dim, keepdim)


@lowers(aten.var_mean.correction, promote=Promote.WIDEN, padding=told())
def var_mean(
    x: Array,
    dim: Dims = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    extent: Extent | None = None,
) -> tuple[Array, Array]:
    """In double precision, as on the CPU, so that squares neither overflow nor vanish."""
    if x.dtype.kind == "c":
        real, imag = (
            var_mean(part, dim, correction=correction, keepdim=keepdim, extent=extent)
            for part in (x.real, x.imag)
        )
        return real[0] + imag[0], lax.complex(real[1], imag[1])
    x, reduced, extent = convert(x, np.float64), axes(dim, x.ndim), extent or Extent(x.shape)
    average = means.mean(x, reduced, extent)
    squares = jnp.sum(jnp.square(extent.fill(x - average, 0, reduced)), reduced, keepdims=keepdim)
    freedom = jnp.maximum(0, extent.count(reduced) - (1 if correction is None else correction))
    return squares / freedom, average.reshape(squares.shape)


def _lower_spread(op: Any, results: Callable[[Array, Array], Any]) -> None:
    """`results` takes the variance and the mean."""

    @lowers(op, promote=Promote.WIDEN, padding=told())
    def spread(
        x: Array, dim: Dims, *, correction: float | None, keepdim: bool, extent: Any = None
    ) -> Any:
        return results(*var_mean(x, dim, correction=correction, keepdim=keepdim, extent=extent))


_lower_spread(aten.var.correction, lambda variance, _: variance)
_lower_spread(aten.std.correction, lambda variance, _: jnp.sqrt(variance))
_lower_spread(aten.std_mean.correction, lambda variance, average: (jnp.sqrt(variance), average))


def _padded_norm(call: Padded) -> Array:
    order = call.arguments["order"]
    return call.run(x=call.filled("x", 0 if order is None or order >= 0 else np.inf))


@lowers(aten.norm.ScalarOpt_dim, aten.norm.ScalarOpt_dim_dtype, padding=Padding(_padded_norm))
def norm(x: Array, order: float | None, dim: Dims, keepdim: bool, *, out: Spec) -> Array:
    return vector_norm(x, 2 if order is None else order, dim, keepdim, out=out)


@lowers(aten.linalg_vector_norm, padding=Padding(_padded_norm))
def vector_norm(x: Array, order: float, dim: Dims, keepdim: bool, *, out: Spec) -> Array:
    x = widen(convert(x, jnp.promote_types(x.dtype, out.dtype)))
    over: dict[str, Any] = {"axis": axes(dim, x.ndim), "keepdims": keepdim}
    if _count(x, dim) == 1 and order != 0:
        return jnp.abs(x).reshape(out.shape)
    if order == 2:
        return jnp.sqrt(_abs_squared(x).sum(**over))
    if order == math.inf:
        return jnp.abs(x).max(**over, initial=0)
    if order == -math.inf:
        return jnp.abs(x).min(**over, initial=math.inf)
    if order == 0:
        return (x != 0).sum(**over)
    return (jnp.abs(x) ** order).sum(**over) ** (1 / order)


def _count(x: Array, dim: Dims) -> int:
    return math.prod(x.shape[axis] for axis in axes(dim, x.ndim))


def _abs_squared(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if x.dtype.kind == "c" else x * x
