"""Attention with dropout, in linear memory: the backward pass draws each block's mask again.

The mask is the one that `dropout` would draw for the whole array of weights.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from torch_xlite.lowering import philox
from torch_xlite.lowering.registry import Raw, Stream, lowers
from torch_xlite.lowering.rules.attention import Block, Drop, attention, attention_backward

_COMMON = (
    "Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor seed, Tensor offset, float p, bool causal,"
    " float? scale"
)
torch.library.define("xlite::dropout_attention", f"({_COMMON}) -> (Tensor, Tensor)")
torch.library.define(
    "xlite::dropout_attention_backward",
    f"({_COMMON}, Tensor grad, Tensor log_total) -> (Tensor, Tensor, Tensor)",
)


def _infer(_: Any, q: Tensor, k: Tensor, v: Tensor, *__: Any) -> tuple[Tensor, Tensor]:
    if k.shape != v.shape:
        raise RuntimeError(f"key and value must have one shape, but have {k.shape} and {v.shape}")
    wide = torch.promote_types(q.dtype, torch.float32)
    return q.new_empty(q.shape, device="meta"), q.new_empty(q.shape[:3], dtype=wide, device="meta")


@lowers(torch.ops.xlite.dropout_attention, infer=_infer, products="matmul")
def dropout_attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    seed: Raw,
    offset: Raw,
    p: float,
    causal: bool,
    scale: float | None,
) -> tuple[Array, Array]:
    drop = _dropping(q, k, Stream.of((seed, offset)), p)
    return attention(q, k, v, p, causal, attn_mask=mask, scale=scale, drop=drop)


def _infer_backward(_: Any, *arguments: Any) -> tuple[Tensor, ...]:
    return tuple(torch.empty_like(x, device="meta") for x in arguments[:3])


@lowers(torch.ops.xlite.dropout_attention_backward, infer=_infer_backward, products="matmul")
def dropout_attention_backward(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None,
    seed: Raw,
    offset: Raw,
    p: float,
    causal: bool,
    scale: float | None,
    grad: Array,
    log_total: Raw,
) -> tuple[Array, Array, Array]:
    drop = _dropping(q, k, Stream.of((seed, offset)), p)
    options: Any = {"attn_mask": mask, "scale": scale, "drop": drop}
    return attention_backward(grad, q, k, v, grad, log_total, p, causal, **options)


def _dropping(q: Array, k: Array, rng: Stream, p: float) -> Drop:
    rows = lax.iota(np.uint64, math.prod(q.shape[:3])).reshape(*q.shape[:3], 1)

    def drop(block: Block) -> Callable[[Array], Array]:
        elements = block.queries(rows) * np.uint64(k.shape[2]) + lax.iota(np.uint64, block.reach)
        kept = lax.optimization_barrier(philox.keeps(philox.blocks_at(rng, elements), 1 - p))
        return lambda x: x * kept * jnp.asarray(1 / (1 - p), x.dtype)

    return drop
