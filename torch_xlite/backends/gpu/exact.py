"""Keeps PyTorch's answers under XLA's algebraic simplifier and the GPU's own arithmetic.

The simplifier rewrites `x / c`, `log(exp(x))`, `mask * nan` and the like. It cannot once an operand
has had a zero added that it does not know. In float32 the GPU's quotients and square roots are
approximate; in float64 they are exact, and rounding those again gives the exact float32 result.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.backends.rounding import Rounding
from torch_xlite.ir.primitives import VIEWS, Node, Value

_REWRITTEN = ("log", "pow")
"""The simplifier looks at what computes their operands."""
_FOLDED = ("add", "mul", "sub")
"""It looks for constants and masks among theirs."""
_DIGIT = 16


class Exact(Rounding):
    def __init__(self) -> None:
        super().__init__(self._exactly)

    def _exactly(self, node: Node) -> Sequence[Any]:
        dtype = node.outputs[0].aval.dtype if node.outputs else np.dtype(bool)
        if node.name == "conv_general_dilated" and dtype.kind in "iu":
            return [_by_digits(node)]
        if node.may_contract or not jnp.issubdtype(dtype, jnp.floating):
            return node.again()
        if node.name == "integer_pow" and node.eqn.params["y"] == -1:
            return [self._in_double(lax.div, jnp.ones((), dtype), *node.arrays)]
        if node.name in ("div", "sqrt"):
            return [self._in_double(getattr(lax, node.name), *node.arrays)]
        if node.name in _REWRITTEN:
            return node.bind(*(self.hidden(jnp.asarray(x)) for x in node.arrays))
        if node.name in _FOLDED:
            arrays = (
                self.hidden(jnp.asarray(v.array)) if _is_known(v) else v.array for v in node.inputs
            )
            return node.bind(*arrays)
        return node.again()

    def _in_double(self, function: Callable[..., Array], *operands: Any) -> Array:
        wide = (self.hidden(jnp.asarray(x).astype(np.float64)) for x in operands)
        return self.hidden(function(*wide)).astype(operands[-1].dtype)


def _is_known(value: Value) -> bool:
    """Whether it is a constant or a mask."""
    while value.producer and value.producer.name in (*VIEWS, "convert_element_type"):
        value = value.producer.inputs[0]
    return value.aval.dtype == bool or not isinstance(value.array, jax.core.Tracer)


def _by_digits(node: Node) -> Array:
    """cuDNN has no convolution of integers. One of small digits is exact in float64."""
    result = node.outputs[0].aval
    shifts = range(0, 8 * result.dtype.itemsize, _DIGIT)

    def digits(x: Array) -> list[Array]:
        bits = jnp.asarray(x).astype(np.uint64)
        return [((bits >> shift) % (1 << _DIGIT)).astype(np.float64) for shift in shifts]

    total = jnp.zeros(result.shape, np.uint64)
    left, right = (zip(shifts, digits(x)) for x in node.arrays)
    for (i, a), (j, b) in itertools.product(left, right):
        if i + j in shifts:
            (part,) = node.bind(a, b, preferred_element_type=None)
            total += jnp.round(part).astype(np.uint64) << i + j
    return total.astype(result.dtype)
