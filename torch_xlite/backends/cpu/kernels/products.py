"""`torch.set_float32_matmul_precision("medium")`, where the processor has products of bfloat16."""

import jax
import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.backends.cpu import host_products
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.lowering import precision
from torch_xlite.lowering.rules import matmul as rules

MIN_SIDE = 64
"""With a shorter side, the casts would take what the product saves."""


@kernels.replaces(
    precision.of_products,
    when=lambda allowed: allowed.bfloat16 and torch.bfloat16 not in host_products.slow_halves(),
)
def medium_precision() -> str:
    return "bfloat16"


def _may_narrow(a: Array, b: Array) -> bool:
    large = min(a.ndim, b.ndim) > 1 and min(*a.shape[-2:], b.shape[-1]) >= MIN_SIDE
    return large and a.dtype == "f4" and jax.default_matmul_precision.value == "bfloat16"


@kernels.replaces(rules.product, when=_may_narrow)
def narrowed_product(a: Array, b: Array) -> Array:
    """XLA itself ignores the precision on the CPU."""
    return rules.product(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16))
