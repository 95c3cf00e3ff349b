"""Reductions in stages.

XLA vectorizes a reduction along the last axes, or across a few rows, and fuses into it whatever
computes its operand. So a long one is split into stages of those two kinds. Stages also spread a
reduction over the threads, and keep rounding errors small.
"""

import math
from collections.abc import Callable

from jax import Array, lax

from torch_xlite.compiler.cpu.nodes import Node

NAMES = frozenset(
    {"reduce_sum", "reduce_max", "reduce_min", "reduce_prod", "reduce_and", "reduce_or"}
)

MAX_RUN = 4096
"""The adjacent elements that one stage reduces."""
MAX_ROWS = 32
"""The elements, far apart in memory, that one stage reduces."""

_JOIN: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_prod": lax.mul,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


def emit(node: Node) -> Array:
    x, axes = node.inputs[0].array, set(node.eqn.params["axes"])
    if math.prod(x.shape[axis] for axis in axes) <= MAX_ROWS or x.size == 0:
        return node.bind(x)[0]
    # Innermost first, and adjacent axes as one.
    while axes:
        last = first = max(axes)
        while first - 1 in axes:
            first -= 1
        axes -= set(range(first, last + 1))
        x = _reduce(node, x, first, last + 1)
        x = lax.optimization_barrier(x) if axes else x
    return x


def _reduce(node: Node, x: Array, first: int, end: int) -> Array:
    """Reduce the axes from `first` to before `end`."""
    before, after = x.shape[:first], x.shape[end:]
    limit, length = MAX_RUN if math.prod(after) == 1 else MAX_ROWS, math.prod(x.shape[first:end])
    if length <= limit:
        return node.bind(x, axes=tuple(range(first, end)))[0]

    # A group size that divides the length needs no slices, and so lets the operand fuse.
    group = next((n for n in range(limit, limit // 4, -1) if length % n == 0), limit)
    whole = length // group * group
    x = lax.reshape(x, (*before, length, *after))
    groups = lax.reshape(
        lax.slice_in_dim(x, 0, whole, axis=first), (*before, whole // group, group, *after)
    )
    partial = lax.optimization_barrier(node.bind(groups, axes=(first + 1,))[0])
    result = _reduce(node, partial, first, first + 1)
    if whole < length:
        rest = node.bind(lax.slice_in_dim(x, whole, length, axis=first), axes=(first,))[0]
        result = _JOIN[node.name](result, rest)
    return result
