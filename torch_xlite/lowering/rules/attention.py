"""Scaled dot-product attention, for the calls that the CPU gives to its own fused kernel."""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.inference import by_meta
from torch_xlite.lowering.padding import Extent, Padded, Padding
from torch_xlite.lowering.promotion import convert, opmath, widen
from torch_xlite.lowering.registry import Raw, lowers

aten = torch.ops.aten

# A causal call skips the keys that a block of queries cannot see. Each block adds compile time.
MAX_BLOCKS = 4
MIN_BLOCK = 128
# With more scores than this, the queries go through a loop, at least this many at a time.
MAX_SCORES = 1 << 24
MIN_LOOPED = 64


def _infer(op: Any, *args: Any, attn_mask: torch.Tensor | None, scale: float | None) -> Any:
    """The CPU's kernel checks the call on one query and one key. Meta knows its layouts."""
    firsts = (x[:, :, :1] if x.ndim == 4 else x for x in args[:3])
    corner = attn_mask[..., :1, :1] if attn_mask is not None and attn_mask.ndim > 1 else attn_mask
    op(*firsts, *args[3:], attn_mask=corner, scale=scale)
    return by_meta(op, *args, attn_mask=attn_mask, scale=scale)


def _padded(call: Padded) -> Any:
    """Everything has zeros in its padding, and the mask hides the keys that lie there."""
    for name in "qkv":
        call.refuse(name, [1, 3])
    changes = {name: call.filled(name, 0) for name in call.tensors}
    if call.extents["k"].padded([2]):
        k, keys = call.arguments["k"], Extent((1, 1, 1, call.extents["k"].sizes[2]))
        bias = changes.get("attn_mask", jnp.zeros((), k.dtype))
        changes["attn_mask"] = jnp.where(keys.inside((1, 1, 1, k.shape[2])), bias, -jnp.inf)
    return call.run(**changes)


@lowers(
    aten._scaled_dot_product_flash_attention_for_cpu,
    infer=_infer,
    products="matmul",
    padding=Padding(_padded),
)
def attention(
    q: Array,
    k: Array,
    v: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
    drop: "Drop" = lambda _: lambda weights: weights,
) -> tuple[Array, Array]:
    scale = _scale(q, scale)
    k, v = _ungrouped(k, q), _ungrouped(v, q)

    def attend(block: Block) -> tuple[list[Array], list[Array]]:
        scores = block.scores(q, k, scale, attn_mask, causal)
        peak = jnp.max(scores, -1, keepdims=True)
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        weights = jnp.exp(scores - peak)
        total = _total(weights)
        output = _dot(drop(block)(weights), block.keys(v), 3, 2) / total
        return [output, (peak + jnp.log(total))[..., 0]], []

    output, log_total = _in_blocks(attend, q, k, causal)
    return output, log_total


@lowers(
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    infer=by_meta,
    products="matmul",
    padding=Padding(_padded),
)
def attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    output: Array,
    log_total: Raw,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
    drop: "Drop" = lambda _: lambda weights: weights,
) -> tuple[Array, Array, Array]:
    scale, heads = _scale(q, scale), k.shape[1]
    k, v = _ungrouped(k, q), _ungrouped(v, q)

    def pull_back(block: Block) -> tuple[list[Array], list[Array]]:
        scores = block.scores(q, k, scale, attn_mask, causal)
        weights = jnp.exp(scores - block.queries(log_total)[..., None])
        # The output and `log_total` are rounded, and would not cancel where a key has all weight.
        weights = block.once(weights / _total(weights))
        dropped = drop(block)
        grad_weights = dropped(_dot(block.queries(grad), block.keys(v), 3, 3))
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdims=True))
        grad_k = _dot(grad_scores, block.queries(q), 2, 2) * scale
        grad_v = _dot(dropped(weights), block.queries(grad), 2, 2)
        return [_dot(grad_scores, block.keys(k), 3, 2) * scale], [grad_k, grad_v]

    def grouped(x: Array) -> Array:
        return x if heads == k.shape[1] else x.reshape(len(k), heads, -1, *k.shape[2:]).sum(2)

    grad_q, grad_k, grad_v = _in_blocks(pull_back, q, k, causal)
    return grad_q, grouped(grad_k), grouped(grad_v)


class Block(NamedTuple):
    """Some queries, and the first keys, among which are all that those can see."""

    start: Any
    size: int
    reach: int
    repeated: Any = None
    """How many of its first queries the block before has had too."""

    def queries(self, x: Array, axis: int = 2) -> Array:
        if isinstance(self.start, int):
            return lax.slice_in_dim(x, self.start, self.start + self.size, axis=axis)
        return lax.dynamic_slice_in_dim(x, self.start, self.size, axis)

    def keys(self, x: Array, axis: int = 2) -> Array:
        return lax.slice_in_dim(x, 0, self.reach, axis=axis)

    def once(self, weights: Array) -> Array:
        if self.repeated is None:
            return weights
        return jnp.where(jnp.arange(self.size)[:, None] < self.repeated, 0, weights)

    def scores(self, q: Array, k: Array, scale: float, bias: Array | None, causal: bool) -> Array:
        scores = _dot(self.queries(q), self.keys(k), 3, 3) * scale
        if bias is not None:
            bias = self.queries(bias, bias.ndim - 2) if bias.shape[-2] > 1 else bias
            scores += widen(self.keys(bias, bias.ndim - 1) if bias.shape[-1] > 1 else bias)
        if causal:
            query, key = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (2, 3))
            scores = jnp.where(key <= query + self.start, scores, -jnp.inf)
        return scores


Drop = Callable[[Block], Callable[[Array], Array]]
"""For a block, what dropout does to an array with an element for each of its scores."""
Work = Callable[[Block], tuple[list[Array], list[Array]]]
"""Gives arrays with a row for each of the block's queries, and others with one for each key."""


def _in_blocks(work: Work, q: Array, k: Array, causal: bool) -> list[Array]:
    """The first of the arrays joined, and the others added up."""
    length, keys = q.shape[2], k.shape[2]
    size = max(MIN_LOOPED, MAX_SCORES // max(1, q.shape[0] * q.shape[1] * keys))
    if size < length:
        return _in_a_loop(work, length, keys, -(-length // -(-length // size)))
    count = max(1, min(MAX_BLOCKS, length // MIN_BLOCK)) if causal else 1
    ends = [*range(0, length, -(-length // count)), length]
    blocks = (
        Block(a, b - a, min(b, keys) if causal else keys) for a, b in itertools.pairwise(ends)
    )
    joined, added = (zip(*each) for each in zip(*map(work, blocks)))

    def whole(x: Array) -> Array:
        return jnp.pad(x, [(0, 0), (0, 0), (0, keys - x.shape[2]), (0, 0)])

    sums = [functools.reduce(jnp.add, map(whole, parts)) for parts in added]
    return [*(jnp.concatenate(parts, 2) for parts in joined), *sums]


def _in_a_loop(work: Work, length: int, keys: int, size: int) -> list[Array]:
    """Only one block's scores exist at a time. The last block overlaps the one before."""

    def step(sums: list[Array], wanted: Array) -> tuple[list[Array], list[Array]]:
        start = jnp.minimum(wanted, length - size)
        joined, added = work(Block(start, size, keys, wanted - start))
        return list(map(jnp.add, sums, added)), joined

    def end_to_end(x: Array) -> Array:
        rows = lax.collapse(jnp.moveaxis(x[:-1], 0, 2), 2, 4)
        return jnp.concatenate([rows, x[-1, :, :, rows.shape[2] - length :]], 2)

    zeros = [jnp.zeros_like(x) for x in jax.eval_shape(lambda: work(Block(0, size, keys))[1])]
    sums, parts = lax.scan(step, zeros, jnp.arange(0, length, size, dtype=np.int32))
    return [*map(end_to_end, parts), *sums]


def _total(weights: Array) -> Array:
    total = jnp.sum(weights, -1, keepdims=True)
    return jnp.where(total == 0, 1, total)  # A query that may see nothing gives zeros.


def _dot(a: Array, b: Array, axis_a: int, axis_b: int) -> Array:
    """As in PyTorch's kernels, `a` is rounded to a half type of `b`, and the sums are not."""
    numbers = ((axis_a,), (axis_b,)), ((0, 1), (0, 1))
    return lax.dot_general(convert(a, b.dtype), b, numbers, preferred_element_type=opmath(b.dtype))


def _scale(q: Array, scale: float | None) -> float:
    return 1 / math.sqrt(q.shape[-1]) if scale is None else scale


def _ungrouped(x: Array, q: Array) -> Array:
    return x if x.shape[1] == q.shape[1] else jnp.repeat(x, q.shape[1] // x.shape[1], axis=1)
