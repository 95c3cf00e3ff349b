"""Pools whose windows have one size and a fixed stride, and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.promotion import Promote, is_inexact
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.shapes import per_dim
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

Ints = Sequence[int]


def _max_pool(rank: int) -> Any:
    def rule(
        x: Array, kernel: Ints, stride: Ints, padding: Ints, dilation: Ints, _: bool, *, out: Spec
    ) -> tuple[Array, Array]:
        kernel, stride, padding, dilation = (
            per_dim(v, rank) for v in (kernel, stride or kernel, padding, dilation)
        )
        lead = x.ndim - rank
        edges = [(0, 0)] * lead + [
            (p, (o - 1) * s + d * (k - 1) + 1 - n - p)
            for n, o, k, s, p, d in zip(
                x.shape[lead:], out.shape[lead:], kernel, stride, padding, dilation
            )
        ]
        index = jnp.broadcast_to(
            jnp.arange(math.prod(x.shape[lead:])).reshape(x.shape[lead:]), x.shape
        )

        def pick(a: Any, b: Any) -> Any:
            take = (b[0] > a[0]) | (b[0] != b[0]) | (a[1] < 0)
            return jnp.where(take, b[0], a[0]), jnp.where(take, b[1], a[1])

        lowest = -np.inf if is_inexact(x.dtype) else np.iinfo(x.dtype).min
        ones = (1,) * lead
        return lax.reduce_window(
            (x, index),
            (jnp.array(lowest, x.dtype), jnp.array(-1)),
            pick,
            ones + kernel,
            ones + stride,
            edges,
            None,
            ones + dilation,
        )

    return rule


def _max_pool_backward(rank: int) -> Any:
    def rule(
        grad: Array, x: Spec, k: Ints, s: Ints, p: Ints, d: Ints, _: bool, indices: Raw
    ) -> Array:
        rows = math.prod(x.shape[:-rank])
        flat = jnp.zeros((rows, x.size // rows), grad.dtype)
        flat = flat.at[jnp.arange(rows)[:, None], indices.reshape(rows, -1)]
        return flat.add(grad.reshape(rows, -1)).reshape(x.shape)

    return rule


for _rank in (2, 3):
    _name = f"max_pool{_rank}d_with_indices"
    lowers(getattr(aten, _name), promote=Promote.WIDEN)(_max_pool(_rank))
    lowers(getattr(aten, f"{_name}_backward"), promote=Promote.WIDEN)(_max_pool_backward(_rank))
