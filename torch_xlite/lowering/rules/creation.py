"""Copies, fills and ranges."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.promotion import convert, is_inexact
from torch_xlite.lowering.registry import Keyed, Raw, lowers
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


@lowers(aten.copy_, aten.fill_.Scalar, aten.fill_.Tensor)
def copy(target: Spec, source: Raw) -> Array:
    return jnp.broadcast_to(convert(source, target.dtype), target.shape)


@lowers(aten.zero_)
def zero(target: Spec) -> Array:
    return jnp.zeros(*target)


@lowers(aten.arange.start_step, aten.arange.start)
def arange(start: Keyed, end: Keyed, step: Keyed | int = 1, *, out: Spec) -> Array:
    wide = np.dtype(np.float64 if is_inexact(out.dtype) else np.int64)
    return convert(start, wide) + convert(jnp.asarray(step), wide) * lax.iota(wide, out.size)


@lowers(aten.arange.default)
def arange_to(end: Keyed, *, out: Spec) -> Array:
    return lax.iota(np.int64, out.size)
