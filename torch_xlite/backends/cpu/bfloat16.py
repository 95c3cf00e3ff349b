"""Casts and moves bfloat16 values as 16-bit integers.

XLA's CPU backend widens the operands of every operation on that type, and rounds its result. It
does so even for a reshape, which then copies, and for a slice, whose whole operand it widens.
"""

import weakref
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
    "scatter",
    "select_n",
    "split",
}
_NAN = np.uint32(0x7FC0)
_CASTS = {"convert_element_type": "float32", "bitcast_convert_type": "uint16"}

_origins: dict[int, Array] = {}
"""By the identity of an array that is being traced, the integers that it was made from."""


def applies(node: Node) -> bool:
    if node.name in _CASTS:
        dtypes = {value.aval.dtype.name for value in (*node.inputs, *node.outputs)}
        return dtypes == {"bfloat16", _CASTS[node.name]}
    moves = node.name in _MOVES and node.eqn.params.get("fill_value") is None
    return moves and node.outputs[0].aval.dtype == jnp.bfloat16


def emit(node: Node) -> list[Array]:
    if node.name not in _CASTS:
        return moved(node.bind, *node.arrays)
    casts: dict[str, Any] = {"uint16": _bits, "float32": widened}
    back = _from_bits if node.name == "bitcast_convert_type" else _rounded
    return [casts.get(node.outputs[0].aval.dtype.name, back)(jnp.asarray(node.arrays[0]))]


def moved(move: Callable[..., Any], *arrays: Any) -> Any:
    """The results of a function that only rearranges its operands, of this dtype or of another."""
    if all(x.dtype != jnp.bfloat16 for x in map(jnp.asarray, arrays)):
        return move(*arrays)
    bits = (_bits(x) if x.dtype == jnp.bfloat16 else x for x in map(jnp.asarray, arrays))
    return jax.tree.map(_from_bits, move(*bits))


def _bits(x: Array) -> Array:
    """XLA would copy the array for each change of type, also for two that cancel."""
    known = _origins.get(id(x))
    return lax.bitcast_convert_type(x, np.uint16) if known is None else known


def _from_bits(bits: Array) -> Array:
    x = lax.bitcast_convert_type(bits, jnp.bfloat16)
    if bits.dtype == np.uint16:
        _origins[id(x)] = bits
        weakref.finalize(x, _origins.pop, id(x))
    return x


def widened(x: Array) -> Array:
    wide = lax.convert_element_type(_bits(x), np.uint32)
    return lax.bitcast_convert_type(lax.shift_left(wide, np.uint32(16)), np.float32)


@jax.jit  # One trace for each shape.
def _rounded(x: Array) -> Array:
    """To the nearest, and ties to even."""
    bits = lax.bitcast_convert_type(x, np.uint32)
    nearest = (bits + np.uint32(0x7FFF) + (bits >> 16 & 1)) >> 16
    return _from_bits(jnp.where(x == x, nearest, _NAN).astype(np.uint16))
