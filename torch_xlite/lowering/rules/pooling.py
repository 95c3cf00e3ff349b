"""Max and average pools of every kind, their gradients, and unpooling."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.promotion import Promote, is_inexact, widen
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.resampling import Table, along, resample, resample_backward, take
from torch_xlite.lowering.windows import Ints, Windows
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

# The most shifted copies of an image that one fused loop is made to compare.
_MOST_TAPS = 16

Pick = Callable[[Array, int], Array]
"""Replaces an axis by two: the windows along it, and the elements of each."""


def _flat(coordinates: Sequence[Any], sizes: Ints) -> Any:
    """Row-major positions in an image of these sizes."""
    return sum(c * math.prod(sizes[axis + 1 :]) for axis, c in enumerate(coordinates))


def _index_type(sizes: Ints) -> type:
    return np.int32 if math.prod(sizes) < 1 << 30 else np.int64


def _max_of_taps(x: Array, windows: Windows) -> tuple[Array, Array]:
    """Each window's largest value, and the position of the first such, or of the last NaN."""
    first, dtype = x.ndim - len(windows.sizes), _index_type(windows.sizes)
    lowest = -np.inf if is_inexact(x.dtype) else np.iinfo(x.dtype).min
    taps = list(windows.taps(x, lowest, first))
    offsets = [dtype(_flat(offset, windows.sizes)) for offset in windows.offsets()]
    best = functools.reduce(jnp.maximum, taps)
    found: Any = offsets[-1]
    for tap, offset in zip(taps[-2::-1], offsets[-2::-1]):
        found = jnp.where(tap == best, offset, found)
    for tap, offset in zip(taps, offsets):
        found = jnp.where(tap != tap, offset, found)

    def positions(choose: Callable[[np.ndarray], np.ndarray]) -> Array:
        rows = enumerate(windows.places(), first)
        return _flat(
            [jnp.asarray(along(choose(p), i, x.ndim), dtype) for i, p in rows], windows.sizes
        )

    # The padding can only tie with a window that holds nothing but the lowest value.
    inside = positions(lambda places: np.where(places < 0, places.max(), places).min(1))
    return best, jnp.where(best == lowest, inside, positions(lambda places: places[:, 0]) + found)


def _max_by_axis(x: Array, rank: int, pick: Pick) -> tuple[Array, Array]:
    """As `_max_of_taps`, for windows of any size and place."""
    sizes, dtype = x.shape[-rank:], _index_type(x.shape[-rank:])
    axes = range(x.ndim - rank, x.ndim)
    positions = _flat([lax.broadcasted_iota(dtype, x.shape, axis) for axis in axes], sizes)
    for axis in reversed(axes):
        values, places = pick(x, axis), pick(positions, axis)
        x = values.max(axis + 1)
        # One reduction finds both: a NaN counts down from -1, and so wins if it is the last.
        ranks = jnp.where(values == jnp.expand_dims(x, axis + 1), places, math.prod(sizes))
        ranks = jnp.where(values != values, ~places, ranks).min(axis + 1)
        positions = jnp.where(ranks < 0, ~ranks, ranks)
    return x, positions


def _max_of_tables(x: Array, tables: Sequence[Table]) -> tuple[Array, Array]:
    def pick(array: Array, axis: int) -> Array:
        sources = tables[axis - x.ndim].sources
        return take(array, np.where(sources < 0, sources.max(1, keepdims=True), sources), axis)

    return _max_by_axis(x, len(tables), pick)


def _planes(values: Array, indices: Array, image: Spec, rank: int) -> tuple[Any, Array]:
    """A blank image indexed for a scatter within each plane, and the values to scatter."""
    planes = math.prod(image.shape[:-rank])
    blank = jnp.zeros((planes, image.size // planes), values.dtype)
    rows = lax.iota(np.int64, planes)[:, None]
    return blank.at[rows, indices.reshape(planes, -1)], values.reshape(planes, -1)


def _scatter_gradient(grad: Array, indices: Array, x: Spec, rank: int) -> Array:
    targets, values = _planes(widen(grad), indices, x, rank)
    return targets.add(values).reshape(x.shape)


def _covering(windows: Windows) -> Windows:
    """For each cell of one stride of the image, the windows that reach into it."""
    cells, spans, before = [], [], []
    for size, _, kernel, stride, padding, dilation in zip(*windows):
        cells.append(-(-size // stride))
        before.append(max(0, (dilation * (kernel - 1) - padding) // stride))
        spans.append(before[-1] + 1 + -(-padding // stride))
    return Windows.of(windows.counts, cells, spans, [1], before, [1])


def _gather_gradient(grad: Array, indices: Array, windows: Windows) -> Array:
    """Each element asks the few windows around it whether it was their largest."""
    covering, dtype = _covering(windows), _index_type(windows.sizes)
    lead = grad.shape[: -len(windows.sizes)]
    shape = (*lead, *(n for pair in zip(covering.counts, windows.stride) for n in pair))
    axes, iota = (
        range(len(lead), len(shape), 2),
        functools.partial(lax.broadcasted_iota, dtype, shape),
    )
    own = _flat([iota(axis) * shape[axis + 1] + iota(axis + 1) for axis in axes], windows.sizes)

    def repeated(x: Array) -> list[Array]:
        kept = (*range(len(lead)), *axes)
        return [lax.broadcast_in_dim(tap, shape, kept) for tap in covering.taps(x, 0, len(lead))]

    pairs = zip(repeated(indices.astype(dtype)), repeated(grad))
    total = functools.reduce(jnp.add, (jnp.where(index == own, g, 0) for index, g in pairs))
    total = total.reshape(*lead, *np.multiply(covering.counts, windows.stride))
    return total[..., *map(slice, windows.sizes)]


def _adaptive_tables(sizes: Ints, counts: Ints) -> list[Table]:
    return [
        Table.of_ranges(np.arange(n) * size // n, -(-np.arange(1, n + 1) * size // n))
        for size, n in zip(sizes, counts)
    ]


def _window_tables(windows: Windows) -> list[Table]:
    return list(map(Table.within, windows.places(), windows.sizes))


def _divisors(windows: Windows, count_padding: bool, override: int | None) -> list[np.ndarray]:
    if override is not None:
        return [np.array([override])]
    if not count_padding:
        return [table.counts for table in _window_tables(windows)]
    ends = np.add(windows.sizes, windows.padding)
    return [np.sum(places < end, 1) for places, end in zip(windows.places(), ends)]


def _divide(x: Array, factors: Sequence[np.ndarray]) -> Array:
    """By the product of one factor for each of the last axes."""
    parts = (
        jnp.asarray(along(factor[:1] if np.ptp(factor) == 0 else factor, axis, x.ndim), x.dtype)
        for axis, factor in enumerate(factors, x.ndim - len(factors))
    )
    return lax.div(x, functools.reduce(jnp.multiply, parts))


def _lower_max_pools(rank: int) -> None:
    def op(name: str) -> Any:
        return getattr(aten, name.format(rank))

    @lowers(op("max_pool{}d_with_indices"), promote=Promote.WIDEN)
    def max_pool(
        x: Array,
        kernel: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        ceil: bool,
        *,
        out: Spec,
    ) -> tuple[Array, Array]:
        options = kernel, stride or kernel, padding, dilation
        windows = Windows.of(x.shape[-rank:], out.shape[-rank:], *options)
        if math.prod(windows.kernel) <= _MOST_TAPS:
            return _max_of_taps(x, windows)
        return _max_of_tables(x, _window_tables(windows))

    @lowers(op("max_pool{}d_with_indices_backward"), promote=Promote.WIDEN)
    def max_pool_backward(
        grad: Array,
        x: Spec,
        kernel: Ints,
        stride: Ints,
        padding: Ints,
        dilation: Ints,
        ceil: bool,
        indices: Raw,
    ) -> Array:
        options = kernel, stride or kernel, padding, dilation
        windows = Windows.of(x.shape[-rank:], grad.shape[-rank:], *options)
        if math.prod(_covering(windows).kernel) <= _MOST_TAPS:
            return _gather_gradient(grad, indices, windows)
        return _scatter_gradient(grad, indices, x, rank)

    @lowers(op("adaptive_max_pool{}d"), promote=Promote.WIDEN)
    def adaptive_max_pool(x: Array, size: Ints, *, out: Spec) -> tuple[Array, Array]:
        return _max_of_tables(x, _adaptive_tables(x.shape[-rank:], out.shape[-rank:]))

    @lowers(op("adaptive_max_pool{}d_backward"))
    def adaptive_max_pool_backward(grad: Array, x: Spec, indices: Raw) -> Array:
        return _scatter_gradient(grad, indices, x, rank)

    @lowers(op("fractional_max_pool{}d"))
    def fractional_max_pool(
        x: Array, kernel: Ints, size: Ints, samples: Array
    ) -> tuple[Array, Array]:
        # The samples are for width and height, but for time, height and width.
        samples = samples[: math.prod(x.shape[: -rank - 1]), :, :: -1 if rank == 2 else 1]

        def pick(array: Array, axis: int) -> Array:
            dim = axis - x.ndim
            k, count, room = kernel[dim], size[dim], x.shape[dim] - kernel[dim]
            step = jnp.asarray(room, x.dtype) / jnp.asarray(max(count - 1, 1), x.dtype)
            shift, windows = samples[..., dim, None], jnp.arange(count)
            starts = ((windows.astype(x.dtype) + shift) * step).astype(int) - (shift * step).astype(
                int
            )
            places = jnp.where(windows == count - 1, room, starts)[..., None] + jnp.arange(k)
            shape = [*x.shape[:-rank], *(-1 if i == dim else 1 for i in range(-rank, 0))]
            taken = jnp.take_along_axis(array, places.reshape(shape), axis, mode="clip")
            return taken.reshape(*array.shape[:axis], count, k, *array.shape[axis + 1 :])

        return _max_by_axis(x, rank, pick)

    @lowers(op("fractional_max_pool{}d_backward"))
    def fractional_max_pool_backward(
        grad: Array, x: Spec, kernel: Ints, size: Ints, indices: Raw
    ) -> Array:
        return _scatter_gradient(grad, indices, x, rank)

    def unpool_bounds(x: Any, indices: Any, size: Ints, *_: Any) -> list[Bounds]:
        sizes = "x".join(map(str, size))
        text = f"Found an invalid max index: {{}} (output volumes are of size {sizes})"
        return [Bounds(indices, 0, math.prod(size), text, RuntimeError)]

    @lowers(op("max_unpool{}d"), bounds=unpool_bounds)
    def max_unpool(x: Array, indices: Raw, size: Ints, *_: Any, out: Spec) -> Array:
        targets, values = _planes(x, indices, out, rank)
        return targets.set(values).reshape(out.shape)


def _lower_average_pools(rank: int) -> None:
    @lowers(getattr(aten, f"avg_pool{rank}d"), promote=Promote.WIDEN)
    def avg_pool(
        x: Array,
        kernel: Ints,
        stride: Ints,
        padding: Ints,
        ceil: bool,
        count_padding: bool,
        divisor: int | None,
        *,
        out: Spec,
    ) -> Array:
        windows = Windows.of(
            x.shape[-rank:], out.shape[-rank:], kernel, stride or kernel, padding, [1]
        )
        return _divide(
            resample(x, _window_tables(windows)), _divisors(windows, count_padding, divisor)
        )

    @lowers(getattr(aten, f"avg_pool{rank}d_backward"), promote=Promote.WIDEN)
    def avg_pool_backward(
        grad: Array,
        x: Spec,
        kernel: Ints,
        stride: Ints,
        padding: Ints,
        ceil: bool,
        count_padding: bool,
        divisor: int | None,
    ) -> Array:
        windows = Windows.of(
            x.shape[-rank:], grad.shape[-rank:], kernel, stride or kernel, padding, [1]
        )
        shares = _divide(grad, _divisors(windows, count_padding, divisor))
        return resample_backward(shares, _window_tables(windows), x.shape)

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d"), promote=Promote.WIDEN)
    def adaptive_avg_pool(x: Array, size: Ints, *, out: Spec) -> Array:
        tables = _adaptive_tables(x.shape[-rank:], out.shape[-rank:])
        return _divide(resample(x, tables), [table.counts for table in tables])

    @lowers(getattr(aten, f"_adaptive_avg_pool{rank}d_backward"), promote=Promote.WIDEN)
    def adaptive_avg_pool_backward(grad: Array, x: Spec) -> Array:
        if grad.size == 0:
            return jnp.zeros(*x)
        tables = _adaptive_tables(x.shape[-rank:], grad.shape[-rank:])
        return resample_backward(_divide(grad, [table.counts for table in tables]), tables, x.shape)


for _rank in (2, 3):
    _lower_max_pools(_rank)
    _lower_average_pools(_rank)
