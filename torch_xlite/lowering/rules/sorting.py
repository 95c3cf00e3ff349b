"""Sorting, selection by rank, and searching. NaN ranks highest, and -0 equals 0.

Of equal elements the earlier comes first. Most of ATen's kernels leave that to chance, so neither
the rules nor their `host` functions take the places of ties from those.
"""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor

from torch_xlite.lowering.candidates import step
from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.padding import Padded, Padding, along
from torch_xlite.lowering.promotion import Promote, is_inexact, widen
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.shapes import axis
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def keys_of(x: Array) -> Array:
    """Unsigned integers in the order of the values. XLA compares those fastest, and exactly."""
    if x.dtype.kind in "bu":
        return x.astype(f"uint{8 * x.dtype.itemsize}")
    unsigned = np.dtype(f"uint{8 * x.dtype.itemsize}")
    bits, sign = lax.bitcast_convert_type(x, unsigned), unsigned.type(1 << 8 * x.dtype.itemsize - 1)
    if not is_inexact(x.dtype):
        return bits ^ sign
    magnitude = bits & ~sign
    keys = jnp.where(bits < sign, sign + magnitude, sign - magnitude)
    return jnp.where(x != x, ~unsigned.type(0), keys)


@step
def ranking(x: Array, descending: bool = False) -> Array:
    """The places of the last dimension's elements, in stable sorted order."""
    keys = ~keys_of(x) if descending else keys_of(x)
    places = lax.broadcasted_iota(np.uint64, x.shape, x.ndim - 1)
    if keys.dtype.itemsize == 8 or x.shape[-1] >> 32:
        return lax.sort((keys, places), num_keys=1)[1].astype(np.int64)
    # XLA sorts one array several times faster than two.
    packed = lax.sort(keys.astype(np.uint64) << 32 | places, is_stable=False)
    return packed.astype(np.uint32).astype(np.int64)


def pick(x: Array, places: Array) -> Array:
    return jnp.take_along_axis(x, places, -1, mode="clip")


def _select(x: Array, dim: int, out: Spec, choose: Callable[[Array], Array]) -> tuple[Array, Array]:
    """The values and places that `choose` picks, when it is given `dim` as the last dimension."""
    dim = axis(dim, x.ndim)
    rows = jnp.moveaxis(jnp.atleast_1d(x), dim, -1)
    places = choose(rows)
    values, places = (jnp.moveaxis(part, -1, dim) for part in (pick(rows, places), places))
    return values.reshape(out.shape), places.reshape(out.shape)


def _sort_on_host(x: Tensor, *, stable: bool | None, dim: int, descending: bool) -> Any:
    return x.sort(stable=True, dim=dim, descending=descending)


@lowers(aten.sort.stable, host=_sort_on_host, padding=along(True))
def sort(
    x: Array, *, stable: bool | None, dim: int, descending: bool, out: Spec
) -> tuple[Array, Array]:
    return _select(x, dim, out, lambda rows: ranking(rows, descending))


def _topk_on_host(x: Tensor, k: int, dim: int, largest: bool, ordered: bool) -> Any:
    if x.ndim == 0 or x.numel() == 0 or k == 0:
        return x.topk(k, dim, largest)
    # Only these elements can be chosen: the first k, and all that tie with the last of those.
    last = x.topk(k, dim, largest).values.narrow(dim, k - 1, 1)
    beaten = (x < last) | (last.isnan() & ~x.isnan()) if largest else (x > last)
    count = x.shape[dim] - int(beaten.sum(dim).min())
    places = x.topk(count, dim, largest, sorted=False).indices.sort(dim).values
    values, order = x.gather(dim, places).sort(stable=True, dim=dim, descending=largest)
    return values.narrow(dim, 0, k).clone(), places.gather(dim, order.narrow(dim, 0, k))


@step
def first(rows: Array, k: int, largest: bool) -> Array:
    """As the start of `ranking`."""
    if widen(rows).dtype != np.float32:
        return ranking(rows, largest)[..., :k]
    # XLA's partial sort takes only float32, and goes by the signs of NaNs and zeros too.
    rows = jnp.where(rows != rows, np.nan, jnp.where(rows == 0, 0, widen(rows)))
    return lax.top_k(rows if largest else -rows, k)[1]


@lowers(aten.topk, host=_topk_on_host, padding=along(True))
def topk(
    x: Array, k: int, dim: int, largest: bool, ordered: bool, *, out: Spec
) -> tuple[Array, Array]:
    return _select(x, dim, out, lambda rows: first(rows, k, largest))


def _kept(values: Tensor, places: Tensor, dim: int, keepdim: bool) -> tuple[Tensor, Tensor]:
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


def _kthvalue_on_host(x: Tensor, k: int, dim: int, keepdim: bool) -> Any:
    value = x.kthvalue(k, dim, keepdim=True).values
    places = ((x == value) | (x.isnan() & value.isnan())).max(dim, keepdim=True).indices
    return _kept(x.gather(dim, places), places, dim, keepdim)


@step
def kth(rows: Array, k: int) -> Array:
    """Any place that holds the value of that rank, counted from 1."""
    return ranking(rows)[..., k - 1 : k]


@lowers(aten.kthvalue, host=_kthvalue_on_host)
def kthvalue(x: Array, k: int, dim: int, keepdim: bool, *, out: Spec) -> tuple[Array, Array]:
    """The place is the first that holds the value."""

    def choose(rows: Array) -> Array:
        keys = keys_of(rows)
        return jnp.argmax(keys == pick(keys, kth(rows, k)), -1, keepdims=True)

    return _select(x, dim, out, choose)


@step
def median_place(rows: Array) -> Array:
    """The place of the lower median of the values that are not NaN."""
    count = jnp.sum(rows == rows, -1, keepdims=True)
    return pick(ranking(rows), (jnp.where(count == 0, rows.shape[-1], count) - 1) // 2)


def _middle_or_nan(rows: Array) -> Array:
    nan = rows != rows
    return jnp.where(nan.any(-1, keepdims=True), nan.argmax(-1, keepdims=True), median_place(rows))


@lowers(aten.median.dim)
def median_dim(x: Array, dim: int, keepdim: bool, *, out: Spec) -> tuple[Array, Array]:
    return _select(x, dim, out, _middle_or_nan)


@lowers(aten.nanmedian.dim)
def nanmedian_dim(x: Array, dim: int, keepdim: bool, *, out: Spec) -> tuple[Array, Array]:
    return _select(x, dim, out, median_place)


def _of_all_on_host(median: Callable[..., Any]) -> Callable[[Tensor], Tensor]:
    """Only the kernel for a dimension breaks the tie of 0 and -0 by their places."""
    return lambda x: median(x.flatten(), 0).values if x.numel() else median(x)


@lowers(aten.median, host=_of_all_on_host(torch.median), host_if=is_inexact)
def median(x: Array, *, out: Spec) -> Array:
    return _select(x.ravel(), 0, out, _middle_or_nan)[0] if x.size else jnp.asarray(np.nan)


@lowers(aten.nanmedian, host=_of_all_on_host(torch.nanmedian), host_if=is_inexact)
def nanmedian(x: Array, *, out: Spec) -> Array:
    return _select(x.ravel(), 0, out, median_place)[0] if x.size else jnp.asarray(np.nan)


def _mode_on_host(x: Tensor, dim: int, keepdim: bool) -> Any:
    if x.ndim == 0 or x.numel() == 0:
        return x.mode(dim, keepdim)
    values, order = x.sort(stable=True, dim=dim)
    rank = torch.ones_like(order).cumsum(dim) - 1
    run_start = (rank * (values != values.roll(1, dim))).cummax(dim).values
    end = (rank - run_start).argmax(dim, keepdim=True)
    return _kept(values.gather(dim, end), order.gather(dim, end), dim, keepdim)


@lowers(aten.mode, host=_mode_on_host)
def mode(x: Array, dim: int, keepdim: bool, *, out: Spec) -> tuple[Array, Array]:
    def choose(rows: Array) -> Array:
        order, last = ranking(rows), rows.ndim - 1
        values, rank = pick(rows, order), lax.broadcasted_iota(np.int64, rows.shape, last)
        run_start = lax.cummax(jnp.where(values != jnp.roll(values, 1, last), rank, 0), last)
        return pick(order, jnp.argmax(rank - run_start, last, keepdims=True))

    return _select(x, dim, out, choose)


def bisect(ordered: Array, x: Array, right: bool) -> Array:
    """Where each value goes in its row, or in the only row. A NaN goes last."""
    size = ordered.shape[-1]
    x = x.reshape(*ordered.shape[:-1], -1)

    def halve(_: Any, limits: tuple[Array, Array]) -> tuple[Array, Array]:
        low, high = limits
        middle = (low + high) >> 1
        met = pick(ordered, middle)
        before = (met > x if right else met >= x) | (low == high)
        return jnp.where(before, low, middle + 1), jnp.where(before, middle, high)

    limits = jnp.zeros(x.shape, np.int64), jnp.full(x.shape, size, np.int64)
    return lax.fori_loop(0, size.bit_length(), halve, limits)[0] if size else limits[0]


def _sorter_bounds(ordered: Any, *arguments: Any) -> list[Bounds]:
    sorter, text = arguments[-1], "torch.searchsorted(): sorter index out of range"
    return [] if sorter is None else [Bounds(sorter, 0, ordered.shape[-1], text, RuntimeError)]


@lowers(
    aten.searchsorted.Tensor, aten.searchsorted.Scalar, promote=Promote.EXACT, bounds=_sorter_bounds
)
def searchsorted(
    ordered: Array, x: Array, *, out_int32: bool, right: bool, side: str | None, sorter: Raw | None
) -> Array:
    ordered = ordered if sorter is None else pick(ordered, sorter)
    return bisect(ordered, x, right or side == "right").reshape(x.shape)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar, promote=Promote.EXACT)
def bucketize(x: Array, boundaries: Array, *, out_int32: bool, right: bool) -> Array:
    return bisect(boundaries, x, right).reshape(x.shape)


def _padded_members(call: Padded) -> Array:
    call.refuse("members")
    return call.run()


@lowers(
    aten.isin.Tensor_Tensor,
    aten.isin.Tensor_Scalar,
    aten.isin.Scalar_Tensor,
    promote=Promote.EXACT,
    padding=Padding(_padded_members, True),
)
def isin(x: Array, members: Array, *, assume_unique: bool, invert: bool) -> Array:
    members = members.ravel()
    if min(x.size, members.size) <= 8 * math.log2(x.size + members.size + 1):
        return jnp.any(x[..., None] == members, -1) ^ invert
    ordered, keys = lax.sort(keys_of(members)), keys_of(x)
    nearest = pick(ordered, bisect(ordered, keys, right=False)).reshape(x.shape)
    return ((nearest == keys) & (x == x)) ^ invert
