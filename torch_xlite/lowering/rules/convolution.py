"""Convolutions of every kind, and their gradients.

Below the two rules, images are (batch, *space, channels) and weights (out, *kernel, in).
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering.candidates import step
from torch_xlite.lowering.channels import channel_sum, channels_last, channels_second
from torch_xlite.lowering.inference import by_two_samples
from torch_xlite.lowering.padding import in_batch
from torch_xlite.lowering.promotion import widen
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.windows import Ints, Windows
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


class Options(NamedTuple):
    """As the ops take them."""

    stride: Ints
    padding: Ints
    dilation: Ints
    transposed: bool
    output_padding: Ints
    groups: int


# `convolution` keeps PyTorch's kernel, whose call of this op is all that `torch.jit.trace` records.
@lowers(aten._convolution, infer=by_two_samples(0), products="conv", padding=in_batch("x"))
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
    options = Options(stride, padding, dilation, transposed, output_padding, groups)
    x, weight = channels_last(x), channels_last(weight)
    shape = (out.shape[0], *out.shape[2:], out.shape[1])
    return channels_second(with_bias(x, weight, bias, shape, options))


@lowers(
    aten.convolution_backward,
    infer=by_two_samples(0, 1),
    products="conv",
    padding=in_batch("grad", "x"),
)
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
    options = Options(stride, padding, dilation, transposed, output_padding, groups)
    grad_bias = channel_sum(widen(grad))
    grad, x, weight = map(channels_last, (grad, x, weight))
    grad_x, grad_weight = gradients(grad, x, weight, options)
    return channels_second(grad_x), jnp.moveaxis(grad_weight, -1, 1), grad_bias


@step
def with_bias(x: Array, weight: Array, bias: Array | None, shape: Ints, options: Options) -> Array:
    y = convolve(x, weight, shape, options)
    return y if bias is None else y + widen(bias)


@step
def gradients(grad: Array, x: Array, weight: Array, options: Options) -> tuple[Array, Array]:
    y, pull = jax.vjp(lambda x, weight: convolve(x, weight, grad.shape, options), x, weight)
    return pull(grad.astype(y.dtype))


@step
def convolve(x: Array, weight: Array, shape: Ints, options: Options) -> Array:
    """The convolution in operations that JAX can differentiate, without a bias."""
    if x.size == 0 or weight.size == 0:
        return jnp.zeros(shape, x.dtype)
    if options.transposed:
        return _convolve_transposed(x, weight, shape, options)
    if options.groups == 1 and math.prod(weight.shape[1:-1]) == 1:
        return as_product(x, weight, shape, options)
    windows = windows_of(x, weight, shape, options)
    return _xla_convolution(
        x, weight, windows.stride, windows.edges, None, windows.dilation, options.groups
    )


def windows_of(x: Array, weight: Array, shape: Ints, options: Options) -> Windows:
    return Windows.of(x.shape[1:-1], shape[1:-1], weight.shape[1:-1], *options[:3])


def as_product(x: Array, weight: Array, shape: Ints, options: Options) -> Array:
    """A matrix of patches times the weights."""
    taps = list(windows_of(x, weight, shape, options).taps(x, 0, first=1))
    # Interleaving the taps is slower than stacking whole rows and transposing afterwards.
    patches = lax.optimization_barrier(jnp.stack(taps, -2)).mT if taps[1:] else taps[0]
    rows = jnp.moveaxis(weight, -1, 1).reshape(len(weight), -1)
    return (patches.reshape(-1, rows.shape[1]) @ rows.T).reshape(shape)


def _convolve_transposed(x: Array, weight: Array, shape: Ints, options: Options) -> Array:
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
