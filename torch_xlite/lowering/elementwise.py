"""Helpers that make an elementwise rule one line."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering import complex_functions
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Scalar, lowers

aten = torch.ops.aten


def product(x: Array, y: Array) -> Array:
    """`x * y`, with PyTorch's complex infinities."""
    return complex_functions.multiply(x, y) if x.dtype.kind == "c" else jnp.multiply(x, y)


def quotient(x: Array, y: Array) -> Array:
    """`x / y`, with PyTorch's complex infinities."""
    return complex_functions.divide(x, y) if x.dtype.kind == "c" else x / y


def scaled(x: Array, factor: Scalar) -> Array:
    """The product, without a multiplication if the factor is the constant 1."""
    if not isinstance(factor, Array) and factor == 1:
        return x
    return product(x, jnp.asarray(factor, x.dtype))


def unary(promote: Promote, **functions: Callable[[Array], Array]) -> None:
    """Register each function as the rule of the op of that name."""

    def rule_of(function: Callable[[Array], Array]) -> Callable[..., Array]:
        def rule(x: Array) -> Array:
            return function(x)

        return rule

    for name, function in functions.items():
        lowers(getattr(aten, name), promote=promote)(rule_of(function))


def binary(promote: Promote, overloads: str, **functions: Callable[[Array, Array], Any]) -> None:
    """Register each function as the rule of these overloads of the op of that name."""

    def rule_of(function: Callable[[Array, Array], Any]) -> Callable[..., Array]:
        def rule(x: Array, y: Array) -> Array:
            return function(x, y)

        return rule

    for name, function in functions.items():
        targets = (getattr(getattr(aten, name), overload) for overload in overloads.split())
        lowers(*targets, promote=promote)(rule_of(function))
