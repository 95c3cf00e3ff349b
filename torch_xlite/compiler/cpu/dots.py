"""Matrix products in the forms that XLA gives to YNNPACK, which is twice as fast as Eigen.

That needs the left operand's rows to be contiguous along the contraction, and for bfloat16 the
right operand's to be contiguous across it. The product of the transposes, swapped, is the
transposed product; whichever of the two forms moves fewer elements is taken.
"""

import jax.numpy as jnp
from jax import Array, lax

from torch_xlite.compiler.cpu.nodes import Node, Value

FEW_ROWS = 32
"""With no more rows than this, repacking a transposed right operand costs more than the product."""


def emit(node: Node) -> Array:
    (left_axes, right_axes), (left_batch, right_batch) = node.eqn.params["dimension_numbers"]
    left, right = node.inputs
    batch = tuple(range(left.aval.ndim - 2))
    plain = left.aval.ndim == right.aval.ndim >= 2 and len(left_axes) == 1
    if not (plain and tuple(left_batch) == tuple(right_batch) == batch):
        return node.bind(left.array, right.array)[0]

    (a, a_along), (b, b_along) = _stored(left, left_axes[0]), _stored(right, right_axes[0])
    rows, columns = node.outputs[0].aval.shape[-2:]
    if min(rows, columns) == 1:
        return node.bind(left.array, right.array)[0]

    def moved(a: Array, a_along: bool, b: Array, b_along: bool, rows: int) -> float:
        repacked = b_along and (b.dtype.itemsize < 4 or rows <= FEW_ROWS)
        return a.size * (not a_along) + b.size * repacked

    def product(a: Array, a_along: bool, b: Array, b_along: bool) -> Array:
        a = a if a_along else _transposed(a)
        if b_along and b.dtype.itemsize < 4:
            b, b_along = _transposed(b), False
        contracted = (a.ndim - 1,), (a.ndim - 2 + b_along,)
        return node.bind(a, b, dimension_numbers=(contracted, (batch, batch)))[0]

    swapped = moved(b, b_along, a, a_along, columns) + node.outputs[0].size
    if swapped < moved(a, a_along, b, b_along, rows):
        return product(b, b_along, a, a_along).mT
    return product(a, a_along, b, b_along)


def _stored(value: Value, contracted: int) -> tuple[Array, bool]:
    """The matrices as they lie in memory, and whether their rows run along the contraction."""
    ndim = value.aval.ndim
    along = contracted == ndim - 1
    swap = (*range(ndim - 2), ndim - 1, ndim - 2)
    while (node := value.producer) and node.name == "transpose":
        if tuple(node.eqn.params["permutation"]) != swap:
            break
        value, along = node.inputs[0], not along
    return jnp.asarray(value.array), along


def _transposed(x: Array) -> Array:
    return lax.optimization_barrier(x.mT)  # Or XLA would fold it back into the product.
