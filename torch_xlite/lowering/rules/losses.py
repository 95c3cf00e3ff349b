"""Losses that check their targets, or whose backward PyTorch does not decompose."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering.checks import Bounds, require
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Raw, Scalar, lowers
from torch_xlite.lowering.rules.embedding import MEAN, NONE
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def _reduced(losses: Array, reduction: int) -> Array:
    if reduction == NONE:
        return losses
    total = losses.sum(dtype=np.float64)
    return (total / losses.size if reduction == MEAN else total).astype(losses.dtype)


def _gradient(loss: Callable[[Array], Array], x: Array, grad: Array) -> Array:
    value, backward = jax.vjp(loss, x)
    return backward(grad.reshape(value.shape).astype(value.dtype))[0]


@lowers(aten.binary_cross_entropy, promote=Promote.WIDEN)
def binary_cross_entropy(x: Array, target: Array, weight: Array | None, reduction: int) -> Array:
    for name, values in (("input", x), ("target", target)):
        require((values >= 0) & (values <= 1), f"all elements of {name} should be between 0 and 1")
    target = jnp.broadcast_to(target.squeeze(), x.squeeze().shape).reshape(x.shape)
    losses = (target - 1) * jnp.maximum(jnp.log1p(-x), -100)
    losses -= target * jnp.maximum(jnp.log(x), -100)
    return _reduced(losses if weight is None else losses * weight, reduction)


def _class_bounds(x: Any, target: Any, *_: Any) -> list[Bounds]:
    classes = x.shape[-1] if x.ndim else 1
    return [Bounds(target, 0, classes, "target out of range", RuntimeError)]


def _multi_margin(
    x: Array, target: Array, power: float, margin: Scalar, weight: Array | None, reduction: int
) -> Array:
    x, target = jnp.atleast_2d(x), target.reshape(-1, 1)
    gaps = margin - jnp.take_along_axis(x, target, 1, mode="clip") + x
    gaps = jnp.where((gaps > 0) & (jnp.arange(x.shape[1]) != target), gaps, 0)
    losses = (gaps if int(power) == 1 else gaps * gaps).sum(1) / x.shape[1]
    if weight is not None:
        losses *= jnp.take(weight.ravel(), target[:, 0], mode="clip")
    return _reduced(losses, reduction)


@lowers(aten.multi_margin_loss, promote=Promote.WIDEN, bounds=_class_bounds)
def multi_margin(
    x: Array,
    target: Raw,
    power: float,
    margin: Scalar,
    weight: Array | None,
    reduction: int,
    *,
    out: Spec,
) -> Array:
    return _multi_margin(x, target, power, margin, weight, reduction).reshape(out.shape)


@lowers(
    aten.multi_margin_loss_backward,
    promote=Promote.WIDEN,
    bounds=lambda _, *arguments: _class_bounds(*arguments),
)
def multi_margin_backward(
    grad: Array,
    x: Array,
    target: Raw,
    power: float,
    margin: Scalar,
    weight: Array | None,
    reduction: int,
) -> Array:
    return _gradient(lambda x: _multi_margin(x, target, power, margin, weight, reduction), x, grad)


def _label_bounds(x: Any, target: Any, *_: Any) -> list[Bounds]:
    message = "argument #2 'target' is out of range"
    return [_class_bounds(x, target)[0]._replace(low=-1, message=message)]


def _multilabel_margin(x: Array, target: Array, reduction: int) -> tuple[Array, Array]:
    """The loss, and which classes are targets. Each row's targets end at its first -1."""
    x = jnp.atleast_2d(x)
    target, classes = target.reshape(x.shape), x.shape[1]
    listed = jnp.cumsum(target < 0, 1) == 0
    places = jnp.arange(len(x))[:, None], jnp.where(listed, target, classes)
    chosen = jnp.zeros(x.shape, bool).at[places].set(True, mode="drop")
    gaps = 1 - jnp.take_along_axis(x, target, 1, mode="clip")[:, :, None] + x[:, None]
    gaps = jnp.where((gaps > 0) & listed[:, :, None] & ~chosen[:, None], gaps, 0)
    return _reduced(gaps.sum((1, 2)) / classes, reduction), chosen


@lowers(aten.multilabel_margin_loss_forward, promote=Promote.WIDEN, bounds=_label_bounds)
def multilabel_margin(
    x: Array, target: Raw, reduction: int, *, outs: tuple[Spec, Spec]
) -> list[Array]:
    results = _multilabel_margin(x, target, reduction)
    return [result.reshape(out.shape) for result, out in zip(results, outs)]


@lowers(
    aten.multilabel_margin_loss_backward,
    promote=Promote.WIDEN,
    bounds=lambda _, *arguments: _label_bounds(*arguments),
)
def multilabel_margin_backward(
    grad: Array, x: Array, target: Raw, reduction: int, is_target: Spec
) -> Array:
    return _gradient(lambda x: _multilabel_margin(x, target, reduction)[0], x, grad)
