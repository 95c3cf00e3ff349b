"""Ops that join, pad or reorder elements."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering.padding import IGNORED, Extent, Padded, Padding, told
from torch_xlite.lowering.promotion import convert
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.shapes import axes, axis
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


@lowers(aten.cat, padding=told(exact=True))
def cat(parts: Sequence[Raw], dim: int, *, out: Spec, extent: Sequence[Extent] = ()) -> Array:
    # Tensors of shape (0,) may stand among those of any shape.
    dim, parts = axis(dim, out.ndim), [convert(part, out.dtype) for part in parts if part.size]
    sizes = [each.sizes[dim] for each in extent if not any(map(_is_zero, each.sizes))]
    if all(isinstance(size, int) for size in sizes) and out.shape[dim] == sum(
        x.shape[dim] for x in parts
    ):
        return lax.concatenate(parts, dim)
    # Each part overwrites the padding of the one before. With too little room, it would be moved.
    room = out.shape[dim] + max(
        (x.shape[dim] for x, size in zip(parts[1:], sizes[1:]) if not isinstance(size, int)),
        default=0,
    )
    joined = _placed(parts[0], jnp.zeros((), out.dtype), {dim: (0, room)})
    for part, start in zip(parts[1:], itertools.accumulate(sizes)):
        joined = lax.dynamic_update_slice_in_dim(joined, part, start, dim)
    return lax.slice_in_dim(joined, 0, out.shape[dim], axis=dim)


def _is_zero(size: Any) -> bool:
    return isinstance(size, int) and size == 0


def _placed(x: Array, value: Array, places: Mapping[int, tuple[int, int]]) -> Array:
    """Within the value. `places` has, for some dimensions, where `x` starts and the new size."""
    config = [(0, 0, 0)] * x.ndim
    for dim, (low, size) in places.items():
        config[dim] = low, size - low - x.shape[dim], 0
    return lax.pad(x, value, config)


def _padded_across(call: Padded) -> Array:
    call.refuse("x", axes(call.arguments["dims"], call.arguments["x"].ndim))
    return call.run()


@lowers(aten.flip, padding=Padding(_padded_across, True))
def flip(x: Array, dims: Sequence[int]) -> Array:
    return lax.rev(x, axes(dims, x.ndim)) if dims else x


@lowers(aten.roll, padding=Padding(_padded_across, True))
def roll(x: Array, shifts: Sequence[int], dims: Sequence[int]) -> Array:
    return jnp.roll(x, shifts, dims) if dims and x.ndim else jnp.roll(x, shifts[0])


def _padded_again(call: Padded) -> Array:
    x, value = call.arguments["x"], jnp.asarray(call.arguments["value"])
    return call.run(x=jnp.where(call.extents["x"].inside(x.shape), x, convert(value, x.dtype)))


@lowers(aten.constant_pad_nd, pinned={"value": [0]}, padding=Padding(_padded_again, True))
def constant_pad(x: Array, pad: Sequence[int], value: Raw, *, out: Spec) -> Array:
    places = {-1 - i: (low, out.shape[-1 - i]) for i, low in enumerate(pad[::2])}
    return _placed(x, convert(jnp.asarray(value), x.dtype), places)


@lowers(aten.tril, padding=IGNORED)
def tril(x: Array, diagonal: int) -> Array:
    return jnp.tril(x, diagonal)


@lowers(aten.triu, padding=IGNORED)
def triu(x: Array, diagonal: int) -> Array:
    return jnp.triu(x, diagonal)
