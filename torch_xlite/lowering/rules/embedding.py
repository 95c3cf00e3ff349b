"""Table lookups, and the loss that picks one class in each row."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.padding import IGNORED, Padded, Padding, highest
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

NONE, MEAN, SUM = range(3)
"""PyTorch's codes for the reduction of a loss."""


def _row_bounds(table: Any, indices: Any, *_: Any) -> list[Bounds]:
    return [Bounds(indices, 0, table.shape[0], "index out of range in self")]


@lowers(aten.embedding, bounds=_row_bounds, padding=IGNORED)
def embedding(table: Array, indices: Raw, *_: object) -> Array:
    return jnp.take(table, indices, axis=0, mode="clip")


def _padded_lookups(call: Padded) -> Array:
    return call.run(indices=call.filled("indices", highest), rows=call.arguments["out"].shape[0])


@lowers(
    aten.embedding_dense_backward,
    promote=Promote.WIDEN,
    padding=Padding(_padded_lookups, implied=("rows",)),
)
def embedding_backward(
    grad: Array, indices: Raw, rows: int, padding: int, by_frequency: bool, *, out: Spec
) -> Array:
    indices = jnp.where(indices == padding, rows, indices.astype(np.int64)).ravel()
    grad = grad.reshape(indices.size, out.shape[1])
    total = jnp.zeros(out.shape, grad.dtype).at[indices].add(grad, mode="drop")
    if by_frequency:
        uses = jnp.zeros(rows, grad.dtype).at[indices].add(1, mode="drop")
        total = total / jnp.maximum(uses, 1)[:, None]
    return total


def _class_bounds(x: Any, target: Any, weight: Any, reduction: int, ignored: int) -> list[Bounds]:
    classes = x.shape[_class_axis(x)]
    return [Bounds(target, 0, classes, "Target {} is out of bounds.", ignored=ignored)]


def _padded_targets(call: Padded) -> Any:
    target = call.arguments["target"].astype(np.int64)
    return call.run(target=call.extents["target"].fill(target, call.arguments["ignored"]))


@lowers(
    aten.nll_loss_forward,
    aten.nll_loss2d_forward,
    promote=Promote.WIDEN,
    bounds=_class_bounds,
    padding=Padding(_padded_targets),
)
def nll_loss(
    x: Array, target: Raw, weight: Array | None, reduction: int, ignored: int, *, out: Spec
) -> tuple[Array, Array]:
    target, counted, weights = _targets(x, target, weight, ignored)
    picked = jnp.take_along_axis(x, target, _class_axis(x), mode="clip") if x.size else weights
    losses = jnp.where(counted, -picked * weights, 0)
    if reduction == NONE:
        return losses.reshape(out.shape), weights.sum() * (x.ndim == 1)
    return losses.sum() / (weights.sum() if reduction == MEAN else 1), weights.sum()


@lowers(
    aten.nll_loss_backward,
    aten.nll_loss2d_backward,
    promote=Promote.WIDEN,
    padding=Padding(_padded_targets),
)
def nll_loss_backward(
    grad: Array,
    x: Spec,
    target: Raw,
    weight: Array | None,
    reduction: int,
    ignored: int,
    total_weight: Array,
) -> Array:
    target, counted, weights = _targets(Spec(x.shape, grad.dtype), target, weight, ignored)
    grad = grad.reshape(target.shape if reduction == NONE else ())
    grad = -weights * (grad / total_weight.reshape(()) if reduction == MEAN else grad)
    # A comparison fuses into what follows, where a scatter would fill a buffer with zeros first.
    dtype = np.int32 if x.shape[_class_axis(x)] <= 1 << 31 else np.int64
    classes = lax.broadcasted_iota(dtype, x.shape, _class_axis(x))
    return jnp.where(classes == jnp.where(counted, target, -1).astype(dtype), grad, 0)


def _class_axis(x: Any) -> int:
    return min(1, x.ndim - 1)


def _targets(
    x: Array | Spec, target: Array, weight: Array | None, ignored: int
) -> tuple[Array, Array, Array]:
    """The targets with the class axis put back, which of them count, and with what weight."""
    shape = [1 if axis == _class_axis(x) else size for axis, size in enumerate(x.shape)]
    target = target.astype(np.int64).reshape(shape)
    counted = target != ignored
    weights = 1 if weight is None else jnp.take(weight.ravel(), target, mode="clip")
    return target, counted, jnp.where(counted, weights, 0).astype(x.dtype)
