"""Writes a large part of an array on all threads. XLA does so on one, however large it is."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_xlite import _C
from torch_xlite.backends.cpu import library
from torch_xlite.ir.primitives import Node

MIN_BYTES = 1 << 20

_TARGET = "xlite_update"

jax.ffi.register_ffi_target(_TARGET, _C.UPDATE_HANDLER, platform="cpu")


def applies(node: Node) -> bool:
    if node.name != "dynamic_update_slice":
        return False
    part = node.inputs[1]
    return part.nbytes >= MIN_BYTES and library.pieces(part.aval.shape[0]) > 1


def emit(node: Node) -> list[Array]:
    whole, part, *starts = node.arrays
    corner = jnp.clip(jnp.array(starts, np.int64), 0, np.subtract(whole.shape, part.shape))
    result = jax.ShapeDtypeStruct(whole.shape, whole.dtype)
    call = jax.ffi.ffi_call(_TARGET, result, input_output_aliases={0: 0})
    return [call(whole, part, corner, pieces=np.int64(library.pieces(len(part))))]
