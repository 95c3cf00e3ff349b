"""Batch and group normalization, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering import means
from torch_xlite.lowering.channels import channel_sum, per_channel
from torch_xlite.lowering.padding import Extent, Padded, Padding
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Scalar, lowers

aten = torch.ops.aten


def _inverse_deviation(variance: Array, eps: Any) -> Array:
    return 1 / jnp.sqrt(variance + eps)


def _affine(centered: Array, inverse: Array, weight: Array | None, bias: Array | None) -> Array:
    y = centered * per_channel(inverse if weight is None else inverse * weight, centered)
    return y if bias is None else y + per_channel(bias, y)


def _count(x: Array, extent: Extent) -> Array:
    return jnp.asarray(extent.count((0, *range(2, x.ndim))), x.dtype)


def _padded(call: Padded) -> Any:
    call.refuse("x", [1])
    return call.run(extent=call.extents["x"])


def _statistics(
    x: Array, running_mean: Array | None, running_var: Array | None, momentum: Any, extent: Extent
) -> tuple[Any, ...]:
    """Each channel's mean and variance, and the running ones after this batch."""

    def moved(running: Array | None, value: Array) -> Array | None:
        return None if running is None else momentum * value + (1 - momentum) * running

    count = _count(x, extent)
    mean = means.mean(x, (0, *range(2, x.ndim)), extent).ravel()
    squares = channel_sum(jnp.square(extent.fill(x - per_channel(mean, x), 0)))
    return (
        mean,
        squares / count,
        moved(running_mean, mean),
        moved(running_var, squares / (count - 1)),
    )


@lowers(
    aten.native_batch_norm,
    aten._native_batch_norm_legit,
    promote=Promote.WIDEN,
    padding=Padding(_padded),
)
def batch_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    running_mean: Array | None,
    running_var: Array | None,
    training: bool,
    momentum: Scalar,
    eps: float,
    *,
    extent: Extent | None = None,
) -> tuple[Array | None, ...]:
    extent = extent or Extent(x.shape)
    if not training:
        assert running_mean is not None and running_var is not None
        inverse = _inverse_deviation(running_var, eps)
        return _affine(x - per_channel(running_mean, x), inverse, weight, bias), *[None] * 4
    mean, variance, *updates = _statistics(x, running_mean, running_var, momentum, extent)
    inverse = _inverse_deviation(variance, eps)
    if eps == 0:
        inverse = jnp.where(variance == 0, 0, inverse)
    return _affine(x - per_channel(mean, x), inverse, weight, bias), mean, inverse, *updates


@lowers(aten.native_batch_norm_backward, promote=Promote.WIDEN, padding=Padding(_padded))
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
    *,
    extent: Extent | None = None,
) -> tuple[Array, Array, Array]:
    extent = extent or Extent(x.shape)
    if not training:
        assert running_var is not None
        mean, inverse = running_mean, _inverse_deviation(running_var, eps)
    assert mean is not None and inverse is not None
    grad, centered = extent.fill(grad, 0), extent.fill(x - per_channel(mean, x), 0)
    grad_bias, grad_weight = channel_sum(grad), channel_sum(grad * centered) * inverse
    if training:
        count = _count(x, extent)
        slope = grad_weight * inverse / count
        grad = grad - per_channel(grad_bias / count, x) - centered * per_channel(slope, x)
    scale = inverse if weight is None else inverse * weight
    return grad * per_channel(scale, x), grad_weight, grad_bias


@lowers(aten.batch_norm_update_stats, promote=Promote.WIDEN)
def batch_norm_update_stats(
    x: Array, running_mean: Array | None, running_var: Array | None, momentum: Scalar
) -> tuple[Array | None, ...]:
    return _statistics(x, running_mean, running_var, momentum, Extent(x.shape))


def _space_sum(x: Array) -> Array:
    return x.sum(range(2, x.ndim))


def _group_mean(sums: Array, groups: int, x: Array) -> Array:
    """From the sums over space. Going by way of channels suits either order of axes in memory."""
    return sums.reshape(len(x), groups, -1).sum(2) / (math.prod(x.shape[1:]) // groups)


def _of_channels(per_group: Array, x: Array) -> Array:
    return jnp.repeat(per_group, x.shape[1] // per_group.shape[1], 1)


@lowers(aten.native_group_norm, promote=Promote.WIDEN)
def group_norm(
    x: Array,
    weight: Array | None,
    bias: Array | None,
    samples: int,
    channels: int,
    space: int,
    groups: int,
    eps: float,
) -> tuple[Array, Array, Array]:
    by_channel = means.mean(x, range(2, x.ndim)) if x.size else jnp.zeros(x.shape[:2], x.dtype)
    mean = means.mean(by_channel.reshape(len(x), groups, channels // groups), [2])[..., 0]
    centered = x - per_channel(_of_channels(mean, x), x)
    inverse = _inverse_deviation(_group_mean(_space_sum(centered * centered), groups, x), eps)
    return _affine(centered, _of_channels(inverse, x), weight, bias), mean, inverse


@lowers(aten.native_group_norm_backward, promote=Promote.WIDEN)
def group_norm_backward(
    grad: Array,
    x: Array,
    mean: Array,
    inverse: Array,
    weight: Array | None,
    samples: int,
    channels: int,
    space: int,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array, Array, Array]:
    def averaged(sums: Array) -> Array:
        return _of_channels(_group_mean(sums * scale, groups, x), x)

    if x.size == 0:
        return x, jnp.zeros(channels), jnp.zeros(channels)
    inverse = _of_channels(inverse, x)
    scale = inverse if weight is None else inverse * weight
    centered = x - per_channel(_of_channels(mean, x), x)
    sums, products = _space_sum(grad), _space_sum(grad * centered) * inverse
    slope = averaged(products) * inverse
    grad = (
        grad * per_channel(scale, x)
        - per_channel(averaged(sums), x)
        - centered * per_channel(slope, x)
    )
    return grad, products.sum(0), sums.sum(0)
