"""Convolutions of every kind, and their gradients.

Below the two rules, images are (batch, *space, channels) and weights (out, *kernel, in).
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering import library
from torch_xlite.lowering.channels import channel_sum, channels_last, channels_second
from torch_xlite.lowering.inference import by_two_samples
from torch_xlite.lowering.library import Cut
from torch_xlite.lowering.promotion import widen
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.windows import Ints, Windows
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

# From this many multiplications on, ATen's kernel makes up for the cost of calling it.
_LARGE = 1 << 19
# The largest kernel for which the shifted images are written out one by one.
_MOST_TAPS = 25


class _Options(NamedTuple):
    """As the ops take them."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int


# `convolution` keeps PyTorch's kernel, whose call of this op is all that `torch.jit.trace` records.
@lowers(aten._convolution, infer=by_two_samples(0))
def convolution(
    x: Array,
    weight: Array,
    bias: Array | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    *_cudnn_flags: bool,
    out: Spec,
) -> Array:
    options = _Options(stride, padding, dilation, transposed, output_padding, groups)
    x, weight = channels_last(x), channels_last(weight)
    shape = (out.shape[0], *out.shape[2:], out.shape[1])
    if _wants_library(x, weight, shape, options) and not _is_stencil(x, weight, options):
        op, arguments = aten.convolution.default, (Cut(x), weight, bias, *options)
        count = _pieces(x, weight, shape, out.nbytes)
        (y,) = library.call(op, arguments, {0: Spec(shape, x.dtype)}, count, channels_last=True)
        return channels_second(y)
    y = _convolve(x, weight, shape, options)
    return channels_second(y if bias is None else y + widen(bias))


@lowers(aten.convolution_backward, infer=by_two_samples(0, 1))
def convolution_backward(
    grad: Array,
    x: Array,
    weight: Array,
    bias_sizes: Ints | None,
    stride: Ints,
    padding: Ints,
    dilation: Ints,
    transposed: bool,
    output_padding: Ints,
    groups: int,
    output_mask: Sequence[bool],
) -> tuple[Array | None, ...]:
    options = _Options(stride, padding, dilation, transposed, output_padding, groups)
    grad_bias = channel_sum(widen(grad))
    grad, x, weight = map(channels_last, (grad, x, weight))
    if _wants_library(x, weight, grad.shape, options):
        grad_x, grad_weight = _library_gradients(grad, x, weight, options)
    else:
        y, pull = jax.vjp(lambda x, weight: _convolve(x, weight, grad.shape, options), x, weight)
        grad_x, grad_weight = pull(grad.astype(y.dtype))
    return channels_second(grad_x), jnp.moveaxis(grad_weight, -1, 1), grad_bias


def _is_product(weight: Array, shape: Ints, options: _Options) -> bool:
    """Whether to multiply a matrix of patches by the weights, which then need no reordering."""
    taps, places = math.prod(weight.shape[1:-1]), math.prod(shape[:-1])
    few_patches = taps <= _MOST_TAPS and places <= 2 * len(weight) and library.on_cpu()
    return options.groups == 1 and not options.transposed and (taps == 1 or few_patches)


def _is_stencil(x: Array, weight: Array, options: _Options) -> bool:
    depthwise = options.groups == x.shape[-1] == len(weight) and not options.transposed
    return depthwise and math.prod(weight.shape[1:-1]) <= _MOST_TAPS


def _wants_library(x: Array, weight: Array, shape: Ints, options: _Options) -> bool:
    places = math.prod((x.shape if options.transposed else shape)[:-1])
    large = places * weight.size >= _LARGE and jnp.issubdtype(x.dtype, jnp.floating)
    return large and library.on_cpu() and not _is_product(weight, shape, options)


def _convolve(x: Array, weight: Array, shape: Ints, options: _Options) -> Array:
    """The convolution in XLA's own operations, without a bias."""
    if library.on_cpu():
        x, weight = widen(x), widen(weight)
    if x.size == 0 or weight.size == 0:
        return jnp.zeros(shape, x.dtype)
    if options.transposed:
        return _convolve_transposed(x, weight, shape, options)

    windows = Windows.of(x.shape[1:-1], shape[1:-1], weight.shape[1:-1], *options[:3])
    if _is_product(weight, shape, options):
        taps = list(windows.taps(x, 0, first=1))
        # Interleaving the taps is slower than stacking whole rows and transposing afterwards.
        patches = lax.optimization_barrier(jnp.stack(taps, -2)).mT if taps[1:] else taps[0]
        rows = jnp.moveaxis(weight, -1, 1).reshape(len(weight), -1)
        return (patches.reshape(-1, rows.shape[1]) @ rows.T).reshape(shape)
    if _is_stencil(x, weight, options) and library.on_cpu() and x.size >= 4096:
        # XLA does not repeat a division, so this one keeps the transposition out of the loop.
        factors = weight.reshape(len(weight), -1).T / 1
        terms = (tap * factors[i] for i, tap in enumerate(windows.taps(x, 0, first=1)))
        return functools.reduce(jnp.add, terms)
    return _xla_convolution(
        x, weight, windows.stride, windows.edges, None, windows.dilation, options.groups
    )


def _convolve_transposed(x: Array, weight: Array, shape: Ints, options: _Options) -> Array:
    """A plain convolution of the image spread out by the stride, with the kernel reversed."""
    w = Windows.of(shape[1:-1], x.shape[1:-1], weight.shape[1:-1], *options[:3])
    reach = [d * (k - 1) for k, d in zip(w.kernel, w.dilation)]
    edges = [(r - low, r - high) for r, (low, high) in zip(reach, w.edges)]
    weight = weight.reshape(options.groups, -1, *weight.shape[1:]).swapaxes(1, -1)
    weight = lax.rev(lax.collapse(weight, 0, 2), range(1, x.ndim - 1))
    return _xla_convolution(
        x, weight, [1] * len(edges), edges, w.stride, w.dilation, options.groups
    )


def _xla_convolution(
    x: Array,
    weight: Array,
    stride: Ints,
    edges: Any,
    spread: Ints | None,
    dilation: Ints,
    groups: int,
) -> Array:
    last = x.ndim - 1
    image, kernel = (0, last, *range(1, last)), (last, last - 1, *range(last - 1))
    numbers = lax.ConvDimensionNumbers(image, kernel, image)
    weight = jnp.moveaxis(weight, 0, -1)
    return lax.conv_general_dilated(x, weight, stride, edges, spread, dilation, numbers, groups)


def _pieces(x: Array, weight: Array, shape: Ints, nbytes: int = 0) -> int:
    """Each piece reorders all the weights, which must not outweigh its share of the images."""
    count = library.pieces(len(x) // 2, nbytes)  # ATen has slower kernels for one sample.
    return count if count * weight.size <= 2 * (x.size + math.prod(shape)) else 1


def _library_gradients(
    grad: Array, x: Array, weight: Array, options: _Options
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
