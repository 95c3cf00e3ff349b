"""Operations that XLA's CPU backend does one element at a time, or at twice the width."""

import numpy as np
import torch
from jax import Array, lax

from torch_xlite.compiler.cpu.nodes import Node
from torch_xlite.lowering import library
from torch_xlite.runtime.dtypes import Spec

MIN_LIBRARY_SIZE = 1 << 17
"""From here on, ATen's vectorized kernel gains more than is lost by ending a fusion."""

_SCALAR_CALLS = ("sin", "cos", "tan", "atan2")
_MOVES = {"dynamic_slice": 1, "dynamic_update_slice": 2, "gather": 1}
"""Each with the number of its leading operands that hold the data."""


def applies(node: Node) -> bool:
    if node.name in _MOVES:
        fills = node.eqn.params.get("fill_value") is not None
        return node.outputs[0].aval.dtype == "bfloat16" and not fills
    if node.name in _SCALAR_CALLS:
        result = node.outputs[0]
        same = all(value.aval.shape == result.aval.shape for value in node.inputs)
        return same and result.size >= MIN_LIBRARY_SIZE and result.aval.dtype in ("f4", "f8")
    return False


def emit(node: Node) -> Array:
    arrays, result = [value.array for value in node.inputs], node.outputs[0].aval
    if node.name in _MOVES:
        # XLA would widen the whole operand to float32 in memory, to move a part of it.
        count = _MOVES[node.name]
        bits = [lax.bitcast_convert_type(x, np.uint16) for x in arrays[:count]]
        return lax.bitcast_convert_type(node.bind(*bits, *arrays[count:])[0], result.dtype)
    flat = Spec((result.size,), result.dtype)
    operands = [library.Cut(lax.reshape(x, flat.shape)) for x in arrays]
    op = getattr(torch.ops.aten, node.name).default
    (values,) = library.call(op, operands, {0: flat}, library.pieces(flat.size, flat.nbytes))
    return values.reshape(result.shape)
