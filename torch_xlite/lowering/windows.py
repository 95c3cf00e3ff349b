"""Windows that slide over an image, as convolutions and pools have them."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.lowering.shapes import per_dim

Ints = Sequence[int]


class Windows(NamedTuple):
    """Each field has an entry for each spatial axis."""

    sizes: Ints
    """Those of the image."""
    counts: Ints
    """How many windows there are."""
    kernel: Ints
    stride: Ints
    padding: Ints
    dilation: Ints

    @classmethod
    def of(cls, sizes: Ints, counts: Ints, *options: Ints) -> "Windows":
        return cls(sizes, counts, *(per_dim(values, len(sizes)) for values in options))

    @property
    def edges(self) -> list[tuple[int, int]]:
        """The padding that makes the windows fit exactly. At the far end it can be negative."""
        return [
            (padding, (count - 1) * stride + dilation * (kernel - 1) + 1 - size - padding)
            for size, count, kernel, stride, padding, dilation in zip(*self)
        ]

    def places(self) -> list[np.ndarray]:
        """For each axis, a row of each window's places. Those in the padding are out of range."""
        return [
            np.arange(count)[:, None] * stride - padding + np.arange(kernel) * dilation
            for _, count, kernel, stride, padding, dilation in zip(*self)
        ]

    def offsets(self) -> Iterator[tuple[int, ...]]:
        """The places within a window, in row-major order."""
        return itertools.product(*(range(0, k * d, d) for k, d in zip(self.kernel, self.dilation)))

    def taps(self, x: Array, fill: Any, first: int) -> Iterator[Array]:
        """For each offset, that element of every window. Space begins at the axis `first`."""

        def placed(values: Sequence[Any], others: Sequence[Any]) -> list[Any]:
            return [*others[:first], *values, *others[first + len(values) :]]

        config = [(low, max(high, 0), 0) for low, high in self.edges]
        if any(map(any, config)):
            x = lax.pad(x, jnp.array(fill, x.dtype), placed(config, [(0, 0, 0)] * x.ndim))
        stride = placed(self.stride, [1] * x.ndim)
        for start in self.offsets():
            end = [o + (n - 1) * s + 1 for o, n, s in zip(start, self.counts, self.stride)]
            yield lax.slice(x, placed(start, [0] * x.ndim), placed(end, x.shape), stride)
