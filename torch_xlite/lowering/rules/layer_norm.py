"""Layer normalization."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering import means
from torch_xlite.lowering.padding import Padded, Padding
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import lowers

aten = torch.ops.aten


def _padded(call: Padded) -> Any:
    ndim = call.arguments["x"].ndim
    call.refuse("x", range(ndim - len(call.arguments["shape"]), ndim))
    summed = ("grad", "x", "mean", "rstd") if "grad" in call.arguments else ()
    return call.run(**{name: call.filled(name, 0) for name in summed})


@lowers(aten.native_layer_norm, promote=Promote.WIDEN, padding=Padding(_padded))
def layer_norm(
    x: Array, shape: Sequence[int], weight: Array | None, bias: Array | None, eps: float
) -> tuple[Array, Array, Array]:
    mean = means.mean(x, range(x.ndim - len(shape), x.ndim)) if x.size else _mean(x, shape)
    centered = x - mean
    rstd = 1 / jnp.sqrt(_mean(centered * centered, shape) + eps)
    y = centered * rstd
    y = y if weight is None else y * weight
    return y if bias is None else y + bias, mean, rstd


@lowers(aten.native_layer_norm_backward, promote=Promote.WIDEN, padding=Padding(_padded))
def layer_norm_backward(
    grad: Array,
    x: Array,
    shape: Sequence[int],
    mean: Array,
    rstd: Array,
    weight: Array | None,
    *_: object,
) -> tuple[Array, Array, Array]:
    normalized = (x - mean) * rstd
    scaled = grad if weight is None else grad * weight
    along = normalized * _mean(scaled * normalized, shape)
    batch = range(x.ndim - len(shape))
    grad_x = (scaled - _mean(scaled, shape) - along) * rstd
    return grad_x, jnp.sum(grad * normalized, tuple(batch)), jnp.sum(grad, tuple(batch))


def _mean(x: Array, shape: Sequence[int]) -> Array:
    return jnp.sum(x, tuple(range(-len(shape), 0)), keepdims=True) / max(math.prod(shape), 1)
