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
from torch_xlite.lowering.promotion import opmath, widen
from torch_xlite.lowering.registry import decomposes, lowers
from torch_xlite.lowering.windows import Ints, Windows
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

# From this many multiplications on, ATen's kernel makes up for the cost of calling it.
_LARGE = 1 << 19
# The most weights that a depthwise kernel may have to be written as a sum of shifted images.
_MOST_TAPS = 25


class _Options(NamedTuple):
    """As the ops take them."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int


@lowers(aten.convolution, infer=by_two_samples(0))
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
    *,
    out: Spec,
) -> Array:
    options = _Options(stride, padding, dilation, transposed, output_padding, groups)
    x, weight = channels_last(x), channels_last(weight)
    shape = (out.shape[0], *out.shape[2:], out.shape[1])
    rounds_once = bias is None or opmath(x.dtype) == x.dtype
    if _wants_library(x, weight, shape, options) and not _is_stencil(x, weight, options):
        result = Spec(shape, x.dtype)
        arguments = Cut(x), weight, None if rounds_once else bias
        y = _call(aten.convolution.default, arguments, options, (), 0, result)
        bias = bias if rounds_once else None
    else:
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
    shape, grad_bias = weight.shape, channel_sum(widen(grad))
    grad, x, weight = map(channels_last, (grad, x, weight))
    if _wants_library(x, weight, grad.shape, options):
        grad_x, grad_weight = _library_gradients(grad, x, weight, options)
    else:
        y, pull = jax.vjp(lambda *both: _convolve(*both, grad.shape, options), x, weight)
        grad_x, grad_weight = pull(grad.astype(y.dtype))
    # XLA copies a result twice if it ends in a transposition, but not if a reshape follows.
    grad_weight = lax.collapse(grad_weight, 1, -1).mT.reshape(shape)
    return channels_second(grad_x), grad_weight, grad_bias


@decomposes(aten._convolution)
def traced_convolution(*arguments: Any) -> torch.Tensor:
    """What `torch.jit.trace` records. Its last arguments are cuDNN's flags."""
    return aten.convolution(*arguments[:9])


def _is_pointwise(weight: Array, options: _Options) -> bool:
    plain = options.groups == 1 and not options.transposed and not any(options.padding)
    return plain and math.prod(weight.shape[1:-1]) == 1


def _is_stencil(x: Array, weight: Array, options: _Options) -> bool:
    depthwise = options.groups == x.shape[-1] == len(weight) and not options.transposed
    return depthwise and math.prod(weight.shape[1:-1]) <= _MOST_TAPS


def _wants_library(x: Array, weight: Array, shape: Ints, options: _Options) -> bool:
    places = math.prod((x.shape if options.transposed else shape)[:-1])
    large = places * weight.size >= _LARGE and jnp.issubdtype(x.dtype, jnp.floating)
    return large and library.on_cpu() and not _is_pointwise(weight, options)


def _convolve(x: Array, weight: Array, shape: Ints, options: _Options) -> Array:
    """The convolution in XLA's own operations, without a bias."""
    if library.on_cpu():
        x, weight = widen(x), widen(weight)
    if x.size == 0 or weight.size == 0:
        return jnp.zeros(shape, x.dtype)
    if options.transposed:
        adjoint = options._replace(transposed=False)
        forward = functools.partial(_convolve, weight=weight, shape=x.shape, options=adjoint)
        return jax.linear_transpose(forward, jax.ShapeDtypeStruct(shape, x.dtype))(x)[0]

    windows = Windows.of(x.shape[1:-1], shape[1:-1], weight.shape[1:-1], *options[:3])
    if _is_pointwise(weight, options):
        (x,) = windows.taps(x, 0, first=1)
        return (x.reshape(-1, x.shape[-1]) @ weight.reshape(len(weight), -1).T).reshape(shape)
    if _is_stencil(x, weight, options) and library.on_cpu() and x.size >= 4096:
        # XLA does not repeat a division, so this one keeps the transposition out of the loop.
        factors = weight.reshape(len(weight), -1).T / 1
        terms = (tap * factors[i] for i, tap in enumerate(windows.taps(x, 0, first=1)))
        return functools.reduce(jnp.add, terms)
    order = (0, x.ndim - 1, *range(1, x.ndim - 1))
    numbers = lax.ConvDimensionNumbers(order, (x.ndim - 1, x.ndim - 2, *range(x.ndim - 2)), order)
    return lax.conv_general_dilated(
        x,
        jnp.moveaxis(weight, 0, -1),
        windows.stride,
        windows.edges,
        None,
        windows.dilation,
        numbers,
        options.groups,
    )


def _library_gradients(
    grad: Array, x: Array, weight: Array, options: _Options
) -> tuple[Array, Array]:
    """Each is a call of its own, so that XLA drops the one that nothing uses."""
    op, arguments = aten.convolution_backward.default, (Cut(grad), Cut(x), weight, None)
    grad_x = _call(op, arguments, options, [(True, False, False)], 0, Spec(x.shape, x.dtype))
    count = library.pieces(len(x))
    stacked = Spec((count * len(weight), *weight.shape[1:]), weight.dtype)
    parts = _call(op, arguments, options, [(False, True, False)], 1, stacked, count)
    return grad_x, functools.reduce(jnp.add, jnp.split(widen(parts), count))


def _call(
    op: Any,
    arguments: Sequence[Any],
    options: _Options,
    mask: Sequence[Any],
    index: int,
    result: Spec,
    count: int = 0,
) -> Array:
    """One result of ATen's kernel."""
    count = count or library.pieces(result.shape[0], result.nbytes)
    return library.call(op, (*arguments, *options, *mask), {index: result}, count, True)[0]
