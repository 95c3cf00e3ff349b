"""A row by a large matrix of bfloat16, as in decoding. XLA takes three times as long."""

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.backends.cpu import bfloat16, library
from torch_xlite.backends.cpu.dots import Matrices
from torch_xlite.backends.cpu.library import Cut
from torch_xlite.ir.primitives import Node
from torch_xlite.runtime.dtypes import Spec

MIN_WEIGHTS = 1 << 16

_PLAIN = ((1,), (0,)), ((), ())


def applies(node: Node) -> bool:
    if node.name != "dot_general" or node.eqn.params["dimension_numbers"] != _PLAIN:
        return False
    row, weights = node.inputs
    fits = row.aval.shape[:-1] == (1,) and weights.aval.ndim == 2 and weights.size >= MIN_WEIGHTS
    halves = row.aval.dtype == weights.aval.dtype == jnp.bfloat16
    return fits and halves and Matrices.of(weights, 0).along


def emit(node: Node) -> list[Array]:
    row, weights = bfloat16.moved(jnp.ravel, node.arrays[0]), Matrices.of(node.inputs[1], 0).array
    results, count = {0: Spec(weights.shape[:1], weights.dtype)}, library.pieces(len(weights))
    (product,) = library.call(torch.ops.aten.mv.default, (Cut(weights), row), results, count)
    return [product.astype(node.outputs[0].aval.dtype)[None]]
