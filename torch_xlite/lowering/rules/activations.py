"""Activation functions that are hot, or whose numbers change. PyTorch decomposes the others."""

import math

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering.elementwise import quotient
from torch_xlite.lowering.padding import ELEMENTWISE, along, lowest
from torch_xlite.lowering.promotion import Promote, convert, widen
from torch_xlite.lowering.registry import Scalar, lowers
from torch_xlite.lowering.rules.transcendental import FUNCTIONS
from torch_xlite.lowering.shapes import axes
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

_CUBIC = 0.044715  # Of the tanh approximation to gelu.
_SLOPE = math.sqrt(2 / math.pi)


@lowers(aten.relu)
def relu(x: Array) -> Array:
    return jnp.where(x < 0, 0, x)


@lowers(aten.threshold_backward, promote=Promote.COMMON)
def threshold_backward(grad: Array, x: Array, threshold: float) -> Array:
    return jnp.where(x <= threshold, 0, grad)


@lowers(aten.leaky_relu, promote=Promote.WIDEN)
def leaky_relu(x: Array, slope: Scalar) -> Array:
    return jnp.where(x > 0, x, x * slope)


@lowers(aten.leaky_relu_backward, promote=Promote.COMMON, padding=ELEMENTWISE)
def leaky_relu_backward(grad: Array, x: Array, slope: Scalar, is_result: bool) -> Array:
    return jnp.where(x > 0, grad, grad * slope)


@lowers(
    aten.hardshrink_backward, aten.softshrink_backward, promote=Promote.COMMON, padding=ELEMENTWISE
)
def shrink_backward(grad: Array, x: Array, limit: Scalar) -> Array:
    return jnp.where(jnp.abs(x) <= limit, 0, grad)


@lowers(aten.gelu, promote=Promote.WIDEN)
def gelu(x: Array, *, approximate: str) -> Array:
    return x * _gelu_gate(x, approximate)


@lowers(aten.gelu_backward, promote=Promote.COMMON)
def gelu_backward(grad: Array, x: Array, *, approximate: str) -> Array:
    gate = _gelu_gate(x, approximate)
    if approximate == "tanh":
        slope = 2 * gate * (1 - gate) * _SLOPE * (1 + 3 * _CUBIC * x * x)
    else:
        slope = jnp.exp(-0.5 * x * x) * (0.5 * _SLOPE)
    return grad * (gate + x * slope)


def _gelu_gate(x: Array, approximate: str) -> Array:
    if approximate == "tanh":
        tanh = FUNCTIONS["tanh"] if x.dtype == "f8" else jnp.tanh  # XLA's is 7 ulps off near 1.
        return 0.5 * (1 + tanh(_SLOPE * (x + _CUBIC * x * x * x)))
    gate = 0.5 * (1 + lax.erf(x * math.sqrt(0.5)))
    return jnp.where(gate < 0, 0, gate)  # XLA's erf can pass -1.


@lowers(aten.silu, promote=Promote.WIDEN)
def silu(x: Array) -> Array:
    return quotient(x, 1 + FUNCTIONS["exp"](-x))


@lowers(aten.sigmoid_backward, promote=Promote.COMMON)
def sigmoid_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(y * (1 - y))


@lowers(aten.tanh_backward, promote=Promote.COMMON)
def tanh_backward(grad: Array, y: Array) -> Array:
    return grad * jnp.conj(1 - y * y)


@lowers(aten._softmax, promote=Promote.WIDEN, padding=along(x=lowest))
def softmax(x: Array, dim: int, half_to_float: bool = False) -> Array:
    weights = jnp.exp(_shifted(x, dim))
    return weights / _total(weights, dim)


@lowers(aten._safe_softmax, padding=along(x=lowest))
def safe_softmax(x: Array, dim: int, *, out: Spec) -> Array:
    x = widen(convert(x, out.dtype))
    masked = jnp.max(x, axes(dim, x.ndim), keepdims=True) == -jnp.inf
    return jnp.where(masked, 0, softmax(x, dim))


@lowers(aten._log_softmax, promote=Promote.WIDEN, padding=along(x=lowest))
def log_softmax(x: Array, dim: int, half_to_float: bool) -> Array:
    shifted = _shifted(x, dim)
    return shifted - jnp.log(_total(jnp.exp(shifted), dim))


@lowers(aten._softmax_backward_data, promote=Promote.WIDEN, padding=along(grad=0, y=0))
def softmax_backward(grad: Array, y: Array, dim: int, *_: object) -> Array:
    return y * (grad - _total(grad * y, dim))


@lowers(aten._log_softmax_backward_data, promote=Promote.WIDEN, padding=along(grad=0))
def log_softmax_backward(grad: Array, y: Array, dim: int, *_: object) -> Array:
    return grad - jnp.exp(y) * _total(grad, dim)


def _shifted(x: Array, dim: int) -> Array:
    return x - jnp.max(x, axes(dim, x.ndim), keepdims=True)


def _total(x: Array, dim: int) -> Array:
    return jnp.sum(x, axes(dim, x.ndim), keepdims=True)
