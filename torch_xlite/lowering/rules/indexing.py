"""Reading and writing at indices that are tensors."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.shapes import axis

aten = torch.ops.aten


def _select_bounds(x: Any, dim: int, index: Any) -> list[Bounds]:
    size = x.shape[dim] if x.ndim else 1
    return [Bounds(index, 0, size, "index out of range in self")]


@lowers(aten.index_select, bounds=_select_bounds)
def index_select(x: Array, dim: int, index: Raw) -> Array:
    return jnp.take(x, index.reshape(-1), axis(dim, x.ndim), mode="clip") if x.ndim else x
