"""Attention over long sequences, for which ATen's kernel is faster than the rule's loop."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from jax import Array

from torch_xlite.backends.cpu import library
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.lowering.promotion import opmath
from torch_xlite.lowering.rules import attention as rules
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

MIN_KEYS = 512


def _is_long(q: Array, k: Array) -> bool:
    return math.prod(q.shape[:-1]) * k.shape[2] >= rules.MAX_SCORES and k.shape[2] >= MIN_KEYS


def _specs(*arrays: Any) -> dict[int, Spec]:
    return {place: Spec(x.shape, x.dtype) for place, x in enumerate(arrays)}


@kernels.replaces(rules.attention, when=_is_long)
def aten_attention(
    q: Array, k: Array, v: Array, causal: bool, attn_mask: Array | None, scale: float | None
) -> Sequence[Array]:
    op = aten._scaled_dot_product_flash_attention_for_cpu.default
    results = _specs(q, Spec(q.shape[:-1], opmath(q.dtype)))
    return library.call(op, (q, k, v, 0.0, causal, attn_mask, scale), results, 1)


@kernels.replaces(rules.attention_backward, when=_is_long)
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
    arguments = grad, q, k, v, output, log_total, 0.0, causal, attn_mask, scale
    return library.call(op, arguments, _specs(q, k, v), 1)
