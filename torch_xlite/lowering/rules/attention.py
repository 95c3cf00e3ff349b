"""Scaled dot-product attention, for the calls that the CPU gives to its own fused kernel."""

import math
from collections.abc import Iterator
from typing import Any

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


@lowers(aten._scaled_dot_product_flash_attention_for_cpu, infer=_infer, padding=Padding(_padded))
def attention(
    q: Array,
    k: Array,
    v: Array,
    dropout: float,
    causal: bool,
    *,
    attn_mask: Array | None,
    scale: float | None,
) -> tuple[Array, Array]:
    scale = _scale(q, scale)
    k, v = _ungrouped(k, q), _ungrouped(v, q)
    outputs, totals = [], []
    for rows, columns in _blocks(q, k, causal):
        scores = _masked(_dot(q[rows], k[columns], 3, 3) * scale, attn_mask, causal, rows, columns)
        peak = jnp.max(scores, -1, keepdims=True)
        peak = jnp.where(peak == -jnp.inf, 0, peak)
        weights = jnp.exp(scores - peak)
        total = _total(weights)
        outputs.append(_dot(weights, v[columns], 3, 2) / total)
        totals.append((peak + jnp.log(total))[..., 0])
    return jnp.concatenate(outputs, 2), jnp.concatenate(totals, 2)


@lowers(
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
    infer=by_meta,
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
) -> tuple[Array, Array, Array]:
    scale, heads = _scale(q, scale), k.shape[1]
    k, v = _ungrouped(k, q), _ungrouped(v, q)
    grad_q, grad_k, grad_v = [], [], []
    for rows, columns in _blocks(q, k, causal):
        scores = _masked(_dot(q[rows], k[columns], 3, 3) * scale, attn_mask, causal, rows, columns)
        weights = jnp.exp(scores - log_total[rows][..., None])
        grad_weights = _dot(grad[rows], v[columns], 3, 3)
        # The output and `log_total` are rounded, and would not cancel where a key has all weight.
        weights /= _total(weights)
        grad_scores = weights * (grad_weights - (weights * grad_weights).sum(-1, keepdims=True))
        grad_q.append(_dot(grad_scores, k[columns], 3, 2) * scale)
        grad_k.append(_dot(grad_scores, q[rows], 2, 2) * scale)
        grad_v.append(_dot(weights, grad[rows], 2, 2))

    def gathered(parts: list[Array]) -> Array:
        padded = [jnp.pad(x, [(0, 0), (0, 0), (0, k.shape[2] - x.shape[2]), (0, 0)]) for x in parts]
        total = sum(padded[1:], padded[0])
        return (
            total if heads == k.shape[1] else total.reshape(len(k), heads, -1, *k.shape[2:]).sum(2)
        )

    return jnp.concatenate(grad_q, 2), gathered(grad_k), gathered(grad_v)


Block = tuple[slice, slice, slice]


def _blocks(q: Array, k: Array, causal: bool) -> Iterator[tuple[Block, Block]]:
    """Indices of a block of queries, and of the keys that it can see."""
    length = q.shape[2]
    count = max(1, min(MAX_BLOCKS, length // MIN_BLOCK)) if causal else 1
    size = -(-length // count)
    for start in range(0, length, size):
        end = min(start + size, length)
        yield np.s_[:, :, start:end], np.s_[:, :, 0 : min(end, k.shape[2]) if causal else None]


def _masked(scores: Array, bias: Array | None, causal: bool, rows: Block, columns: Block) -> Array:
    if bias is not None:
        bias = bias[..., rows[2], :] if bias.shape[-2] > 1 else bias
        scores = scores + widen(bias[..., columns[2]] if bias.shape[-1] > 1 else bias)
    if causal:
        query, key = (lax.broadcasted_iota(np.int32, scores.shape, axis) for axis in (2, 3))
        scores = jnp.where(key <= query + rows[2].start, scores, -jnp.inf)
    return scores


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
