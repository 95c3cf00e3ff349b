"""Matrix products in the forms that XLA gives to YNNPACK, which is twice as fast as Eigen.

That needs the left operand's rows to be contiguous along the contraction. The product of the
transposes, swapped, is the transposed product; whichever of the two forms moves fewer elements is
taken.

XLA adds the terms of a product with a vector one after another, so a long one is a sum in stages.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.backends.cpu import host_products, reductions
from torch_xlite.backends.cpu.bfloat16 import moved, widened
from torch_xlite.ir.primitives import Node, Value

FEW_ROWS = 32
"""With no more rows than this, repacking a transposed right operand costs more than the product."""
MAX_UNSTAGED = 1 << 14
"""The longest contraction of a matrix with a vector that is left to XLA, whose kernel is faster."""
MIN_STRIPED = 1 << 19
STRIPE = 16


def emit(node: Node) -> Array:
    (left_axes, right_axes), (left_batch, right_batch) = node.eqn.params["dimension_numbers"]
    left, right = node.inputs
    if len(left_axes) == 1 and tuple(left_batch) == tuple(right_batch) and _needs_stages(node):
        return _in_stages(node)
    batch = tuple(range(left.aval.ndim - 2))
    plain = left.aval.ndim == right.aval.ndim >= 2 and len(left_axes) == 1
    if not (plain and tuple(left_batch) == tuple(right_batch) == batch):
        return node.bind(left.array, right.array)[0]

    a, b = Matrices.of(left, left_axes[0]), Matrices.of(right, right_axes[0])
    result = node.outputs[0]
    if not batch and 1 in result.aval.shape and a.array.dtype.itemsize >= 4:
        return node.bind(left.array, right.array)[0]
    if result.aval.dtype == "f4" and _is_emulated(a, b):
        a, b = (x._replace(array=widened(x.array)) for x in (a, b))
    if _transposed(b, a) + result.size < _transposed(a, b):
        return _transpose(_product(node, b, a))
    return _product(node, a, b)


def _needs_stages(node: Node) -> bool:
    """Whether each product of the batch has a vector in it, and is too long for one running sum."""
    ((axis,), _), (batch, _) = node.eqn.params["dimension_numbers"]
    shape = node.inputs[0].aval.shape
    vector = shape[axis] * math.prod(shape[each] for each in batch)
    vectors = sum(value.size == vector for value in node.inputs)
    rounds = node.outputs[0].aval.dtype.kind in "fc"
    longest = reductions.MAX_ROWS if vectors == 2 else MAX_UNSTAGED
    return rounds and vectors > 0 and shape[axis] > longest


def _in_stages(node: Node) -> Array:
    (left_axis, right_axis), (batch, _) = node.eqn.params["dimension_numbers"]
    result, operands = node.outputs[0].aval, []
    for array, (axis,) in zip(map(jnp.asarray, node.arrays), (left_axis, right_axis)):
        free = [each for each in range(array.ndim) if each != axis and each not in batch]
        array = array.transpose(*batch, *free, axis).astype(result.dtype)
        operands.append(array.reshape(*result.shape[: len(batch)], -1, array.shape[-1]))
    terms = operands[0] * operands[1]
    return reductions.total(terms, terms.ndim - 1).reshape(result.shape)


class Matrices(NamedTuple):
    """An operand as it lies in memory."""

    array: Array
    along: bool
    """Whether its rows run along the contraction."""
    computed: bool

    @classmethod
    def of(cls, value: Value, contracted: int) -> "Matrices":
        ndim = value.aval.ndim
        along = contracted == ndim - 1
        swap = (*range(ndim - 2), ndim - 1, ndim - 2)
        while (node := value.producer) and node.name == "transpose":
            if tuple(node.eqn.params["permutation"]) != swap:
                break
            value, along = node.inputs[0], not along
        return cls(jnp.asarray(value.array), along, value.producer is not None)

    @property
    def free(self) -> int:
        """The size of the axis that is not contracted."""
        return self.array.shape[-2 if self.along else -1]


def _is_emulated(a: Matrices, b: Matrices) -> bool:
    """Whether a product in float32, at twice the speed, makes up for widening the operands."""
    halves = a.array.dtype == b.array.dtype == jnp.bfloat16
    return (
        halves and min(a.free, b.free) > FEW_ROWS and torch.bfloat16 in host_products.slow_halves()
    )


def _transposed(a: Matrices, b: Matrices) -> int:
    """The elements that the product of these must transpose."""
    repacked = b.along and (a.free <= FEW_ROWS or b.array.ndim > 2)  # XLA does so for any batch.
    return a.array.size * (not a.along) + b.array.size * repacked


def _product(node: Node, a: Matrices, b: Matrices) -> Array:
    ndim, half = a.array.ndim, a.array.dtype.itemsize < 4
    left, right = a.array if a.along else moved(_transpose, a.array), b.array
    if half:  # A vector would go to Eigen, after both operands were widened in memory.
        left = left if a.free > 1 else _twice(left, -2)
        right = right if b.free > 1 else _twice(right, -1 - b.along)
    if not a.along or (half and a.computed):
        left = _row_major(left)
    if half and b.computed:
        right = _row_major(right)
    batch = tuple(range(ndim - 2))
    numbers = ((ndim - 1,), (ndim - 2 + b.along,)), (batch, batch)
    return node.bind(left, right, dimension_numbers=numbers)[0][..., : a.free, : b.free]


def _transpose(x: Array) -> Array:
    """Rows that lie a multiple of 2 KiB apart compete for a few lines of the cache.

    Cutting the matrix into narrow stripes first is up to three times as fast.
    """
    if x.ndim > 2 or x.size < MIN_STRIPED or x.shape[1] * x.dtype.itemsize % 2048:
        return x.mT
    stripes = x.reshape(len(x), -1, STRIPE).swapaxes(0, 1)
    stripes = lax.optimization_barrier(stripes.ravel()).reshape(stripes.shape)
    return stripes.mT.reshape(x.shape[::-1])


def _twice(x: Array, axis: int) -> Array:
    return moved(lambda x: jnp.concatenate([x, x], axis), x)


def _row_major(x: Array) -> Array:
    """Hide that the array was transposed, or XLA folds that into the product and calls Eigen.

    An operand of a half type that XLA takes for transposed is widened in memory, too.
    """
    if x.dtype == jnp.bfloat16:  # A barrier would cost a copy, and a change of type hides it too.
        return moved(lambda bits: bits.ravel().view(jnp.int16).reshape(x.shape), x)
    return lax.optimization_barrier(x.ravel()).reshape(x.shape)
