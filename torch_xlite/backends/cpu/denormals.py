"""Keeps denormal numbers, as PyTorch does. XLA has the processor take them for zero.

It sets that mode on its pool's threads as they start, and on the calling thread for each run. Its
own exponential and logarithm then still stop at the smallest normal number.
"""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite import _C
from torch_xlite.ir.primitives import Node

_TARGET = "xlite_keep_denormals"

jax.ffi.register_ffi_target(_TARGET, _C.DENORMALS_HANDLER, platform="cpu")


def keep_in_pool() -> None:
    jax.jit(lambda: _call(everywhere=True))().block_until_ready()


def kept(arguments: Sequence[Array]) -> Sequence[Array]:
    """A program's arguments, for use once the calling thread keeps denormal numbers."""
    return lax.optimization_barrier((_call(everywhere=False), arguments))[1]


def _call(everywhere: bool) -> Any:
    result = jax.ShapeDtypeStruct((), np.uint8)
    return jax.ffi.ffi_call(_TARGET, result)(everywhere=everywhere)


def applies(node: Node) -> bool:
    return node.name in _FORMS and node.outputs[0].aval.dtype in ("f4", "f8")


def emit(node: Node) -> list[Array]:
    return [_FORMS[node.name](jnp.asarray(node.arrays[0]))]


def _exp(x: Array) -> Array:
    low = x < math.log(np.finfo(x.dtype).tiny) + 1
    return lax.exp(jnp.where(low, x + 64, x)) * jnp.where(low, x.dtype.type(math.exp(-64)), 1)


def _log(x: Array) -> Array:
    low = x < np.finfo(x.dtype).tiny
    shift = jnp.where(low, x.dtype.type(64 * math.log(2)), 0)
    return lax.log(jnp.where(low, x * 2.0**64, x)) - shift


_FORMS = {"exp": _exp, "log": _log}
