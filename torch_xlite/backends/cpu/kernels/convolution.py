"""Convolutions: ATen's kernel for large ones, and the forms that XLA runs well for the others."""

import functools
import math

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.backends.cpu import library, winograd
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.backends.cpu.library import Cut
from torch_xlite.lowering.promotion import opmath, widen
from torch_xlite.lowering.rules import convolution as rules
from torch_xlite.lowering.rules.convolution import Options
from torch_xlite.lowering.windows import Ints
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

# From this many multiplications on, ATen's kernel makes up for the cost of calling it.
_LARGE = 1 << 19
# The largest kernel for which the shifted images are written out one by one.
_MOST_TAPS = 25
_MIN_STENCIL = 4096


def _is_product(weight: Array, shape: Ints, options: Options) -> bool:
    taps, places = math.prod(weight.shape[1:-1]), math.prod(shape[:-1])
    few_patches = taps <= _MOST_TAPS and places <= 2 * len(weight)
    return options.groups == 1 and not options.transposed and (taps == 1 or few_patches)


def _is_stencil(x: Array, weight: Array, options: Options) -> bool:
    depthwise = options.groups == x.shape[-1] == len(weight) and not options.transposed
    return depthwise and math.prod(weight.shape[1:-1]) <= _MOST_TAPS


def _is_large(x: Array, weight: Array, shape: Ints, options: Options) -> bool:
    places = math.prod((x.shape if options.transposed else shape)[:-1])
    large = places * weight.size >= _LARGE and jnp.issubdtype(x.dtype, jnp.floating)
    return large and not _is_product(weight, shape, options)


def _pieces(x: Array, weight: Array, shape: Ints, nbytes: int = 0) -> int:
    """Each piece reorders all the weights, which must not outweigh its share of the images."""
    count = library.pieces(len(x) // 2, nbytes)  # ATen has slower kernels for one sample.
    return count if count * weight.size <= 2 * (x.size + math.prod(shape)) else 1


@kernels.replaces(rules.with_bias, when=winograd.suits)
def winograd_convolution(
    x: Array, weight: Array, bias: Array | None, shape: Ints, options: Options
) -> Array:
    y = winograd.convolve(x, weight, shape, options)
    return y if bias is None else y + bias


@kernels.replaces(
    rules.with_bias,
    when=lambda x, weight, shape, options: (
        _is_large(x, weight, shape, options) and not _is_stencil(x, weight, options)
    ),
)
def aten_convolution(
    x: Array, weight: Array, bias: Array | None, shape: Ints, options: Options
) -> Array:
    result, arguments = Spec(tuple(shape), x.dtype), (Cut(x), weight, bias, *options)
    count = _pieces(x, weight, shape, result.nbytes)
    op = aten.convolution.default
    return library.call(op, arguments, {0: result}, count, channels_last=True)[0]


@kernels.replaces(
    rules.gradients, when=lambda x, weight, options: winograd.suits(weight, x.shape, options)
)
def winograd_backward(
    grad: Array, x: Array, weight: Array, options: Options
) -> tuple[Array, Array]:
    """The gradient of the images is a convolution too, with the kernel turned round."""
    back = options._replace(padding=[2 - each for each in options.padding])
    grad_x = winograd.convolve(grad, weight[:, ::-1, ::-1].swapaxes(0, 3), x.shape, back)
    return grad_x, aten_convolution_backward(grad, x, weight, options)[1]


@kernels.replaces(
    rules.gradients, when=lambda grad, x, weight, options: _is_large(x, weight, grad.shape, options)
)
def aten_convolution_backward(
    grad: Array, x: Array, weight: Array, options: Options
) -> tuple[Array, Array]:
    """Each is a call of its own, so that XLA drops the one that nothing uses."""

    def gradient(index: int, shape: Ints, count: int) -> Array:
        arguments = Cut(grad), Cut(x), weight, None, *options, [i == index for i in range(3)]
        op, results = aten.convolution_backward.default, {index: Spec(tuple(shape), x.dtype)}
        return library.call(op, arguments, results, count, channels_last=True)[0]

    count = _pieces(x, weight, grad.shape)
    parts = gradient(1, (count * len(weight), *weight.shape[1:]), count)
    grad_x = gradient(0, x.shape, _pieces(x, weight, grad.shape, x.nbytes))
    return grad_x, widen(parts).reshape(count, *weight.shape).sum(0)


@kernels.replaces(rules.convolve, when=lambda x: opmath(x.dtype) != x.dtype)
def widened_convolution(x: Array, weight: Array, shape: Ints, options: Options) -> Array:
    return rules.convolve(widen(x), widen(weight), shape, options)


@kernels.replaces(
    rules.convolve,
    when=lambda x, weight, shape, options: (
        x.size > 0 < weight.size and _is_product(weight, shape, options)
    ),
)
def convolution_by_patches(x: Array, weight: Array, shape: Ints, options: Options) -> Array:
    """With few patches, it pays that the weights need no reordering."""
    return rules.as_product(x, weight, shape, options)


@kernels.replaces(
    rules.convolve,
    when=lambda x, weight, options: x.size >= _MIN_STENCIL and _is_stencil(x, weight, options),
)
def convolution_by_stencil(x: Array, weight: Array, shape: Ints, options: Options) -> Array:
    # XLA does not repeat a division, so this one keeps the transposition out of the loop.
    factors = weight.reshape(len(weight), -1).T / 1
    taps = rules.windows_of(x, weight, shape, options).taps(x, 0, first=1)
    return functools.reduce(jnp.add, (tap * factors[i] for i, tap in enumerate(taps)))
