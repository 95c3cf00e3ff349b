"""Ops that join, pad or reorder elements."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering.promotion import convert
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.shapes import axes, axis
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


@lowers(aten.cat)
def cat(parts: Sequence[Raw], dim: int, *, out: Spec) -> Array:
    # Tensors of shape (0,) may stand among those of any shape.
    parts = [convert(part, out.dtype) for part in parts if part.size]
    return lax.concatenate(parts, axis(dim, out.ndim))


@lowers(aten.flip)
def flip(x: Array, dims: Sequence[int]) -> Array:
    return lax.rev(x, axes(dims, x.ndim)) if dims else x


@lowers(aten.roll)
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    return jnp.roll(x, shifts, dims) if dims and x.ndim else jnp.roll(x, shifts[0])


@lowers(aten.constant_pad_nd, pinned={"value": [0]})
def constant_pad(x: Array, pad: Sequence[int], value: Raw) -> Array:
    last_first = [(low, high, 0) for low, high in zip(pad[::2], pad[1::2])]
    config = [(0, 0, 0)] * (x.ndim - len(last_first)) + last_first[::-1]
    return lax.pad(x, convert(jnp.asarray(value), x.dtype), config)


@lowers(aten.tril)
def tril(x: Array, diagonal: int) -> Array:
    return jnp.tril(x, diagonal)


@lowers(aten.triu)
def triu(x: Array, diagonal: int) -> Array:
    return jnp.triu(x, diagonal)
