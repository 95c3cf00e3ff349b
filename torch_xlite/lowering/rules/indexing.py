"""Reading at indices that are tensors, and both directions of `x[indices]`."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import Bounds, require
from torch_xlite.lowering.padding import IGNORED, Extent, Padded, Padding
from torch_xlite.lowering.promotion import convert, opmath, widen
from torch_xlite.lowering.registry import Raw, decomposes, lowers
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.lowering.shapes import axis, extent

aten = torch.ops.aten

Indices = Sequence[torch.Tensor | None]


def dim_bounds(
    x: Any,
    dim: int,
    index: Any,
    error: type[Exception] = IndexError,
    negative: bool = False,
    prefix: str = "",
) -> list[Bounds]:
    """The bounds of an index along one dimension, which may be allowed to count from the end."""
    size = extent(x.shape, dim)
    text = f"index {{}} is out of bounds for dimension {axis(dim, x.ndim)} with size {size}"
    return [Bounds(index, -size if negative else 0, size, prefix + text, error)]


def select_bounds(x: Any, dim: int, index: Any, *_: Any) -> list[Bounds]:
    return [Bounds(index, 0, extent(x.shape, dim), "index out of range in self")]


def gather_bounds(x: Any, dim: int, index: Any, *_: Any) -> list[Bounds]:
    return dim_bounds(x, dim, index, RuntimeError)


def flat_bounds(x: Any, index: Any, *_: Any) -> list[Bounds]:
    size = int(np.prod(x.shape))
    text = f"out of range: tried to access index {{}} on a tensor of {size} elements."
    return [Bounds(index, -size, size, text)]


@lowers(aten.index_select, bounds=select_bounds, padding=IGNORED)
def index_select(x: Array, dim: int, index: Raw) -> Array:
    return jnp.take(x, index.reshape(-1), axis(dim, x.ndim), mode="clip") if x.ndim else x


@lowers(aten.gather, bounds=gather_bounds, padding=IGNORED)
def gather(x: Array, dim: int, index: Raw, *, sparse_grad: bool = False) -> Array:
    x, picks = jnp.atleast_1d(x, index)
    dim = axis(dim, x.ndim)
    # The index may be smaller than x in the other dimensions.
    x = lax.slice(x, [0] * x.ndim, (*picks.shape[:dim], x.shape[dim], *picks.shape[dim + 1 :]))
    return jnp.take_along_axis(x, picks, dim, mode="clip").reshape(index.shape)


@lowers(aten.take, bounds=flat_bounds)
def take(x: Array, index: Raw) -> Array:
    return x.ravel()[index]


def _padded_source(call: Padded) -> Array:
    x, mask = jnp.broadcast_arrays(call.arguments["x"], call.arguments["mask"])
    source = call.extents["source"]
    packed = source.pack(call.arguments["source"])
    return call.run(x=x, mask=call.out.fill(mask, False), source=packed, extent=source)


@lowers(aten.masked_scatter, padding=Padding(_padded_source, True))
def masked_scatter(x: Array, mask: Raw, source: Array, *, extent: Extent | None = None) -> Array:
    x, mask = jnp.broadcast_arrays(x, mask)
    taken = jnp.cumsum(mask.ravel(), dtype=np.int64)
    count = extent.count() if extent else source.size
    require(taken[-1] <= count, "Number of elements of source < number of ones in mask")
    return jnp.where(mask, take(source, taken - 1).reshape(x.shape), x) if source.size else x


def _is_mask(index: torch.Tensor | None) -> bool:
    return index is not None and index.dtype in (torch.bool, torch.uint8)


def _has_no_mask(x: torch.Tensor, indices: Indices, *_: Any) -> bool:
    return not any(map(_is_mask, indices))


def _needs_no_count(x: torch.Tensor, indices: Indices, values: torch.Tensor, *_: Any) -> bool:
    """Whether there is no mask, or a lone one that selects places for the same values."""
    given = [(dim, index) for dim, index in enumerate(indices) if index is not None]
    if len(given) != 1 or not _is_mask(given[0][1]):
        return _has_no_mask(x, indices)
    dim, mask = given[0]
    trailing = x.ndim - dim - mask.ndim
    return trailing < 0 or values.ndim <= trailing or values.shape[-1 - trailing] == 1


def _index_bounds(x: Any, indices: Sequence[Any], *_: Any) -> list[Bounds]:
    return [
        bounds
        for dim, index in enumerate(indices)
        if index is not None and not _is_mask(index)
        for bounds in dim_bounds(x, dim, index, negative=True)
    ]


def subscript(indices: Sequence[Array | None]) -> tuple[Array | slice, ...]:
    """JAX adds a dimension's size to a negative index, in the index's dtype, where it must fit."""
    return tuple(slice(None) if index is None else index.astype(np.int64) for index in indices)


def from_front(index: Array, size: Any) -> Array:
    """JAX would count a negative index from the end of the padding."""
    index = index.astype(np.int64)
    return jnp.where(index < 0, index + size, index)


def outside(index: Array, extent: Extent | None, x: Array) -> Array:
    """With a place beyond all of `x` in its padding, where nothing is then written."""
    return extent.fill(index.astype(np.int64), x.size) if extent else index


def _padded_index(call: Padded) -> Array:
    pairs = zip(call.arguments["indices"], call.extents["x"].sizes)
    return call.run(indices=[None if i is None else from_front(i, size) for i, size in pairs])


def _padded_put(call: Padded) -> Array:
    x, indices = call.arguments["x"], call.arguments["indices"]
    if any(index is not None and index.dtype in (bool, np.uint8) for index in indices):
        return call.run()
    each = zip(indices, call.extents["indices"], call.extents["x"].sizes)
    indices = [None if i is None else outside(from_front(i, size), e, x) for i, e, size in each]
    return call.run(indices=indices)


@lowers(
    aten.index.Tensor, when=_has_no_mask, bounds=_index_bounds, padding=Padding(_padded_index, True)
)
def index(x: Array, indices: Sequence[Raw | None]) -> Array:
    return x[subscript(indices)]


_PUTS = (aten.index_put, aten.index_put_, aten._index_put_impl, aten._index_put_impl_)


@lowers(*_PUTS, when=_needs_no_count, bounds=_index_bounds, padding=Padding(_padded_put, True))
def index_put(
    x: Array, indices: Sequence[Raw | None], values: Raw, accumulate: bool, unsafe: bool = False
) -> Array:
    values = convert(values, x.dtype)
    for dim, mask in enumerate(indices):
        if mask is not None and mask.dtype in (bool, np.uint8):
            trailing = x.ndim - dim - mask.ndim
            values = lax.broadcast_to_rank(values, dim + 1 + trailing)
            values = values.reshape(*values.shape[:dim], *[1] * mask.ndim, *values.shape[dim + 1 :])
            mask = mask.reshape(*mask.shape, *[1] * trailing)
            return jnp.where(mask, jnp.add(x, values) if accumulate else values, x)
    if accumulate:
        return add_at(x, subscript(indices), values)
    return x.at[subscript(indices)].set(values)


def add_at(x: Array, places: Any, values: Array) -> Array:
    """`x[places] += values`, where repeated places all count."""
    if x.dtype == bool:
        return x.at[places].max(values)
    places = places if isinstance(places, tuple) else (places,)
    dims = [dim for dim, index in enumerate(places) if not isinstance(index, slice)]
    if opmath(x.dtype) != x.dtype and dims and dims[-1] - dims[0] < len(dims):
        joined = lax.collapse(x, dims[0], dims[-1] + 1)
        index = jnp.zeros((), np.int64)
        for dim in dims if x.size else ():
            place = from_front(places[dim], x.shape[dim])
            index = jnp.where(place < x.shape[dim], index * x.shape[dim] + place, x.size)
        if x.size and 0 < 8 * index.size < joined.shape[dims[0]]:
            return _add_to_few(joined, dims[0], index, values).reshape(x.shape)
    return widen(x).at[places].add(widen(values))


def _add_to_few(x: Array, dim: int, index: Array, values: Array) -> Array:
    """Only the slices that change are widened. Each is summed at the first place that names it."""
    before, after = (slice(None),) * dim, x.shape[dim + 1 :]
    values = jnp.broadcast_to(values, (*x.shape[:dim], *index.shape, *after))
    index = index.ravel()
    ordered, order = lax.sort_key_val(index, jnp.arange(index.size))
    first = (*before, order[jnp.searchsorted(ordered, index)])
    old = widen(x[(*before, index)])
    sums = old.at[first].add(widen(values).reshape(old.shape))
    return x.at[(*before, index)].set(convert(sums[first], x.dtype))


def _check_masks(op: OpOverload, x: torch.Tensor, indices: Indices, *_: Any, **__: Any) -> Any:
    """Check each mask alone, since placeholders select nothing and so broadcast with nothing."""
    dim = 0
    for mask in indices:
        if mask is not None and _is_mask(mask):
            aten.index(x, [*[None] * dim, mask])
            dim += mask.ndim - 1
        dim += 1
    return x


def _without_masks(indices: Indices) -> list[torch.Tensor | None]:
    return [
        part
        for index in indices
        for part in (
            index.nonzero().unbind(1) if index is not None and _is_mask(index) else [index]
        )
    ]


@decomposes(aten.index.Tensor, aten.index.Tensor_out, reads_values=True, infer=_check_masks)
def index_by_masks(x: torch.Tensor, indices: Indices, **_: Any) -> torch.Tensor:
    return aten.index(x, _without_masks(indices))


@decomposes(*_PUTS, reads_values=True, infer=_check_masks)
def index_put_by_masks(
    x: torch.Tensor, indices: Indices, values: torch.Tensor, accumulate: bool, unsafe: bool = False
) -> torch.Tensor:
    return aten.index_put(x, _without_masks(indices), values, accumulate)
