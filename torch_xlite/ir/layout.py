"""Reads and writes a strided tensor within the array that stands for its storage.

This is the only module that knows strides. A slot's value may have any shape and dtype: its
elements in row-major order are the storage's bytes. A layout takes the cheapest of three ways:

- *whole*: it covers the storage exactly, so a reshape and a transpose do;
- *window*: the storage folds into a grid of which it is a box, so a dynamic slice does;
- otherwise a gather or a scatter.

A *padded* layout has capacities for sizes. Its true sizes, and unless it is whole its true strides,
come at run time after its offset.
"""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite import _C
from torch_xlite.ir.bits import fit, reinterpret, unsigned, widens
from torch_xlite.lowering.padding import Extent
from torch_xlite.runtime.dtypes import Spec, array_dtype, storage_dtype

Offset = Array | int
Site = Offset | tuple[Offset, ...]
"""An offset, which for a padded layout is followed by its words."""


class Layout(NamedTuple):
    """Where a tensor's elements lie in its storage, apart from the offset of the first."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int
    """The size of the storage."""
    conj: bool = False
    neg: bool = False
    wraps: bool = False
    """Whether the offset makes the tensor straddle rows of the grid, as found at the call."""
    varying: tuple[int, ...] | None = None
    """If it is padded: for each size 0 if that is true, or a number that equal true sizes share."""

    @classmethod
    def of(cls, tensor: torch.Tensor, wraps: bool = False) -> "Layout":
        nbytes = _C.storage_nbytes(tensor)
        bits = tensor.is_conj(), tensor.is_neg()
        return cls(tensor.dtype, tuple(tensor.shape), tensor.stride(), nbytes, *bits, wraps)

    @property
    def spec(self) -> Spec:
        return Spec(self.shape, array_dtype(self.dtype))

    @property
    def empty(self) -> bool:
        return 0 in self.shape

    @property
    def whole(self) -> bool:
        return _geometry(self).whole

    @property
    def reads_back(self) -> bool:
        """Whether a storage that was written with it gives the same tensor when read with it."""
        rounded = self.dtype == torch.complex32
        return self.whole and not rounded and len({0, *(self.varying or ())}) <= 2

    @property
    def words(self) -> int:
        """How many a padded one has."""
        assert self.varying is not None
        return sum(map(bool, self.varying)) + len(self.shape) * (not self.whole)

    def extent(self, words: Iterable[Offset]) -> Extent:
        rest, varying = iter(words), self.varying or [0] * len(self.shape)
        return Extent(tuple(next(rest) if each else n for n, each in zip(self.shape, varying)))


class _Geometry(NamedTuple):
    order: tuple[int, ...]
    """The dimensions, outermost in memory first."""
    distinct: tuple[int, ...]
    """The sizes in that order, with 1 for a broadcast dimension."""
    runs: tuple[tuple[int, int], ...]
    """Sizes and strides in that order, with dimensions that continue each other merged."""
    capacity: int
    whole: bool
    grid: tuple[int, ...] | None
    """The shape, with one dimension for each run, of which the tensor is a box."""


@functools.lru_cache(maxsize=4096)
def _geometry(layout: Layout) -> _Geometry:
    shape, strides = layout.shape, layout.strides
    moving = [dim for dim, size in enumerate(shape) if size > 1 and strides[dim] > 0]
    by_stride = sorted(moving, key=lambda dim: -strides[dim])
    moved = dict(zip(moving, by_stride))
    order = tuple(moved.get(dim, dim) for dim in range(len(shape)))
    distinct = tuple(shape[dim] if dim in moved else 1 for dim in order)

    runs = [(1, 1)]
    for dim in reversed(by_stride):
        size, stride = runs[0]
        if strides[dim] == size * stride:
            runs[0] = (size * shape[dim], stride)
        else:
            runs.insert(0, (shape[dim], strides[dim]))

    capacity = -(-layout.nbytes // layout.dtype.itemsize)
    pairs = list(itertools.pairwise(runs))
    nested = all(
        outer % inner == 0 and outer >= size * inner for (_, outer), (size, inner) in pairs
    )
    grid = (-(-capacity // runs[0][1]), *(outer // inner for (_, outer), (_, inner) in pairs))
    whole = runs == [(capacity, 1)] and not (layout.empty or layout.wraps)
    boxed = nested and not layout.wraps
    return _Geometry(order, distinct, tuple(runs), capacity, whole, grid if boxed else None)


def dense_like(layout: Layout, shape: tuple[int, ...]) -> Layout:
    """A whole layout of that shape. It keeps the broadcasts, and a whole layout's order."""
    order = _geometry(layout).order if layout.whole else range(len(shape))
    strides, count = [0] * len(shape), 1
    for dim in reversed(order):
        if shape[dim] > 1 and layout.strides[dim]:
            strides[dim], count = count, count * shape[dim]
    nbytes = count * layout.dtype.itemsize
    return layout._replace(shape=shape, strides=tuple(strides), nbytes=nbytes, wraps=False)


def stored_spec(layout: Layout, old: Spec | None = None) -> Spec:
    """How to store a slot after a write. It stays as it was if it can, so that loops settle."""
    geometry, dtype = _geometry(layout), storage_dtype(layout.dtype)
    if old is not None and old.dtype == dtype:
        return old
    if geometry.whole:
        return Spec(geometry.distinct, dtype)
    if old is None:
        return Spec((geometry.capacity,), dtype)
    return Spec(old.shape, unsigned(old.dtype)) if old.dtype == bool or widens(old.dtype) else old


def read(value: Array | None, layout: Layout, offset: Site = 0) -> Array:
    """The tensor's elements. Memory that was never written, whose value is None, holds zeros."""
    if value is None or layout.empty:
        return _apply_bits(jnp.zeros(*layout.spec), layout)
    geometry = _geometry(layout)
    value = reinterpret(value, storage_dtype(layout.dtype))
    if geometry.whole:
        value = fit(value, geometry.distinct)
        if isinstance(offset, tuple):
            value = _in_memory(layout, offset).spread(value)
    elif isinstance(offset, tuple):
        value = value.ravel().at[_true_positions(layout, offset)].get(mode="clip")
    elif geometry.grid is not None:
        box = [size for size, _ in geometry.runs]
        corner = _corner(geometry, offset)
        value = lax.dynamic_slice(
            fit(value, geometry.grid), corner, box, allow_negative_indices=False
        )
    else:
        value = value.ravel().at[_positions(geometry, offset)].get(mode="promise_in_bounds")
    inverse = sorted(range(len(geometry.order)), key=geometry.order.__getitem__)
    value = lax.transpose(lax.reshape(value, geometry.distinct), inverse)
    if layout.dtype == torch.complex32:
        parts = lax.bitcast_convert_type(value, np.float16).astype(np.float32)
        value = lax.complex(parts[..., 0], parts[..., 1])
    return lax.broadcast_in_dim(_apply_bits(value, layout), layout.shape, range(value.ndim))


def write(value: Array | None, layout: Layout, offset: Site, new: Array) -> Array:
    """The slot's value after the tensor's elements are replaced by `new`."""
    geometry = _geometry(layout)
    new = _apply_bits(new, layout)
    if layout.dtype == torch.complex32:
        parts = jnp.stack([new.real, new.imag], -1).astype(np.float16)
        new = lax.bitcast_convert_type(parts, np.uint32)
    new = lax.transpose(new, geometry.order)
    if new.shape != geometry.distinct:
        new = lax.slice(new, [0] * new.ndim, geometry.distinct)
    if geometry.whole:
        return _in_memory(layout, offset).pack(new) if isinstance(offset, tuple) else new

    stored = stored_spec(layout, None if value is None else Spec(value.shape, value.dtype))
    if value is None:
        value = jnp.zeros(*stored)
    if widens(new.dtype) or (value.dtype != new.dtype and new.dtype.kind != "c"):
        # Other data may share the storage, and only integers carry every bit pattern unchanged.
        new = reinterpret(new, unsigned(new.dtype))
    value = reinterpret(value, new.dtype)
    # XLA would fuse what computes `new` into the update in place, even if that reads other places
    # of the same storage, which are then already overwritten.
    new = lax.optimization_barrier(lax.reshape(new, [size for size, _ in geometry.runs]))
    if isinstance(offset, tuple):
        places = _in_memory(layout, offset).fill(_true_positions(layout, offset), value.size)
        value = value.ravel().at[places.reshape(new.shape)].set(new, mode="drop")
    elif geometry.grid is not None:
        corner = _corner(geometry, offset)
        value = lax.dynamic_update_slice(
            fit(value, geometry.grid), new, corner, allow_negative_indices=False
        )
    else:
        value = value.ravel().at[_positions(geometry, offset)].set(new, mode="promise_in_bounds")
    return fit(reinterpret(value, stored.dtype), stored.shape)


def read_host(value: np.ndarray, layout: Layout, offset: int) -> np.ndarray:
    """The tensor's elements, as a view of a value on the host, ignoring the conj and neg bits."""
    size = layout.dtype.itemsize
    strides = [stride * size for stride in layout.strides]
    raw = value.reshape(-1).view(np.uint8)
    return np.ndarray(layout.shape, storage_dtype(layout.dtype), raw, offset * size, strides)


def _apply_bits(value: Array, layout: Layout) -> Array:
    value = jnp.conj(value) if layout.conj else value
    return lax.neg(value) if layout.neg else value


def _in_memory(layout: Layout, site: tuple[Offset, ...]) -> Extent:
    """The true sizes of a padded layout's distinct elements, outermost in memory first."""
    geometry, sizes = _geometry(layout), layout.extent(site[1:]).sizes
    return Extent(
        tuple(sizes[d] if n > 1 else 1 for d, n in zip(geometry.order, geometry.distinct))
    )


def _true_positions(layout: Layout, site: tuple[Offset, ...]) -> Array:
    """Those of the distinct elements of a padded layout that is not whole."""
    box, strides = _geometry(layout).distinct, site[len(site) - len(layout.shape) :]
    steps = (
        lax.broadcasted_iota(np.int64, box, d) * strides[d] for d, n in enumerate(box) if n > 1
    )
    return sum(steps, start=jnp.full(box, site[0], np.int64))


def _corner(geometry: _Geometry, offset: Offset) -> list[Offset]:
    corner: list[Offset] = []
    for _, stride in geometry.runs[:-1]:
        if isinstance(offset, int):
            start, offset = divmod(offset, stride)
            corner.append(start)
        else:
            corner.append(lax.div(offset, np.int64(stride)))
            offset = lax.rem(offset, np.int64(stride))
    return [*corner, offset]


def _positions(geometry: _Geometry, offset: Offset) -> Array:
    box = [size for size, _ in geometry.runs]
    steps = (
        lax.broadcasted_iota(np.int64, box, dim) * stride
        for dim, (_, stride) in enumerate(geometry.runs)
    )
    return sum(steps, start=jnp.asarray(offset))
