"""The largest few elements, by XLA's partial sort.

XLA finds that kernel by a pattern that only its simplifier produces, and otherwise sorts it all.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_xlite.ir.primitives import Node


def emit(node: Node) -> Sequence[Array]:
    x, shape = jnp.asarray(node.inputs[0].array), node.outputs[0].aval.shape
    along_last = node.eqn.params.get("axis", -1) % x.ndim == x.ndim - 1
    if x.dtype != np.float32 or 0 in shape or not along_last:
        return node.bind(x)
    rows = x.reshape(-1, x.shape[-1])
    specs = [jax.ShapeDtypeStruct((len(rows), shape[-1]), out.aval.dtype) for out in node.outputs]
    results = jax.ffi.ffi_call("TopK", specs, custom_call_api_version=1)(rows)
    return [result.reshape(shape) for result in results]
