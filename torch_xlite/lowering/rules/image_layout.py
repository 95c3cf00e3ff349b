"""Padding images from their own content, and cutting them into patches."""

from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import lowers
from torch_xlite.lowering.resampling import Table, resample, resample_backward, take
from torch_xlite.lowering.windows import Ints, Windows
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def _lower_pad(kind: str, source: Callable[[np.ndarray, int], np.ndarray]) -> None:
    """`source` takes places, some of them beyond the edges, and the last place."""

    def tables(shape: Ints, padding: Ints) -> list[Table]:
        edges = zip(reversed(shape), padding[::2], padding[1::2])
        return [Table(source(np.arange(-a, n + b), n - 1)[:, None]) for n, a, b in edges][::-1]

    @lowers(*(getattr(aten, f"{kind}_pad{rank}d") for rank in (1, 2, 3)))
    def pad(x: Array, padding: Ints, *, out: Spec) -> Array:
        if x.size == 0:
            return jnp.zeros(*out)
        # The inside is a slice, which is several times faster than a gather of the whole.
        for later, (sources, _) in enumerate(reversed(tables(x.shape, padding))):
            axis, low, high = x.ndim - 1 - later, *padding[2 * later : 2 * later + 2]
            cuts = np.sort(np.clip([low, len(sources) - high], 0, len(sources)))
            parts = [take(x, part, axis) for part in np.split(sources[:, 0], cuts) if part.size]
            x = jnp.concatenate(parts, axis)
        return x

    @lowers(
        *(getattr(aten, f"{kind}_pad{rank}d_backward") for rank in (1, 2, 3)), promote=Promote.WIDEN
    )
    def pad_backward(grad: Array, x: Spec, padding: Ints) -> Array:
        return resample_backward(grad, tables(x.shape, padding), x.shape)


_lower_pad("reflection", lambda places, last: last - np.abs(last - np.abs(places)))
_lower_pad("replication", lambda places, last: np.clip(places, 0, last))


def _patches(
    sizes: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> tuple[Ints, list[Table]]:
    """How many patches there are, and tables that list each offset's places in all of them."""
    spans = zip(sizes, kernel, dilation, padding, stride)
    counts = [(n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, d, p, s in spans]
    places = Windows(sizes, counts, kernel, stride, padding, dilation).places()
    return counts, [Table.within(rows.T.reshape(-1, 1), n) for rows, n in zip(places, sizes)]


@lowers(aten.im2col)
def im2col(
    x: Array, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints, *, out: Spec
) -> Array:
    counts, tables = _patches(x.shape[-2:], kernel, dilation, padding, stride)
    patches = resample(x, tables).reshape(-1, kernel[0], counts[0], kernel[1], counts[1])
    return patches.swapaxes(2, 3).reshape(out.shape)


@lowers(aten.col2im, promote=Promote.WIDEN)
def col2im(
    x: Array, size: Ints, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints, *, out: Spec
) -> Array:
    counts, tables = _patches(size, kernel, dilation, padding, stride)
    patches = x.reshape(-1, *kernel, *counts).swapaxes(2, 3)
    patches = patches.reshape(*out.shape[:-2], kernel[0] * counts[0], kernel[1] * counts[1])
    return resample_backward(patches, tables, out.shape)
