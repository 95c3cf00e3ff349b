"""Layers that draw while training. The other dropouts are composites of `bernoulli_`."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering import philox
from torch_xlite.lowering.padding import BY_POSITION
from torch_xlite.lowering.promotion import Promote, widen
from torch_xlite.lowering.registry import Keyed, Raw, Scalar, Stream, decomposes, lowers
from torch_xlite.lowering.rules.random import uniform
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def _infer_dropout(
    op: OpOverload, x: torch.Tensor, p: float, train: bool | None, **outs: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The op takes no generator, so its CPU kernel would move the CPU's."""
    if train is False or x.numel() == 0:
        return op(x, p, train, **outs)
    torch.empty(1).bernoulli_(1 - p, generator=torch.Generator())
    x.new_empty(0).mul_(1.0)  # Integers cannot be scaled.
    if outs:
        return op(x, p, False, **outs)
    return torch.empty_like(x), torch.empty_like(x, dtype=torch.bool)


@lowers(
    aten.native_dropout.default, aten.native_dropout.out, infer=_infer_dropout, padding=BY_POSITION
)
def native_dropout(x: Array, p: Raw, train: bool | None, *, rng: Stream) -> tuple[Array, Array]:
    if train is False:
        return x, jnp.ones(x.shape, bool)
    mask = philox.keep_mask(rng, x.shape, 1 - p)
    x = widen(x)
    return masked_scale(x, mask, jnp.where(p == 1, 0, 1 / (1 - p)).astype(x.dtype)), mask


@lowers(aten.native_dropout_backward, promote=Promote.FLOAT)
def masked_scale(x: Array, mask: Array, scale: Scalar) -> Array:
    return x * mask * scale


def _is_training(
    x: Any, noise: Any, lower: Any, upper: Any, training: bool, *_: Any, **__: Any
) -> bool:
    return training


@lowers(aten.rrelu_with_noise, when=_is_training, padding=BY_POSITION)
def rrelu(
    x: Array, noise: Spec, lower: Keyed, upper: Keyed, training: bool, *, rng: Stream
) -> tuple[Array, Array]:
    slope = jnp.where(x <= 0, uniform(noise, lower.astype(float), upper.astype(float), rng=rng), 1)
    return widen(x) * widen(slope), slope


@decomposes(aten.rrelu_with_noise)
def rrelu_in_evaluation(
    x: torch.Tensor, noise: torch.Tensor, lower: float, upper: float, *_: Any, **__: Any
) -> torch.Tensor:
    """Apart from the rule, so that it leaves the generator alone."""
    return torch.nn.functional.leaky_relu(x, (lower + upper) / 2)
