"""Products with integer weights. For a few rows, each weight is converted only as it is used."""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from torch_xlite.lowering.promotion import convert, opmath, widen
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.rules.matmul import matmul

aten = torch.ops.aten

FEW_ROWS = 4
STEP = 16
"""ATen's kernel takes the weights of a row this many at a time."""

INT4_GROUPS = (32, 64, 128, 256)

_GROUPED = "(Tensor x, Tensor weight, Tensor scale, Tensor? zero) -> Tensor"
torch.library.define("xlite::grouped_mm", _GROUPED)
# The same for bfloat16, and weights from -8 to 7, in such groups and in whole steps of rows.
torch.library.define("xlite::int4_mm", _GROUPED)


def _product(x: Array, weight: Array) -> Array:
    """`x @ weight.T`. XLA fuses what computes the weight into a sum, but not into a product."""
    if len(x) > FEW_ROWS:
        return matmul(x, weight.T)
    return jnp.stack([(widen(weight) * row).sum(1, opmath(x.dtype)) for row in widen(x)])


@lowers(aten._weight_int8pack_mm)
def weight_int8pack_mm(x: Array, weight: Raw, scales: Array) -> Array:
    exact = opmath(x.dtype) if len(x) <= FEW_ROWS else x.dtype
    return _product(x, weight.astype(exact)) * widen(scales)


def _infer(_: Any, x: Tensor, weight: Tensor, *__: Any) -> Tensor:
    return x.new_empty(len(x), len(weight))


@lowers(torch.ops.xlite.grouped_mm, torch.ops.xlite.int4_mm, infer=_infer)
def grouped_mm(x: Array, weight: Raw, scale: Array, zero: Raw | None) -> Array:
    """Each row of the weight is cut into groups, which have a scale and a zero of their own."""
    groups = weight.reshape(*scale.shape, -1).astype(np.float32)
    groups = groups if zero is None else groups - zero[..., None].astype(np.float32)
    return _product(widen(x), (groups * widen(scale)[..., None]).reshape(weight.shape))


@lowers(aten._int_mm)
def int_mm(a: Array, b: Array) -> Array:
    if a.dtype != b.dtype or 0 < len(a) <= FEW_ROWS:
        return _product(convert(a, np.int32), convert(b, np.int32).T)
    return jnp.matmul(a, b, preferred_element_type=np.int32)
