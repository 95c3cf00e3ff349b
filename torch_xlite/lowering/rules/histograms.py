"""Counts of values in bins. A bin holds its left edge, and the last also its right one."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering.checks import require
from torch_xlite.lowering.promotion import Promote, convert, widen
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.rules.creation import spaced
from torch_xlite.lowering.rules.sorting import bisect

aten = torch.ops.aten

Limits = Sequence[float] | None


def _limits(x: Array, given: Limits, margin: float, name: str) -> tuple[Array, Array]:
    """The outer edges: those given, or else the data's, moved apart if they are equal."""
    found = given or ((x.min(), x.max()) if x.size else (0, 1))
    low, high = (jnp.asarray(limit, np.float64) for limit in found)
    if not given:
        require(jnp.isfinite(low) & jnp.isfinite(high), f"torch.{name}: range is not finite")
    margins = jnp.where(low == high, margin, 0)
    return widen(convert(low - margins, x.dtype)), widen(convert(high + margins, x.dtype))


@lowers(aten.histc)
def histc(x: Array, bins: int, low: float, high: float) -> Array:
    given = (low, high) if low != high or x.size == 0 else None
    x, (first, last) = widen(x.ravel()), _limits(x, given, 1, "histc")
    place = jnp.minimum(((x - first) * bins / (last - first)).astype(np.int64), bins - 1)
    place = jnp.where((x >= first) & (x <= last), place, bins)
    return jnp.zeros(bins, np.int64).at[place].add(1, mode="drop")


@lowers(aten._histogramdd_bin_edges)
def bin_edges(
    x: Array, bins: Sequence[int], *, range: Limits, weight: Array | None, density: bool
) -> list[Array]:
    edges = []
    for index, count in enumerate(bins):
        given = range and range[2 * index : 2 * index + 2]
        low, high = _limits(x[..., index], given, 0.5, "histogramdd")
        edges.append(convert(spaced(low, high, count + 1), x.dtype))
    return edges


@lowers(aten._histogramdd_from_bin_tensors, promote=Promote.WIDEN)
def count_between(
    x: Array, edges: Sequence[Array], *, weight: Array | None, density: bool
) -> Array:
    places = []
    for column, along in zip(x.reshape(-1, len(edges)).T, edges):
        place = jnp.minimum(bisect(along, column, right=True), along.size - 1) - 1
        places.append(jnp.where((column >= along[0]) & (column <= along[-1]), place, along.size))
    # A float32 total would stop growing at 2**24.
    counts = jnp.zeros([along.size - 1 for along in edges], np.float64)
    counts = counts.at[tuple(places)].add(1 if weight is None else weight.ravel(), mode="drop")
    if not density:
        return counts
    volumes = functools.reduce(lambda a, b: a[..., None] * b, map(jnp.diff, edges))
    return counts / counts.sum() / volumes


@lowers(aten._histogramdd_from_bin_cts)
def count_in_equal_bins(
    x: Array, bins: Sequence[int], *, range: Limits, weight: Array | None, density: bool
) -> Array:
    edges = bin_edges(x, bins, range=range, weight=weight, density=density)
    return count_between(x, edges, weight=weight, density=density)


@lowers(aten.histogram.bins_tensor)
def histogram(
    x: Array, edges: Array, *, weight: Array | None, density: bool
) -> tuple[Array, Array]:
    return count_between(x, [edges], weight=weight, density=density), edges


@lowers(aten.histogram.bin_ct)
def histogram_of_equal_bins(
    x: Array, bins: int, *, range: Limits, weight: Array | None, density: bool
) -> tuple[Array, Array]:
    (edges,) = bin_edges(x[..., None], [bins], range=range, weight=weight, density=density)
    return histogram(x, edges, weight=weight, density=density)
