"""Products of vectors and tensors, beyond the plain matrix product."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Raw, Scalar, decomposes, lowers
from torch_xlite.lowering.rules.matmul import addmm, matmul
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


@lowers(aten.addbmm, products="matmul", pinned={"beta": [0]})
def addbmm(bias: Raw, a: Array, b: Array, *, beta: Scalar = 1, alpha: Scalar = 1) -> Array:
    batch, rows, inner = a.shape
    a = a.transpose(1, 0, 2).reshape(rows, batch * inner)
    return addmm(bias, a, b.reshape(batch * inner, b.shape[-1]), beta=beta, alpha=alpha)


# Only so that the CPU checks `addr_` itself, which would otherwise arrive as its `out=` form.
decomposes(aten.addr)(torch._refs.addr)


@lowers(aten.vdot)
def vdot(a: Array, b: Array) -> Array:
    return matmul(a.conj(), b)


@lowers(aten._scaled_mm, promote=Promote.WIDEN, when=lambda *args: args[5] is None)
def scaled_mm(
    a: Array, b: Array, a_scale: Array, b_scale: Array, bias: Array | None, *_: object
) -> Array:
    """Serves the calls without `scale_result`."""
    product = matmul(a * a_scale, b * b_scale)
    return product if bias is None else product + bias


@lowers(aten.linalg_cross, promote=Promote.WIDEN)
def cross(a: Array, b: Array, *, dim: int) -> Array:
    return jnp.cross(a, b, axis=dim)


@lowers(aten._trilinear, promote=Promote.WIDEN)
def trilinear(
    a: Array,
    b: Array,
    c: Array,
    a_lacks: Sequence[int],
    b_lacks: Sequence[int],
    c_lacks: Sequence[int],
    summed: Sequence[int],
    unrolled: int,
    *,
    out: Spec,
) -> Array:
    if 0 in (a.size, b.size, c.size):
        return jnp.zeros(*out)  # XLA's compiler divides by zero on such an einsum.
    ndim = a.ndim + len(a_lacks)

    def others(dims: Sequence[int]) -> list[int]:
        return sorted(set(range(ndim)) - {dim % ndim for dim in dims})

    operands = a, others(a_lacks), b, others(b_lacks), c, others(c_lacks)
    present = {*operands[1], *operands[3], *operands[5]}
    kept = [dim for dim in others(summed) if dim in present]
    return jnp.einsum(*operands, kept).reshape(out.shape)
