"""Elementwise ops on CPU tensors, with one answer wherever an element lies.

ATen has a loop for whole vectors and another for the elements left over. For these ops the two
disagree, on the sign of a zero or on a complex overflow. The first tier uses these instead.
"""

import cmath
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def first_on_ties(choose: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor, Tensor], Tensor]:
    """A maximum or minimum that gives its first operand where that equals the second."""
    return lambda x, y: torch.where(x == y, x, choose(x, y))


maximum, minimum = first_on_ties(torch.maximum), first_on_ties(torch.minimum)


def clamp(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    x = x.to(torch.clamp(x, low, high).dtype)
    x = x if low is None else maximum(x, low.to(x.dtype))
    return x if high is None else minimum(x, high.to(x.dtype))


def complex_neg(z: Tensor) -> Tensor:
    return torch.complex(-z.real, -z.imag)


def _is_finite(z: Tensor) -> bool:
    return z.dtype != torch.complex32 and cmath.isfinite(z.sum().item())


def complex_mul(z: Tensor, w: Any) -> Tensor:
    product = z * w
    if _is_finite(product):
        return product
    dtype = product.dtype
    wide = torch.promote_types(dtype, torch.complex64)
    z, w = z.to(wide), torch.as_tensor(w, dtype=wide)
    real, imag = z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real
    return product.copy_(torch.complex(real, imag))


def complex_pow(z: Tensor, exponent: Any) -> Tensor:
    if exponent not in (2, 3, -2):
        return torch.pow(z, exponent)
    square = complex_mul(z.to(torch.result_type(z, exponent)), z)
    if exponent == -2:
        return square.reciprocal()
    return complex_mul(square, z) if exponent == 3 else square
