"""Convolutions of every kind, and their gradients."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering.inference import by_two_samples
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.shapes import per_dim

aten = torch.ops.aten

Ints = Sequence[int]


@lowers(aten.convolution, promote=Promote.WIDEN, infer=by_two_samples(0))
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
) -> Array:
    rank = x.ndim - 2
    stride, padding, dilation, extra = (
        per_dim(values, rank) for values in (stride, padding, dilation, output_padding)
    )
    if transposed:
        reach = [d * (k - 1) for d, k in zip(dilation, weight.shape[2:])]
        edges = [(r - p, r - p + e) for r, p, e in zip(reach, padding, extra)]
        weight = weight.reshape(groups, weight.shape[0] // groups, *weight.shape[1:]).swapaxes(1, 2)
        weight = jnp.flip(lax.collapse(weight, 0, 2), range(2, x.ndim))
        y = lax.conv_general_dilated(x, weight, [1] * rank, edges, stride, dilation, None, groups)
    else:
        edges = [(p, p) for p in padding]
        y = lax.conv_general_dilated(x, weight, stride, edges, None, dilation, None, groups)
    return y if bias is None else y + bias.reshape(-1, *[1] * rank)


@lowers(aten.convolution_backward, promote=Promote.WIDEN, infer=by_two_samples(0, 1))
def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Any, ...]:
    options = stride, padding, dilation, transposed, output_padding, groups
    _, pull = jax.vjp(lambda x, weight: convolution(x, weight, None, *options), x, weight)
    return *pull(grad), grad.sum((0, *range(2, grad.ndim)))
