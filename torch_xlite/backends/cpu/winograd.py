"""3x3 convolutions by Winograd's F(2x2, 3x3), with 16 products for four results in place of 36.

See Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks". At this size of tile it is
no less exact than the plain sum. Larger tiles are faster, but have six times its error.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from torch_xlite.lowering.rules import convolution as rules
from torch_xlite.lowering.rules.convolution import Options
from torch_xlite.lowering.shapes import per_dim
from torch_xlite.lowering.windows import Ints

MIN_CHANNELS, MIN_PLACES = 128, 1500
"""With fewer, transforming the images or the weights takes what the products save."""
MIN_PRODUCTS = 1 << 31
"""A convolution in this form takes 0.4 s longer to compile, which this many repay in 60 runs."""

Grid = Sequence[Sequence[Array]]


def suits(weight: Any, shape: Ints, options: Options) -> bool:
    if weight.shape[1:-1] != (3, 3) or weight.dtype != "f4" or options.transposed:
        return False
    plain = {*options.stride, *options.dilation, options.groups} == {1} and max(options.padding) < 3
    wide = min(weight.shape[0], weight.shape[-1]) >= MIN_CHANNELS
    places = math.prod(shape[:-1])
    large = places >= MIN_PLACES and places * weight.size >= MIN_PRODUCTS and min(shape[1:3]) >= 7
    return plain and wide and large


def convolve(x: Array, weight: Array, shape: Ints, options: Options) -> Array:
    """Its differences would make NaN of an infinity, so then the plain sum is taken after all."""
    y = _by_tiles(x, weight, shape, per_dim(options.padding, 2))
    return lax.cond(
        jnp.isfinite(y.sum()), lambda: y, lambda: rules.convolve(x, weight, shape, options)
    )


def _by_tiles(x: Array, weight: Array, shape: Ints, padding: Ints) -> Array:
    rows, columns = tiles = [-(-size // 2) for size in shape[1:3]]
    edges = [(low, 2 * n + 2 - low - size) for low, n, size in zip(padding, tiles, x.shape[1:3])]
    x = lax.optimization_barrier(jnp.pad(x, [(0, 0), *edges, (0, 0)]))

    def pixels(i: int, j: int) -> Array:
        return x[:, i : i + 2 * rows - 1 : 2, j : j + 2 * columns - 1 : 2].reshape(-1, x.shape[3])

    images = _both_ways(_of_image, [[pixels(i, j) for j in range(4)] for i in range(4)])
    taps = _both_ways(_of_kernel, [[weight[:, i, j] for j in range(3)] for i in range(3)])
    products = [[a @ b.T for a, b in zip(*pair)] for pair in zip(images, taps)]
    parts = itertools.chain.from_iterable(_both_ways(_of_products, products))
    a, b, c, d = (part.reshape(len(x), rows, columns, -1) for part in parts)
    y = jnp.stack([jnp.stack([a, b], 3), jnp.stack([c, d], 3)], 2)
    return y.reshape(len(x), 2 * rows, 2 * columns, -1)[:, : shape[1], : shape[2]]


def _both_ways(transform: Callable[..., Sequence[Array]], grid: Grid) -> Grid:
    for _ in range(2):
        grid = list(zip(*itertools.starmap(transform, grid)))
    return grid


def _of_image(a: Array, b: Array, c: Array, d: Array) -> Sequence[Array]:
    return a - c, b + c, c - b, b - d


def _of_kernel(a: Array, b: Array, c: Array) -> Sequence[Array]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


def _of_products(a: Array, b: Array, c: Array, d: Array) -> Sequence[Array]:
    return a + b + c, b - c - d
