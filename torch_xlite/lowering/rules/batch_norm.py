"""Batch and group normalization, and their gradients."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Scalar, lowers

aten = torch.ops.aten


def _channel_sum(x: Array) -> Array:
    return x.sum((0, *range(2, x.ndim)))


def _spread(per_channel: Array, like: Array) -> Array:
    return per_channel.reshape(-1, *[1] * (like.ndim - 2))


def _inverse_deviation(variance: Array, eps: Any) -> Array:
    return 1 / jnp.sqrt(variance + eps)


@lowers(aten.native_batch_norm, aten._native_batch_norm_legit, promote=Promote.WIDEN)
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Scalar,
    eps: float,
) -> tuple[Array | None, ...]:
    def normalized(mean: Array, inverse: Array) -> Array:
        y = (x - _spread(mean, x)) * _spread(inverse if weight is None else inverse * weight, x)
        return y if bias is None else y + _spread(bias, x)

    def moved(running: Array | None, value: Array) -> Array | None:
        return None if running is None else momentum * value + (1 - momentum) * running

    if not training:
        assert running_mean is not None and running_var is not None
        return normalized(running_mean, _inverse_deviation(running_var, eps)), *[None] * 4
    count = x.size // x.shape[1]
    mean = _channel_sum(x) / count
    squares = _channel_sum(jnp.square(x - _spread(mean, x)))
    inverse = _inverse_deviation(squares / count, eps)
    if eps == 0:
        inverse = jnp.where(squares == 0, 0, inverse)
    updates = moved(running_mean, mean), moved(running_var, squares / (count - 1))
    return normalized(mean, inverse), mean, inverse, *updates


@lowers(aten.native_batch_norm_backward, promote=Promote.WIDEN)
def batch_norm_backward(
    grad: Array,
    x: Array,
    weight: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    mean: Array | None,
    inverse: Array | None,
    training: bool,
    eps: float,
    output_mask: Sequence[bool],
) -> tuple[Array, Array, Array]:
    if not training:
        assert running_var is not None
        mean, inverse = running_mean, _inverse_deviation(running_var, eps)
    assert mean is not None and inverse is not None
    centered = x - _spread(mean, x)
    grad_bias, grad_weight = _channel_sum(grad), _channel_sum(grad * centered) * inverse
    if training:
        count = x.size // x.shape[1]
        slope = grad_weight * inverse / count
        grad = grad - _spread(grad_bias / count, x) - centered * _spread(slope, x)
    scale = inverse if weight is None else inverse * weight
    return grad * _spread(scale, x), grad_weight, grad_bias
