"""Linear maps that work on one axis at a time: resizing, average pools, padding and patches.

Which elements feed which depends on shapes alone, so it is worked out on the host, as a table.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

# Up to this many terms, a sum is written out, which XLA fuses with its neighbours.
MOST_TERMS = 8


class Table(NamedTuple):
    """A row for each element of the result, and a column for each term of its sum."""

    sources: np.ndarray
    """Places along the axis. -1 stands for no term, which is not the same as a weight of 0."""
    weights: np.ndarray | None = None

    @classmethod
    def within(cls, sources: np.ndarray, size: int) -> "Table":
        """Unweighted terms, without those that lie outside an axis of this size."""
        return cls(np.where((sources >= 0) & (sources < size), sources, -1))

    @classmethod
    def of_ranges(cls, starts: np.ndarray, ends: np.ndarray) -> "Table":
        sources = starts[:, None] + np.arange(np.max(ends - starts, initial=1))
        return cls(np.where(sources < ends[:, None], sources, -1))

    @property
    def counts(self) -> np.ndarray:
        return np.sum(self.sources >= 0, 1)


def resample(x: Array, tables: Sequence[Table | None]) -> Array:
    """Apply the tables to the last axes, the very last first. None leaves an axis as it is."""
    for axis, table in zip(reversed(range(x.ndim)), reversed(tables)):
        x = x if table is None else _apply(x, table, axis)
    return x


def resample_backward(grad: Array, tables: Sequence[Table], shape: Sequence[int]) -> Array:
    """The gradient of `resample` for an input of this shape."""
    if grad.size == 0:
        return jnp.zeros(shape, grad.dtype)
    for axis, table in enumerate(tables, grad.ndim - len(tables)):
        grad = _apply_transposed(grad, table, axis, shape[axis])
    return grad


def along(values: np.ndarray, axis: int, ndim: int) -> np.ndarray:
    """Shaped to broadcast, with their first axis at `axis`."""
    return values.reshape((1,) * axis + values.shape + (1,) * (ndim - axis - values.ndim))


def take(x: Array, places: np.ndarray, axis: int) -> Array:
    """The axis replaced by those of `places`."""
    flat, shape = places.ravel(), (*x.shape[:axis], *places.shape, *x.shape[axis + 1 :])
    step = int(flat[1] - flat[0]) if flat.size > 1 else 1
    if step > 0 and flat[0] >= 0 and np.all(np.diff(flat) == step):
        return lax.slice_in_dim(x, int(flat[0]), int(flat[-1]) + 1, step, axis).reshape(shape)
    times = flat.size // x.shape[axis]
    if times and np.array_equal(flat, np.repeat(np.arange(x.shape[axis]), times)):
        return jnp.repeat(x, times, axis).reshape(shape)
    return jnp.take(x, flat.astype(np.int32), axis, mode="clip").reshape(shape)


def _terms(x: Array, sources: np.ndarray, weights: np.ndarray | None, axis: int) -> Array:
    terms = take(x, sources, axis)
    if weights is not None:
        terms = terms * along(weights.astype(x.dtype), axis, terms.ndim)
    if np.all(sources >= 0):
        return terms
    return jnp.where(along(sources >= 0, axis, terms.ndim), terms, jnp.zeros((), x.dtype))


def _apply(x: Array, table: Table, axis: int) -> Array:
    sources, weights = table
    if sources.shape[1] > MOST_TERMS:
        return _terms(x, sources, weights, axis).sum(axis + 1, x.dtype)
    columns = zip(sources.T, [None] * len(sources.T) if weights is None else weights.T)
    return functools.reduce(jnp.add, (_terms(x, *column, axis) for column in columns))


def _apply_transposed(grad: Array, table: Table, axis: int, size: int) -> Array:
    rows, columns = np.nonzero(table.sources >= 0)
    order = np.argsort(table.sources[rows, columns], kind="stable")
    rows, columns = rows[order], columns[order]
    targets = table.sources[rows, columns]
    weights = None if table.weights is None else table.weights[rows, columns]
    ranks = np.arange(len(targets)) - np.searchsorted(targets, targets)
    width = ranks.max(initial=0) + 1
    if width > MOST_TERMS and width * size > MOST_TERMS * len(targets):
        # A few elements feed very many, as the edges do in a wide padding.
        zeros = jnp.zeros((*grad.shape[:axis], size, *grad.shape[axis + 1 :]), grad.dtype)
        return zeros.at[(slice(None),) * axis + (targets,)].add(_terms(grad, rows, weights, axis))

    def spread(values: np.ndarray, fill: int) -> np.ndarray:
        result = np.full((size, width), fill, values.dtype)
        result[targets, ranks] = values
        return result

    return _apply(
        grad, Table(spread(rows, -1), None if weights is None else spread(weights, 0)), axis
    )
