"""Sorting and selection in many elements, where XLA has one thread or sorts too much."""

from typing import Any

import numpy as np
import torch
from jax import Array, lax

from torch_xlite.backends.cpu import library
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.lowering.promotion import widen
from torch_xlite.lowering.rules import sorting as rules
from torch_xlite.lowering.rules.sorting import keys_of, pick

aten = torch.ops.aten


def _places(op: Any, rows: Array, width: int, *options: Any) -> Array:
    return library.along_rows(op, rows, options, width, {1: np.int64})[0]


def _are_many(rows: Array) -> bool:
    return library.suits_rows(rows)


def _sorts_faster(x: Array, descending: bool) -> bool:
    by_radix = x.ndim == 1 and x.dtype.kind in "iu" and not descending
    return (by_radix or x.dtype.itemsize == 8) and library.suits_rows(x)


@kernels.replaces(rules.ranking, when=_sorts_faster)
def aten_order(x: Array, descending: bool) -> Array:
    return _places(aten.sort.stable, x, x.shape[-1], True, -1, descending)


def _selects_faster(rows: Array, k: int) -> bool:
    length = rows.shape[-1]
    by_xla = (widen(rows).dtype == np.float32 and rows.size == length) or length >> 31
    return k > 0 and library.suits_rows(rows) and not by_xla


@kernels.replaces(rules.first, when=_selects_faster)
def aten_first(rows: Array, k: int, largest: bool) -> Array:
    """The kernel sees no ties, since each key ends in its place."""

    def least(keys: Array) -> Array:
        places = lax.broadcasted_iota(np.int64, rows.shape, rows.ndim - 1)
        packed = keys.astype(np.int64) << 31 | places
        return _places(aten.topk.default, packed, k, k, -1, False, True)

    keys = ~keys_of(rows) if largest else keys_of(rows)
    if keys.dtype.itemsize < 8:
        return least(keys)
    # These leave no room for a place, so they are ranked only against the last to be chosen.
    last = pick(keys, _places(aten.topk.default, rows, k, k, -1, largest, True)[..., -1:])
    chosen = least((keys >= last).astype(np.int8) + (keys > last))
    return pick(chosen, rules.ranking(pick(keys, chosen)))


@kernels.replaces(rules.kth, when=_are_many)
def aten_kth(rows: Array, k: int) -> Array:
    return _places(aten.kthvalue.default, rows, 1, k, -1, True)


@kernels.replaces(rules.median_place, when=_are_many)
def aten_middle(rows: Array) -> Array:
    return _places(aten.nanmedian.dim, rows, 1, -1, True)
