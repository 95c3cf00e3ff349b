"""Reductions over runs of a dimension, which are given by their lengths or their offsets."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import require
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Raw, Scalar, lowers
from torch_xlite.lowering.rules.scatter import scatter_reduce
from torch_xlite.lowering.rules.sorting import bisect
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

_IDENTITIES = {"sum": 0, "mean": 0, "prod": 1, "amax": -math.inf, "amin": math.inf}


class _Segments:
    """The segment of each element of the data. Those in none go to a spare one at the end."""

    def __init__(self, data: Array, lengths: Array | None, offsets: Array | None, dim: int) -> None:
        self.dim = dim % data.ndim
        if offsets is None:
            assert lengths is not None
            offsets = jnp.cumulative_sum(lengths, axis=-1, include_initial=True)
        self.count = offsets.shape[-1] - 1
        rows = data.shape[: self.dim + 1]
        places = lax.broadcasted_iota(offsets.dtype, rows, self.dim)
        found = bisect(offsets, places, right=True).reshape(rows) - 1
        found = jnp.where(found < 0, self.count, found)
        self.of = lax.broadcast_in_dim(found, data.shape, range(len(rows)))

    def reduce(self, values: Array, how: str, start: Any) -> Array:
        shape = (*values.shape[: self.dim], self.count + 1, *values.shape[self.dim + 1 :])
        totals = scatter_reduce(
            jnp.full(shape, start, values.dtype), self.dim, self.of, values, how
        )
        return lax.slice_in_dim(totals, 0, self.count, axis=self.dim)

    def spread(self, totals: Array) -> Array:
        return jnp.take_along_axis(totals, self.of, self.dim, mode="fill", fill_value=0)

    def sizes(self, chosen: Array) -> Array:
        return self.reduce(chosen.astype(np.int32), "sum", 0)


def _unchecked(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Placeholder lengths do not add up."""
    return op(*args, **{**kwargs, "unsafe": True})


@lowers(aten.segment_reduce, promote=Promote.WIDEN, infer=_unchecked)
def segment_reduce(
    data: Array,
    reduce: str,
    *,
    lengths: Raw | None,
    indices: Spec | None,
    offsets: Raw | None,
    axis: int,
    unsafe: bool,
    initial: Scalar | None,
) -> Array:
    if offsets is None and lengths is not None and not unsafe:
        require(lengths >= 0, "lengths contains negative value!")
        text = "segment_reduce(): Expected all rows of lengths along axis to sum to data.size"
        require(lengths.sum(-1) == data.shape[axis], f"{text}(lengths.dim()-1) when !unsafe.")
    segments = _Segments(data, lengths, offsets, axis)
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    start = _IDENTITIES[how] if initial is None else initial
    totals = segments.reduce(data, "sum" if how == "mean" else how, start)
    if how != "mean":
        return totals
    sizes = segments.sizes(jnp.ones_like(data))
    return totals / (sizes if initial is None else jnp.maximum(sizes, 1))


@lowers(aten._segment_reduce_backward, promote=Promote.WIDEN)
def segment_reduce_backward(
    grad: Array,
    output: Array,
    data: Array,
    reduce: str,
    *,
    lengths: Raw | None,
    offsets: Raw | None,
    axis: int,
    initial: Scalar | None,
) -> Array:
    segments = _Segments(data, lengths, offsets, axis)
    if reduce == "sum":
        return segments.spread(grad)
    if reduce == "mean":
        return segments.spread(grad / segments.sizes(jnp.ones_like(data)))
    if reduce == "prod":
        # The product of the others is a quotient, unless the element is 0 or NaN.
        odd = (data == 0) | (data != data)
        rest = segments.reduce(jnp.where(odd, 1, data), "prod", 1 if initial is None else initial)
        zeros, nans = (segments.spread(segments.sizes(x)) - x for x in (data == 0, data != data))
        others = jnp.where(nans > 0, np.nan, segments.spread(grad * rest) * (zeros == 0))
        return jnp.where(odd, others, segments.spread(grad * output) / data)
    won = (data == segments.spread(output)) | (data != data)
    # The CPU kernel shares a gradient among ties only if it is positive.
    return jnp.where(won, segments.spread(jnp.where(grad > 0, grad / segments.sizes(won), grad)), 0)
