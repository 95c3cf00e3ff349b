"""Resizing images, in every mode, and its gradients.

Coordinates are rounded where ATen rounds them, since an element can change its source otherwise.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering.promotion import Promote, is_inexact
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.resampling import Table, resample, resample_backward
from torch_xlite.lowering.windows import Ints

aten = torch.ops.aten

Factor = float | None
Filter = Callable[[int, int, Any, bool], Table]
"""Takes an axis's old and new sizes, the step between new elements, and whether corners align."""


def cubic(distance: Any, a: float = -0.75, where: Any = np.where) -> Any:
    """Keys' kernel, at distances from 0 to 2."""
    near = ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return where(
        distance <= 1, near, ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a
    )


def _step(old: int, new: int, factor: Factor, aligned: bool, real: Any) -> Any:
    if aligned:
        return real(old - 1) / real(new - 1) if new > 1 else real(0)
    return real(1 / factor) if factor and factor > 0 else real(old) / real(new)


def _centres(new: int, step: Any, aligned: bool) -> np.ndarray:
    places = np.arange(new) * float(step) if aligned else (np.arange(new) + 0.5) * float(step) - 0.5
    return places.astype(type(step))


def _split(centres: np.ndarray, old: int) -> tuple[np.ndarray, np.ndarray]:
    """As columns: the element before each centre, and how far beyond it the centre is."""
    before = np.minimum(np.floor(centres), old - 1)[:, None]
    return before.astype(np.int64), np.clip(centres[:, None] - before, 0, 1)


def _linear(old: int, new: int, step: Any, aligned: bool) -> Table:
    if old == new:
        return Table(np.arange(new)[:, None])
    before, beyond = _split(np.maximum(_centres(new, step, aligned), 0), old)
    return Table(np.minimum(before + np.arange(2), old - 1), np.hstack([1 - beyond, beyond]))


def _cubic(old: int, new: int, step: Any, aligned: bool) -> Table:
    before, beyond = _split(_centres(new, step, aligned), old)
    offsets = np.arange(-1, 3)
    return Table(np.clip(before + offsets, 0, old - 1), cubic(np.abs(beyond - offsets)))


def _antialiased(
    kernel: Callable[[np.ndarray], np.ndarray],
    radius: int,
    old: int,
    new: int,
    step: Any,
    aligned: bool,
) -> Table:
    stretch = max(step, type(step)(1))
    centres = ((np.arange(new) + 0.5) * float(step)).astype(type(step))
    low, high = ((centres + side * radius * stretch + 0.5).astype(np.int64) for side in (-1, 1))
    sources = Table.of_ranges(np.maximum(low, 0), np.minimum(high, old)).sources
    distances = np.abs((sources - centres[:, None] + 0.5) / stretch)
    weights = np.where((sources >= 0) & (distances < radius), kernel(distances), 0)
    totals = weights.sum(1, keepdims=True)
    return Table(sources, weights / np.where(totals == 0, 1, totals))


def _resample_bytes(x: Array, tables: Sequence[Table | None]) -> Array:
    """In 16-bit fixed point and rounded after each axis, as ATen resizes images of bytes."""
    for later, table in enumerate(reversed(tables)):
        if table is None or table.weights is None:
            continue
        # Terms that an edge has brought onto one element are rounded as one.
        same = table.sources[:, :, None] == table.sources[:, None, :]
        first = ~np.tril(same, -1).any(2)
        weights = np.where(first, np.sum(same * table.weights[:, None, :], 2), 0)
        bits = next((n for n in range(22) if weights.max() * (2 << n) + 0.5 >= 1 << 15), 22)
        fixed = np.trunc(weights * (1 << bits) + np.copysign(0.5, weights))
        sums = resample(x.astype(np.int32), [Table(table.sources, fixed), *[None] * later])
        x = jnp.clip((sums + (1 << bits - 1)) >> bits, 0, 255)
    return x


def _lower_filter(make: Filter, *names: str, skips: bool = False) -> None:
    """`skips` says that the forward op leaves an axis alone if its size stays."""

    def tables(
        like: Array, old: Ints, new: Ints, aligned: bool, factors: Sequence[Factor]
    ) -> list[Table]:
        real = like.dtype.type if is_inexact(like.dtype) else np.float64
        return [
            make(i, o, _step(i, o, factor, aligned, real), aligned)
            for i, o, factor in zip(old[2:], new, factors)
        ]

    @lowers(*(getattr(aten, name) for name in names), promote=Promote.WIDEN)
    def resize(
        x: Array, size: Ints, aligned: bool, a: Factor, b: Factor = None, c: Factor = None
    ) -> Array:
        every = tables(x, x.shape, size, aligned, (a, b, c))
        changing = [None if i == o else t for t, i, o in zip(every, x.shape[2:], size)]
        if x.dtype == np.uint8:
            return _resample_bytes(x, changing)
        return resample(x, changing if skips else every)

    @lowers(*(getattr(aten, f"{name}_backward") for name in names), promote=Promote.WIDEN)
    def resize_backward(
        grad: Array,
        size: Ints,
        shape: Ints,
        aligned: bool,
        a: Factor,
        b: Factor = None,
        c: Factor = None,
    ) -> Array:
        return resample_backward(grad, tables(grad, shape, size, aligned, (a, b, c)), shape)


def _lower_nearest(name: str, shift: float) -> None:
    def table(old: int, new: int, factor: Factor, real: Any, shortcut: bool) -> Table:
        places = (np.arange(new) + shift) * float(_step(old, new, factor, False, real))
        if shortcut and not shift and new in (old, 2 * old):
            places = np.arange(new) * old // new
        return Table(np.minimum(places.astype(np.float32).astype(np.int64), old - 1)[:, None])

    @lowers(*(getattr(aten, f"{name}{rank}d") for rank in (1, 2, 3)))
    def nearest(x: Array, size: Ints, a: Factor, b: Factor = None, c: Factor = None) -> Array:
        # ATen has a kernel for small images, which finds its sources as the backward op does.
        small = len(size) == 2 and sum(size) <= 128
        real = np.float64 if x.dtype == np.float64 and not small else np.float32
        return resample(
            x, [table(*axis, real, small) for axis in zip(x.shape[2:], size, (a, b, c))]
        )

    @lowers(
        *(getattr(aten, f"{name}{rank}d_backward") for rank in (1, 2, 3)), promote=Promote.WIDEN
    )
    def nearest_backward(
        grad: Array, size: Ints, shape: Ints, a: Factor, b: Factor = None, c: Factor = None
    ) -> Array:
        tables = [table(*axis, np.float32, True) for axis in zip(shape[2:], size, (a, b, c))]
        return resample_backward(grad, tables, shape)


_lower_nearest("upsample_nearest", 0)
_lower_nearest("_upsample_nearest_exact", 0.5)
_lower_filter(_linear, "upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d")
_lower_filter(_cubic, "upsample_bicubic2d")
for _name, _kernel, _radius in (
    ("bilinear", lambda x: 1 - x, 1),
    ("bicubic", lambda x: cubic(x, -0.5), 2),
    ("lanczos", lambda x: np.sinc(x) * np.sinc(x / 3), 3),
):
    if hasattr(aten, f"_upsample_{_name}2d_aa"):
        _make = functools.partial(_antialiased, _kernel, _radius)
        _lower_filter(_make, f"_upsample_{_name}2d_aa", skips=True)
