"""Running sums and products in double precision, one element after another.

XLA's tree of partial results is no faster here. It also rounds each result along a path of its own,
so a running sum of positive terms can fall.
"""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.ir.primitives import Node

_STEPS: dict[str, tuple[Callable[[Array, Array], Array], float]] = {
    "cumsum": (lax.add, 0),
    "cumprod": (lax.mul, 1),
    "cumlogsumexp": (jnp.logaddexp, -np.inf),
}


def applies(node: Node) -> bool:
    if node.name not in _STEPS:
        return False
    return node.outputs[0].size > 0 and node.outputs[0].aval.dtype in (np.float64, np.complex128)


def emit(node: Node) -> list[Array]:
    (join, identity), params = _STEPS[node.name], node.eqn.params
    terms = jnp.moveaxis(node.arrays[0], params["axis"], 0)
    start = jnp.full(terms.shape[1:], identity, terms.dtype)
    _, totals = lax.scan(
        lambda total, term: (join(total, term),) * 2, start, terms, reverse=params["reverse"]
    )
    return [jnp.moveaxis(totals, 0, params["axis"])]
