"""Sampling images at coordinates that are data."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.rules.interpolation import cubic
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

_LINEAR, _NEAREST, _CUBIC = range(3)
_ZEROS, _BORDER, _REFLECTION = range(3)


def _brought_inside(place: Array, size: int, padding: int, aligned: bool) -> Array:
    if padding == _ZEROS:
        return place
    if padding == _REFLECTION and size > 1:
        low, span = (0, size - 1) if aligned else (-0.5, size)
        place = jnp.where(place < low, low - place, place - low)
        odd, rest = jnp.floor(place / span) % 2 == 1, jnp.fmod(place, span)
        place = jnp.where(odd, span - rest, rest) + low
    # The gradient is zero on the border itself.
    return jnp.where(place > 0, jnp.where(place < size - 1, place, size - 1), 0)


def _neighbours(
    coordinate: Array, size: int, mode: int, padding: int, aligned: bool
) -> list[tuple[Array, Any]]:
    """The places along one axis that a sample mixes, with their weights."""
    place = (coordinate + 1) * ((size - 1) / 2) if aligned else ((coordinate + 1) * size - 1) / 2
    inside = functools.partial(_brought_inside, size=size, padding=padding, aligned=aligned)
    place = place if mode == _CUBIC else inside(place)
    if mode == _NEAREST:
        return [(jnp.round(place), 1)]
    before = jnp.floor(place)
    t = place - before
    if mode == _LINEAR:
        return [(before, 1 - t), (before + 1, t)]
    distances = t + 1, t, 1 - t, 2 - t
    return [(inside(before + i), cubic(d, where=jnp.where)) for i, d in enumerate(distances, -1)]


def _sample(x: Array, grid: Array, mode: int, padding: int, aligned: bool) -> Array:
    sizes = x.shape[2:]
    pixels = lax.collapse(x, 2)
    points = grid.reshape(len(grid), 1, math.prod(grid.shape[1:-1]), len(sizes))
    axes = [
        _neighbours(points[..., -1 - i], n, mode, padding, aligned) for i, n in enumerate(sizes)
    ]
    terms = []
    for corner in itertools.product(*axes):
        index: Any = 0
        found: Any = True
        for (place, _), size in zip(corner, sizes):
            index, found = (
                index * size + place.astype(np.int64),
                found & (place >= 0) & (place < size),
            )
        values = jnp.take_along_axis(pixels, index, 2, mode="clip")
        terms.append(jnp.where(found, values, 0) * math.prod(weight for _, weight in corner))
    return functools.reduce(jnp.add, terms).reshape(*x.shape[:2], *grid.shape[1:-1])


@lowers(aten.grid_sampler_2d, aten.grid_sampler_3d, promote=Promote.WIDEN)
def grid_sample(
    x: Array, grid: Array, mode: int, padding: int, aligned: bool, *, out: Spec
) -> Array:
    return _sample(x, grid, mode, padding, aligned)


@lowers(aten.grid_sampler_2d_backward, aten.grid_sampler_3d_backward, promote=Promote.WIDEN)
def grid_sample_backward(
    grad: Array, x: Array, grid: Array, mode: int, padding: int, aligned: bool, mask: Sequence[bool]
) -> Sequence[Array]:
    return jax.vjp(lambda x, at: _sample(x, at, mode, padding, aligned), x, grid)[1](grad)
