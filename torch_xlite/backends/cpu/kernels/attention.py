"""Attention by ATen's kernel, which keeps each block of scores in the cache."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jax import Array

from torch_xlite.backends.cpu import library
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.backends.cpu.library import Cut
from torch_xlite.lowering.promotion import opmath
from torch_xlite.lowering.rules import attention as rules
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

MIN_SCORES = 1 << 17
BLOCK = 512
"""The keys that ATen takes at a time. In a causal call the rule skips smaller blocks."""


def _is_large(q: Array, k: Array, causal: bool) -> bool:
    keys = k.shape[2]
    scores = math.prod(q.shape[:-1]) * keys
    if scores >= rules.MAX_SCORES and keys >= BLOCK:
        return True
    skips_more = causal and BLOCK // 2 < keys < 2 * BLOCK
    return scores >= MIN_SCORES and q.dtype == "f4" and q.shape[2] > 1 and not skips_more


@kernels.replaces(rules.attention, when=_is_large)
def aten_attention(
    q: Array, k: Array, v: Array, causal: bool, attn_mask: Array | None, scale: float | None
) -> Sequence[Array]:
    op = aten._scaled_dot_product_flash_attention_for_cpu.default
    results = q, Spec(q.shape[:-1], opmath(q.dtype))
    return _call(op, (q, k, v), k.shape[1], causal, attn_mask, scale, results)


@kernels.replaces(rules.attention_backward, when=_is_large)
def aten_attention_backward(
    grad: Array,
    q: Array,
    k: Array,
    v: Array,
    output: Array,
    log_total: Array,
    causal: bool,
    attn_mask: Array | None,
    scale: float | None,
) -> Sequence[Array]:
    op = aten._scaled_dot_product_flash_attention_for_cpu_backward.default
    arrays = grad, q, k, v, output, log_total
    return _call(op, arrays, k.shape[1], causal, attn_mask, scale, (q, k, v))


def _call(
    op: OpOverload,
    arrays: Sequence[Array],
    heads: int,
    causal: bool,
    mask: Array | None,
    scale: float | None,
    results: Sequence[Any],
) -> list[Array]:
    """In pieces of the batch, or else of the keys' `heads`, if the threads can share those."""
    batch, own = len(arrays[0]), mask is not None and math.prod(mask.shape[:-2]) > 1
    rows = batch if own else batch * heads
    count = library.pieces(rows, math.prod(results[0].shape) * results[0].dtype.itemsize)
    if rows % library.threads() and rows < 4 * library.threads():
        count = 1

    def folded(shape: Sequence[int]) -> tuple[int, ...]:
        return rows, shape[1] * batch // rows, *shape[2:]

    cut = [Cut(x.reshape(folded(x.shape))) for x in arrays]
    bias = Cut(mask) if mask is not None and own and len(mask) > 1 else mask
    specs = {place: Spec(folded(x.shape), x.dtype) for place, x in enumerate(results)}
    found = library.call(op, (*cut, 0.0, causal, bias, scale), specs, count)
    return [x.reshape(like.shape) for x, like in zip(found, results)]
