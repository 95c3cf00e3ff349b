"""Casts and moves bfloat16 values as 16-bit integers.

XLA's CPU backend widens the operands of every operation on that type, and rounds its result. It
does so even for a reshape, which then copies, and for a slice, whose whole operand it widens.
"""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.ir.primitives import VIEWS, Node

_MOVES = VIEWS | {
    "concatenate",
    "dynamic_update_slice",
    "gather",
    "pad",
    "rev",
    "select_n",
    "split",
}
_NAN = np.uint32(0x7FC0)


def applies(node: Node) -> bool:
    if node.name == "convert_element_type":
        dtypes = {value.aval.dtype.name for value in (*node.inputs, *node.outputs)}
        return dtypes == {"bfloat16", "float32"}
    moves = node.name in _MOVES and node.eqn.params.get("fill_value") is None
    return moves and node.outputs[0].aval.dtype == jnp.bfloat16


def emit(node: Node) -> list[Array]:
    if node.name != "convert_element_type":
        return moved(node.bind, *node.arrays)
    widens = node.outputs[0].aval.dtype == np.float32
    return [(_widened if widens else _rounded)(*node.arrays)]


def moved(move: Callable[..., Any], *arrays: Any) -> Any:
    """The results of a function that only rearranges its operands, of this dtype or of another."""
    if all(x.dtype != jnp.bfloat16 for x in map(jnp.asarray, arrays)):
        return move(*arrays)
    bits = (_bits(x) if x.dtype == jnp.bfloat16 else x for x in map(jnp.asarray, arrays))
    return jax.tree.map(_from_bits, move(*bits))


_bits = functools.partial(lax.bitcast_convert_type, new_dtype=np.uint16)
_from_bits = functools.partial(lax.bitcast_convert_type, new_dtype=jnp.bfloat16)


def _widened(x: Array) -> Array:
    wide = lax.convert_element_type(_bits(x), np.uint32)
    return lax.bitcast_convert_type(lax.shift_left(wide, np.uint32(16)), np.float32)


@jax.jit  # One trace for each shape.
def _rounded(x: Array) -> Array:
    """To the nearest, and ties to even."""
    bits = lax.bitcast_convert_type(x, np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
    return _from_bits(jnp.where(x == x, nearest, _NAN).astype(np.uint16))
