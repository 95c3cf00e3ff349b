"""Writing at indices along one dimension, and combining the values that meet."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.elementwise import scaled
from torch_xlite.lowering.padding import Padded, Padding
from torch_xlite.lowering.promotion import convert, convert_checked, is_inexact, widen
from torch_xlite.lowering.registry import Raw, Scalar, lowers
from torch_xlite.lowering.rules.indexing import (
    add_at,
    dim_bounds,
    flat_bounds,
    from_front,
    gather_bounds,
    outside,
    select_bounds,
    subscript,
)
from torch_xlite.lowering.shapes import axis

aten = torch.ops.aten

_OLD_NAMES = {"add": "sum", "multiply": "prod"}


def _padded(call: Padded) -> Array:
    x, extent = call.arguments["x"], call.extents["x"]
    index = from_front(
        call.arguments["index"], extent.sizes[call.arguments["dim"]] if x.ndim else 1
    )
    return call.run(index=outside(index, call.extents["index"], x))


_PADDING = Padding(_padded)


def _combine(
    x: Array, places: Any, values: Array, reduce: str | None, include_self: bool = True
) -> Array:
    if reduce is None:
        return x.at[places].set(values)
    if not include_self:
        # Any one of the values is as good a start for an extreme as the identity is.
        start = {"sum": 0, "mean": 0, "prod": 1}.get(reduce, values)
        x = x.at[places].set(jnp.asarray(start, x.dtype))
    if reduce == "sum":
        return add_at(x, places, values)
    if reduce == "mean":
        count = jnp.maximum(jnp.full(x.shape, int(include_self)).at[places].add(1), 1)
        total = add_at(widen(x), places, values)
        return total / count.astype(total.dtype) if is_inexact(x.dtype) else total // count
    if reduce == "prod" and x.dtype != bool:
        return widen(x).at[places].multiply(widen(values))
    return x.at[places].max(values) if reduce == "amax" else x.at[places].min(values)


@lowers(aten.scatter_reduce.two, bounds=gather_bounds, padding=_PADDING)
def scatter_reduce(
    x: Array, dim: int, index: Raw, source: Raw, reduce: str | None, *, include_self: bool = True
) -> Array:
    if index.size == 0:
        return x
    index = jnp.atleast_1d(index).astype(np.int64)
    if source.ndim:  # It may be larger than the index.
        source = lax.slice(source, [0] * source.ndim, index.shape)
    # One flat position costs less to build and to read than one coordinate for each dimension.
    places = jnp.zeros_like(index)
    for each, size in enumerate(x.shape):
        along = each == axis(dim, x.ndim)
        places = places * size + (index if along else lax.broadcasted_iota(int, index.shape, each))
    return _combine(x.ravel(), places, convert(source, x.dtype), reduce, include_self).reshape(
        x.shape
    )


@lowers(
    aten.scatter.src,
    aten.scatter.value,
    aten.scatter.reduce,
    aten.scatter.value_reduce,
    bounds=gather_bounds,
    padding=_PADDING,
)
def scatter(x: Array, dim: int, index: Raw, source: Raw, *, reduce: str | None = None) -> Array:
    return scatter_reduce(x, dim, index, source, reduce and _OLD_NAMES[reduce])


@lowers(aten.scatter_add, bounds=gather_bounds, padding=_PADDING)
def scatter_add(x: Array, dim: int, index: Raw, source: Raw) -> Array:
    return scatter_reduce(x, dim, index, source, "sum")


@lowers(aten.index_reduce, bounds=select_bounds, padding=_PADDING)
def index_reduce(
    x: Array, dim: int, index: Raw, source: Raw, reduce: str | None, *, include_self: bool = True
) -> Array:
    if index.size == 0:
        return x
    places = subscript([*[None] * axis(dim, x.ndim), index.reshape(-1)])
    return _combine(jnp.atleast_1d(x), places, source, reduce, include_self).reshape(x.shape)


@lowers(aten.index_add, bounds=select_bounds, padding=_PADDING)
def index_add(x: Array, dim: int, index: Raw, source: Raw, *, alpha: Scalar = 1) -> Array:
    return index_reduce(x, dim, index, scaled(source, alpha), "sum")


def _copy_bounds(x: Any, dim: int, index: Any, _: Any) -> list[Bounds]:
    return dim_bounds(x, dim, index, prefix="index_copy_(): ")


def _fill_bounds(x: Any, dim: int, index: Any, _: Any) -> list[Bounds]:
    return dim_bounds(x, dim, index, negative=True)


@lowers(aten.index_copy, bounds=_copy_bounds, padding=_PADDING)
@lowers(aten.index_fill.int_Scalar, bounds=_fill_bounds, padding=_PADDING)
def index_copy(x: Array, dim: int, index: Raw, source: Raw) -> Array:
    source = convert(source, x.dtype)
    if index.size == 1 and x.size and source.ndim == x.ndim > 0:
        # One step of a decoder's cache. A scatter would transpose the whole cache, twice.
        return lax.dynamic_update_slice_in_dim(x, source, index.reshape(()), dim % x.ndim)
    return index_reduce(x, dim, index, source, None)


@lowers(aten.index_fill.int_Tensor, bounds=_fill_bounds, padding=_PADDING)
def index_fill_from_tensor(x: Array, dim: int, index: Raw, value: Raw) -> Array:
    return index_copy(x, dim, index, convert_checked(value, x.dtype))


@lowers(aten.put, bounds=flat_bounds)
def put(x: Array, index: Raw, source: Raw, accumulate: bool) -> Array:
    return index_reduce(x.ravel(), 0, index, source.ravel(), "sum" if accumulate else None).reshape(
        x.shape
    )
