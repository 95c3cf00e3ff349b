"""What a GPU does otherwise than the portable rules."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from torch_xlite.lowering import precision
from torch_xlite.lowering.candidates import Kernels
from torch_xlite.lowering.rules import attention as rules

MAX_WIDTH = 128

kernels = Kernels()
with_cudnn_attention = Kernels()
"""For Ampere and later."""


def tensor_float() -> str:
    return "tensorfloat32"


for _table in (kernels, with_cudnn_attention):
    _table.replaces(precision.of_products, when=lambda allowed: allowed.tf32)(tensor_float)


def _suits_cudnn(q: Array, k: Array, causal: bool, attn_mask: Array | None) -> bool:
    """With a mask, it would give NaN for a query that may see nothing."""
    fits = q.dtype in (jnp.float16, jnp.bfloat16) and q.shape[3] % 8 == 0 < q.shape[3] <= MAX_WIDTH
    return (
        fits and attn_mask is None and q.shape[2] > 1 and (not causal or q.shape[2] == k.shape[2])
    )


def _cudnn(causal: bool, scale: float | None) -> Callable[..., Any]:
    def attend(*qkv: Array) -> tuple[Array, ...]:
        q, k, v = (x.swapaxes(1, 2) for x in qkv)
        results = jax.nn.dot_product_attention(
            q, k, v, scale=scale, is_causal=causal, implementation="cudnn", return_residual=True
        )
        return tuple(x.swapaxes(1, 2) for x in results)

    return attend


@with_cudnn_attention.replaces(rules.attention, when=_suits_cudnn)
def cudnn_attention(q: Array, k: Array, v: Array, causal: bool, scale: float | None) -> Any:
    return _cudnn(causal, scale)(q, k, v)


@with_cudnn_attention.replaces(rules.attention_backward, when=_suits_cudnn)
def cudnn_attention_backward(
    grad: Array, q: Array, k: Array, v: Array, causal: bool, scale: float | None
) -> Any:
    """JAX has no public way to the gradient alone. XLA merges a forward pass that it has twice."""
    return jax.vjp(_cudnn(causal, scale), q, k, v, has_aux=True)[1](grad)
