"""Scans of many elements, which ATen does in one pass."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_xlite.backends.cpu import library
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.lowering.rules import scans as rules


def _along(op: Any, x: Array, dim: int, *dtypes: Any) -> tuple[Array, ...]:
    rows, options = jnp.moveaxis(x, dim, -1), [-1] + [None] * len(op._schema.arguments[2:])
    results = library.along_rows(op, rows, options, x.shape[dim], dict(enumerate(dtypes)))
    return tuple(jnp.moveaxis(result, -1, dim) for result in results)


@kernels.replaces(rules.accumulate, when=library.suits_rows)
def aten_accumulate(op: Any, x: Array, dim: int) -> Array:
    return _along(op, x, dim, x.dtype)[0]


@kernels.replaces(rules.running_extreme, when=library.suits_rows)
def aten_running_extreme(op: Any, x: Array, dim: int) -> tuple[Array, ...]:
    return _along(op, x, dim, x.dtype, np.int64)
