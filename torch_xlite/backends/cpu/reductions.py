"""Reductions in stages.

XLA vectorizes a reduction along the last axes, or across a few rows, and fuses into it whatever
computes its operand. So a long one is split into stages of those two kinds. Stages also spread a
reduction over the threads, and keep rounding errors small: only the first stage of a sum rounds to
float32.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.ir.primitives import Node

MAX_RUN = 4096
"""The adjacent elements that one stage reduces."""
MAX_SUMMED_RUN = 1024
"""The same for a sum, whose error grows with the terms that one lane of a vector takes."""
MAX_ROWS = 32
"""The elements, far apart in memory, that one stage reduces."""
LANES = 8

_JOIN: dict[str, Callable[[Array, Array], Array]] = {
    "reduce_sum": lax.add,
    "reduce_max": lax.max,
    "reduce_min": lax.min,
    "reduce_prod": lax.mul,
    "reduce_and": lax.bitwise_and,
    "reduce_or": lax.bitwise_or,
}


_SEARCHES = {"argmax": "reduce_max", "argmin": "reduce_min"}
NAMES = frozenset({*_JOIN, *_SEARCHES})


def emit(node: Node, one_by_one: bool) -> Array:
    """`one_by_one` says that XLA will not vectorize it, so that a sum would drift in float32."""
    x, axes = jnp.asarray(node.inputs[0].array), tuple(node.eqn.params["axes"])
    terms = math.prod(x.shape[axis] for axis in axes)
    drifts = node.name == "reduce_sum" and x.dtype == np.float32
    if terms <= MAX_ROWS or x.size == 0:
        # XLA adds a short row term by term, where ATen uses the lanes of a vector.
        if drifts and terms > LANES and x.ndim - 1 in axes:
            return node.bind(x.astype(np.float64))[0].astype(x.dtype)
        return node.bind(x)[0]
    if node.name in _SEARCHES:
        return _search(_SEARCHES[node.name], x, axes[0]).astype(node.outputs[0].aval.dtype)
    if one_by_one and drifts:
        return _reduce(node.name, x.astype(np.float64), set(axes)).astype(x.dtype)
    return _reduce(node.name, x, set(axes))


def total(x: Array, axis: int) -> Array:
    """The sum along an axis."""
    return _reduce("reduce_sum", x, {axis})


def _search(name: str, x: Array, axis: int) -> Array:
    """The first place of the extreme. XLA does not vectorize a reduction of pairs."""
    x = lax.optimization_barrier(x)  # Computed twice, it might not equal its own extreme.
    extreme = lax.expand_dims(_reduce(name, x, {axis}), [axis])
    places = lax.broadcasted_iota(np.int32 if x.shape[axis] < 2**31 else np.int64, x.shape, axis)
    return _reduce(
        "reduce_min", jnp.where((x == extreme) | (x != x), places, x.shape[axis]), {axis}
    )


def _reduce(name: str, x: Array, axes: set[int]) -> Array:
    """Innermost axes first, and adjacent axes as one."""
    if name == "reduce_sum" and x.dtype.kind == "c":  # XLA would add one term after another.
        return lax.complex(_reduce(name, x.real, axes), _reduce(name, x.imag, axes))
    last = first = max(axes)
    while first - 1 in axes:
        first -= 1
    x = _reduce_adjacent(name, x, first, last + 1)
    rest = axes - set(range(first, last + 1))
    return _reduce(name, lax.optimization_barrier(x), rest) if rest else x


def _reduce_adjacent(name: str, x: Array, first: int, end: int) -> Array:
    stage = getattr(lax, name)
    before, length, after = x.shape[:first], math.prod(x.shape[first:end]), x.shape[end:]
    adds = name == "reduce_sum"
    limit = MAX_ROWS if math.prod(after) > 1 else MAX_SUMMED_RUN if adds else MAX_RUN
    if length <= limit:
        return stage(lax.collapse(x, first, end), (first,))

    # A group size that divides the length leaves no rest, which would take a kernel of its own.
    group = next((n for n in range(limit, limit // 4, -1) if length % n == 0), limit)
    if limit == MAX_ROWS and end - first > 1:
        # Groups that straddle an axis put a division into the loop, which then runs far slower.
        group = next((n for n in range(limit, 3, -1) if x.shape[end - 1] % n == 0), group)
    whole = length // group * group
    x = lax.reshape(x, (*before, length, *after))
    groups = lax.slice_in_dim(x, 0, whole, axis=first).reshape(*before, -1, group, *after)
    partial = lax.optimization_barrier(stage(groups, (first + 1,)))
    if adds and x.dtype == np.float32:
        partial = partial.astype(np.float64)
    result = _reduce_adjacent(name, partial, first, first + 1)
    if whole < length:
        rest = stage(lax.slice_in_dim(x, whole, length, axis=first), (first,))
        result = _JOIN[name](result, rest.astype(result.dtype))
    return result.astype(x.dtype)
