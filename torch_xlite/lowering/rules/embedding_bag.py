"""Sums, means and maxima over bags of a table's rows.

An index that is padding, or that lies past the last bag, is put in the bag after the last, which
every scatter here drops.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering.checks import Bounds, require
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Raw, decomposes, lowers
from torch_xlite.lowering.rules.embedding import embedding, embedding_backward
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

SUM, MEAN, MAX = range(3)


def _bags(offsets: Array, count: int) -> Array:
    """The bag of each of `count` indices."""
    return jnp.cumsum(jnp.zeros(count, np.int32).at[offsets].add(1, mode="drop")) - 1


def _rows(table: Array, indices: Array) -> Array:
    if table.size == 0:
        return jnp.zeros((*indices.shape, table.shape[1]), table.dtype)
    return embedding(table, indices)


def _bounds(table: Any, indices: Any, offsets: Any, *_: Any) -> list[Bounds]:
    index = "embedding_bag: Expected idx >= 0 && idx < num_embeddings but found idx to be {}"
    count = indices.shape[0]
    offset = f"offsets can not be negative or greater than input's length {count} but got {{}}"
    return [
        Bounds(indices, 0, table.shape[0], index, RuntimeError),
        Bounds(offsets, 0, count + 1, offset, RuntimeError),
    ]


@lowers(
    aten._embedding_bag, aten._embedding_bag_forward_only, promote=Promote.WIDEN, bounds=_bounds
)
def embedding_bag(
    table: Array,
    indices: Raw,
    offsets: Raw,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array | None,
    include_last_offset: bool,
    padding: int,
    *,
    outs: tuple[Spec, ...],
) -> list[Array]:
    require(offsets[:1] == 0, "offsets[0] has to be 0, but got {}", value=offsets[:1])
    require(offsets[:-1] <= offsets[1:], "offsets must not decrease")
    count, bags = outs[0].shape[0], _bags(offsets, len(indices))
    counted, rows = jnp.where(indices == padding, count, bags), _rows(table, indices)
    sizes = jax.ops.segment_sum(jnp.ones_like(bags), counted, count)
    if mode == MAX:
        result, chosen = _largest(rows, indices, counted, count)
    else:
        rows = rows if weights is None else rows * weights[:, None]
        result, chosen = jax.ops.segment_sum(rows, counted, count), jnp.zeros_like(sizes)
    if mode == MEAN:
        result /= jnp.maximum(sizes, 1)[:, None].astype(result.dtype)
    # The CPU leaves out, or pads, whichever of these its own backward does not need.
    return [result, *map(_resized, (bags, sizes * (mode != SUM), chosen), outs[1:])]


def _resized(x: Array, out: Spec) -> Array:
    return jnp.pad(x.ravel()[: out.size], (0, max(out.size - x.size, 0))).reshape(out.shape)


def _largest(rows: Array, indices: Array, bags: Array, count: int) -> tuple[Array, Array]:
    """Each bag's maxima, and the first index that has each. Both are 0 for an empty bag."""
    if rows.size == 0 or count == 0:
        return jnp.zeros((count, rows.shape[1])), jnp.zeros((count, rows.shape[1]), np.int64)
    places = jnp.arange(len(rows), dtype=np.int32)
    # PyTorch keeps the first row until another is greater, so only there does a NaN win.
    is_first = places == jax.ops.segment_min(places, bags, count)[bags]
    keys = jnp.where(jnp.isnan(rows), jnp.where(is_first[:, None], np.inf, -np.inf), rows)
    is_top = keys == jax.ops.segment_max(keys, bags, count)[bags]
    best = jax.ops.segment_min(jnp.where(is_top, places[:, None], len(rows)), bags, count)
    values = jnp.take_along_axis(rows, best, 0, mode="fill", fill_value=0)
    return values, jnp.take(indices, best, mode="fill", fill_value=0)


def _infer_backward(op: Any, grad: Any, *arguments: Any) -> Any:
    named = dict(zip((declared.name for declared in op._schema.arguments[1:]), arguments))
    return grad.new_empty(named["num_weights"], grad.shape[1], device="meta")


def _backward_on_host(grad: Any, indices: Any, *arguments: Any) -> Any:
    """The CPU's kernel divides a row by the frequency of another, so that is done here."""
    *before, rows, by_frequency = arguments[:6]
    total = aten._embedding_bag_backward(grad, indices, *before, rows, False, *arguments[6:])
    return total / indices.bincount(minlength=rows).clamp(1)[:, None] if by_frequency else total


@lowers(
    aten._embedding_bag_backward,
    promote=Promote.WIDEN,
    infer=_infer_backward,
    host=_backward_on_host,
    when=lambda *arguments: not arguments[9],
)
def embedding_bag_backward(
    grad: Array,
    indices: Raw,
    offsets: Raw,
    _: Spec,
    sizes: Raw,
    chosen: Raw,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    weights: Array | None,
    padding: int,
    *,
    out: Spec,
) -> Array:
    bags = _bags(offsets, len(indices))
    options = rows, by_frequency, mode, weights, padding
    return dense_backward(grad, indices, bags, sizes, chosen, *options, out=out)


@decomposes(aten._embedding_bag_backward, reads_values=True, infer=_infer_backward)
def sparse_backward(grad: Any, indices: Any, offsets: Any, _: Any, sizes: Any, *rest: Any) -> Any:
    _, rows, by_frequency, mode, _, weights, padding = rest
    places = torch.arange(len(indices), dtype=offsets.dtype, device=grad.device)
    bags = torch.searchsorted(offsets, places, right=True) - 1
    terms = (grad / sizes[: len(grad), None].clamp(1) if mode == MEAN else grad)[bags]
    terms = terms if weights is None else terms * weights[:, None]
    return aten.embedding_sparse_backward(terms, indices, rows, padding, by_frequency)


@lowers(aten._embedding_bag_dense_backward, promote=Promote.WIDEN, infer=_infer_backward)
def dense_backward(
    grad: Array,
    indices: Raw,
    bags: Raw,
    sizes: Raw,
    chosen: Raw,
    rows: int,
    by_frequency: bool,
    mode: int,
    weights: Array | None,
    padding: int,
    *,
    out: Spec,
) -> Array:
    count, sizes = len(grad), sizes[: len(grad), None]
    if mode == MAX:
        places = jnp.where(sizes > 0, chosen.astype(np.int64), rows), jnp.arange(grad.shape[1])
        return jnp.zeros(out.shape, grad.dtype).at[places].add(grad, mode="drop")
    grad = _rows(grad / jnp.maximum(sizes, 1).astype(grad.dtype) if mode == MEAN else grad, bags)
    grad = grad if weights is None else grad * weights[:, None]
    indices = jnp.where(bags < count, indices, padding)
    return embedding_backward(grad, indices, rows, padding, by_frequency, out=out)


@lowers(aten._embedding_bag_per_sample_weights_backward, promote=Promote.WIDEN)
def weights_backward(
    grad: Array, table: Array, indices: Raw, offsets: Raw, _: Spec, mode: int, padding: int
) -> Array:
    bags = _bags(offsets, len(indices))
    products = (_rows(grad, bags) * _rows(table, indices)).sum(1)
    return jnp.where((indices != padding) & (bags < len(grad)), products, 0)
