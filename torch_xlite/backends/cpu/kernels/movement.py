"""Ops that move many elements, which XLA does slowly."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.backends.cpu import library
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.backends.cpu.library import Cut
from torch_xlite.lowering.rules.movement import roll
from torch_xlite.lowering.rules.scatter import scatter_add
from torch_xlite.lowering.shapes import axis
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def _rolls_rows(x: Array, dims: Sequence[int]) -> bool:
    return len(dims) == 1 and axis(dims[0], x.ndim) == x.ndim - 1 and library.suits_rows(x)


@kernels.replaces(roll, when=_rolls_rows)
def aten_roll(x: Array, shifts: Sequence[int]) -> Array:
    """XLA would choose between the two parts at every element."""
    return library.along_rows(aten.roll.default, x, (shifts, [-1]), x.shape[-1], {0: x.dtype})[0]


def _scatters_rows(x: Array, dim: int, index: Array, source: Array) -> bool:
    by_rows = axis(dim, x.ndim) > 0 and len(x) == len(index) == len(source)
    return by_rows and index.size >= x.size and library.suits_elements(x)


@kernels.replaces(scatter_add, when=_scatters_rows)
def aten_scatter_add(x: Array, dim: int, index: Array, source: Array) -> Array:
    """XLA's has one thread. The op's bounds report the indices that are out of range."""
    index = jnp.clip(index.astype(np.int64), 0, x.shape[dim] - 1)
    arguments, results = (Cut(x), dim, Cut(index), Cut(source)), {0: Spec(x.shape, x.dtype)}
    count = library.pieces(len(x), x.nbytes)
    return library.call(aten.scatter_add.default, arguments, results, count)[0]
