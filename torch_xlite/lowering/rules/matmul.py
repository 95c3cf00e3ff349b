"""Matrix products."""

import math

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering.candidates import step
from torch_xlite.lowering.elementwise import scaled
from torch_xlite.lowering.padding import Padded, Padding
from torch_xlite.lowering.promotion import convert, opmath, widen
from torch_xlite.lowering.registry import Raw, Scalar, lowers

aten = torch.ops.aten

TINY = 400
"""A batch of products of fewer terms than this is a plain loop, in ATen too."""


def _padded(call: Padded) -> Array:
    """Both factors need zeros, since the padding of either may hold a NaN."""
    last, inner = call.arguments["a"].ndim - 1, max(call.arguments["b"].ndim - 2, 0)
    return call.run(a=call.filled("a", 0, [last]), b=call.filled("b", 0, [inner]))


@lowers(aten.mm, aten.bmm, aten.mv, aten.dot, products="matmul", padding=Padding(_padded))
def matmul(a: Array, b: Array) -> Array:
    """The product, with half types accumulated in float32 and not yet rounded."""
    if a.ndim == b.ndim == 1 and jnp.issubdtype(a.dtype, jnp.floating):
        return jnp.sum(widen(a) * widen(b))  # XLA's product would add one term after another.
    if a.ndim == 3 and a.dtype == np.float32 and 0 < a.shape[1] * math.prod(b.shape[1:]) < TINY:
        return jnp.sum(a[..., None] * b[:, None], 2)
    return product(a, b)


@step
def product(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, preferred_element_type=opmath(a.dtype))


@lowers(
    aten.addmm,
    aten.baddbmm,
    aten.addmv,
    pinned={"beta": [0]},
    products="matmul",
    padding=Padding(_padded),
)
def addmm(bias: Raw, a: Array, b: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    product = scaled(matmul(a, b), alpha)
    if not isinstance(beta, Array) and beta == 0:
        return product  # PyTorch ignores the bias then, NaNs included.
    return product + scaled(convert(widen(bias), product.dtype), beta)
