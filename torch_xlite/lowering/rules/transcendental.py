"""Elementwise exponentials, logarithms, roots and trigonometric functions."""

import jax
import jax.numpy as jnp
from jax import lax

from torch_xlite.lowering.elementwise import binary, unary
from torch_xlite.lowering.promotion import Promote

unary(
    Promote.FLOAT,
    exp=jnp.exp,
    exp2=lambda x: jnp.power(2, x),  # jnp.exp2 is inexact at integers.
    expm1=jnp.expm1,
    log=jnp.log,
    log1p=jnp.log1p,
    log2=jnp.log2,
    log10=jnp.log10,
    sqrt=jnp.sqrt,
    rsqrt=lambda x: 1 / jnp.sqrt(x),
    reciprocal=jnp.reciprocal,
    sigmoid=jax.nn.sigmoid,
    sin=jnp.sin,
    cos=jnp.cos,
    tan=jnp.tan,
    asin=jnp.arcsin,
    acos=jnp.arccos,
    atan=jnp.arctan,
    sinh=jnp.sinh,
    cosh=jnp.cosh,
    tanh=jnp.tanh,
    asinh=jnp.arcsinh,
    acosh=jnp.arccosh,
    atanh=jnp.arctanh,
    erf=lax.erf,
)
binary(Promote.FLOAT, "default", atan2=jnp.arctan2, hypot=jnp.hypot)
