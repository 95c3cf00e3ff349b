"""Ops whose result has a shape that depends on data, or is a Python value.

Each reads one number back, and goes on with ops of fixed shapes.
"""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from torch_xlite.lowering.checks import require
from torch_xlite.lowering.padding import IGNORED, filling
from torch_xlite.lowering.registry import decomposes, lowers
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


@decomposes(aten.equal, reads_values=True)
def equal(x: Tensor, y: Tensor) -> bool:
    return x.shape == y.shape and bool((x == y).all())


@lowers(aten._assert_async.default, aten._assert_async.msg, padding=IGNORED)
def assert_async(x: Array, message: str | None = None) -> None:
    default = "Expected Tensor with single nonzero value, but got zero"
    require(x != 0, default if message is None else message or "Assertion is failed")


@lowers(aten.nonzero_static, padding=filling(True, x=0)._replace(implied=("size",)))
def nonzero_static(x: Array, *, size: int, fill_value: int, out: Spec) -> Array:
    size = out.shape[0]
    if x.size == 0:  # XLA's compiler dies of the division by a constant size of 0.
        return jnp.full((size, x.ndim), fill_value)
    chosen = x.ravel() != 0
    rows = jnp.where(chosen, jnp.cumsum(chosen, dtype=np.int64) - 1, size)
    flat = jnp.full(size, -1, np.int64).at[rows].set(jnp.arange(x.size), mode="drop")
    return jnp.where(flat[:, None] < 0, fill_value, jnp.stack(jnp.unravel_index(flat, x.shape), 1))


@decomposes(aten.nonzero, reads_values=True)
def nonzero(x: Tensor) -> Tensor:
    found = torch.nonzero_static(x, size=int((x != 0).sum()))
    return found.t().contiguous().t()


@decomposes(aten.masked_select, reads_values=True)
def masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.reshape(-1).index_select(0, mask.reshape(-1).nonzero().view(-1))


def _has_output_size(repeats: Tensor, *, output_size: int | None) -> bool:
    return output_size is not None


def _of_output_size(op: OpOverload, repeats: Tensor, *, output_size: int) -> Tensor:
    return op(repeats).new_empty(output_size)


@lowers(aten.repeat_interleave.Tensor, when=_has_output_size, infer=_of_output_size)
def repeat_interleave(repeats: Array, *, output_size: int) -> Array:
    require(repeats >= 0, "repeats can not be negative")
    require(repeats.sum() == output_size, "allocated size does not match required size")
    return jnp.repeat(jnp.arange(repeats.size), repeats, total_repeat_length=output_size)


@decomposes(aten.repeat_interleave.Tensor, reads_values=True)
def repeat_interleave_counted(repeats: Tensor) -> Tensor:
    negative, total = torch.stack([(repeats < 0).sum(), repeats.sum()]).tolist()
    torch._check(not negative, lambda: "repeats can not be negative")
    return aten.repeat_interleave.Tensor(repeats, output_size=total)


@decomposes(aten.bincount, reads_values=True)
def bincount(x: Tensor, weights: Tensor | None, minlength: int) -> Tensor:
    if x.numel() == 0:
        return x.new_zeros(minlength, dtype=torch.int64)
    low, high = torch.stack(x.aminmax()).tolist()
    torch._check(low >= 0, lambda: "bincount only supports 1-d non-negative integral inputs.")
    if weights is None:
        weights = torch.ones_like(x, dtype=torch.int64)
    elif weights.dtype != torch.float32:
        weights = weights.double()
    return weights.new_zeros(max(high + 1, minlength)).index_add(0, x.long(), weights)


def _runs(rows: Tensor, order: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """The first of each run of equal rows, each row's run, and the runs' lengths."""
    ordered = rows if order is None else rows[order]
    starts = torch.ones(len(rows), dtype=torch.bool, device=rows.device)
    differs = ordered[1:] != ordered[:-1]
    starts[1:] = differs if rows.ndim == 1 else differs.flatten(1).any(1)
    first, run = starts.nonzero().view(-1), starts.cumsum(0) - 1
    counts = first.diff(append=first.new_full([1], len(rows)))
    return ordered[first], run if order is None else run.scatter(0, order, run), counts


def _unique_elements(
    x: Tensor, sort: bool, return_inverse: bool, return_counts: bool
) -> tuple[Tensor, Tensor, Tensor]:
    flat = x.reshape(-1)
    values, inverse, counts = _runs(flat, flat.argsort(stable=True) if sort else None)
    return (
        values,
        inverse.view(x.shape) if return_inverse else inverse.new_empty(0),
        counts if return_counts else counts.new_empty(0),
    )


def _unique_slices(x: Tensor, dim: int, sort: bool) -> tuple[Tensor, Tensor, Tensor]:
    rows = x.movedim(dim, 0)
    order = _row_order(rows.reshape(len(rows), -1)) if sort and x.numel() else None
    values, inverse, counts = _runs(rows, order)
    return values.movedim(0, dim), inverse, counts


def _row_order(rows: Tensor) -> Tensor:
    """The lexicographic order. Merging the ranks of neighbouring columns halves their number."""
    if rows.is_floating_point() and rows.isnan().any():
        # A NaN ties with every value. That is no order, so only PyTorch's own sort has its answer.
        groups = rows.cpu().unique(dim=0, return_inverse=True)[1]
        return groups.argsort(stable=True).to(rows.device)
    while rows.shape[1] > 1:
        values, order = rows.sort(0)
        ranks = (values != values.roll(1, 0)).cumsum(0)
        ranks = torch.constant_pad_nd(ranks.scatter(0, order, ranks), [0, rows.shape[1] % 2])
        rows = ranks[:, ::2] * (len(rows) + 1) + ranks[:, 1::2]
    return rows[:, 0].argsort(stable=True)


@decomposes(aten._unique2, reads_values=True)
def unique(x: Tensor, sort: bool, return_inverse: bool, return_counts: bool) -> tuple[Tensor, ...]:
    return _unique_elements(x, True, return_inverse, return_counts)


@decomposes(aten._unique, reads_values=True)
def unique_without_counts(x: Tensor, sort: bool, return_inverse: bool) -> tuple[Tensor, ...]:
    return _unique_elements(x, True, return_inverse, False)[:2]


@decomposes(aten.unique_consecutive, reads_values=True)
def unique_consecutive(
    x: Tensor, return_inverse: bool, return_counts: bool, dim: int | None
) -> tuple[Tensor, ...]:
    if dim is None or (dim == 0 and x.ndim == 1):
        return _unique_elements(x, False, return_inverse, return_counts)
    return _unique_slices(x, dim, sort=False)


@decomposes(aten.unique_dim, reads_values=True)
def unique_dim(x: Tensor, dim: int, *_: bool) -> tuple[Tensor, ...]:
    return _unique_slices(x, dim, sort=True)


@decomposes(aten.unique_dim_consecutive, reads_values=True)
def unique_dim_consecutive(x: Tensor, dim: int, *_: bool) -> tuple[Tensor, ...]:
    return _unique_slices(x, dim, sort=False)
