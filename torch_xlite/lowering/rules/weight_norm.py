"""Ops that set or limit the norms of a weight's slices."""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Raw, Scalar, lowers
from torch_xlite.lowering.rules.reductions import vector_norm
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def _sum_slices(x: Array, dim: int) -> Array:
    return x.sum([axis for axis in range(x.ndim) if axis != dim], keepdims=True)


@lowers(aten._weight_norm_interface, promote=Promote.WIDEN)
def weight_norm(v: Array, g: Array, dim: int) -> tuple[Array, Array]:
    norms = jnp.sqrt(_sum_slices(v * v, dim))
    return v * (g.reshape(norms.shape) / norms), norms.reshape(g.shape)


@lowers(aten._weight_norm_interface_backward, promote=Promote.WIDEN)
def weight_norm_backward(
    grad: Array, v: Array, g: Array, norms: Array, dim: int
) -> tuple[Array, Array]:
    along = _sum_slices(grad * v, dim)
    norms = norms.reshape(along.shape)
    along, scale = along / norms, g.reshape(along.shape) / norms
    return scale * (grad - v * (along / norms)), along.reshape(g.shape)


def _row_bounds(table: Any, indices: Any, *_: Any) -> list[Bounds]:
    return [Bounds(indices, -table.shape[0], table.shape[0], "index {} out of range in self")]


@lowers(aten.embedding_renorm_, bounds=_row_bounds)
def embedding_renorm(table: Array, indices: Raw, limit: Scalar, order: float) -> Array:
    indices = indices.ravel()
    rows = table.at[indices].get(mode="clip")
    norms = vector_norm(rows, order, 1, True, out=Spec((len(rows), 1), rows.dtype))
    scales = jnp.where(norms > limit, limit / (norms + 1e-7), 1).astype(norms.dtype)
    return table.at[indices].set((rows * scales).astype(table.dtype), mode="drop")
