"""The Cholesky factorization, and solves with triangular matrices."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite import _compat
from torch_xlite.lowering.matrices import (
    adjoint_of,
    broadcast_batches,
    diagonal,
    each,
    identity_like,
    lowers_with_info,
    raise_on,
    solve_triangle,
)
from torch_xlite.lowering.registry import decomposes, lowers

aten = torch.ops.aten


@lowers_with_info(aten.linalg_cholesky_ex.default, "linalg.cholesky_ex")
def cholesky_ex(a: Array, *, upper: bool, check_errors: bool) -> tuple[Array, Array]:
    a = adjoint_of(a) if upper else a
    factor, failed = _factor(a)
    return adjoint_of(factor) if upper else factor, _first_bad_minor(a, failed)


def _factor(a: Array) -> tuple[Array, Array]:
    factor = lax.linalg.cholesky(a, symmetrize_input=False)
    return factor, jnp.isnan(diagonal(factor)).any(-1)


def _first_bad_minor(a: Array, failed: Array) -> Array:
    """JAX does not say at which order it failed, so bisect. Success costs no round."""
    index = jnp.arange(a.shape[-1])

    def halve(orders: tuple[Array, Array]) -> tuple[Array, Array]:
        good, bad = orders
        middle = (good + bad) // 2
        inside = jnp.maximum(index[:, None], index) < each(middle)
        _, fails = _factor(jnp.where(inside, a, identity_like(a)))
        return jnp.where(fails, good, middle), jnp.where(fails, middle, bad)

    whole = failed * np.int32(a.shape[-1])
    start = jnp.zeros_like(whole), whole
    return lax.while_loop(lambda orders: (orders[1] - orders[0] > 1).any(), halve, start)[1]


@decomposes(*_compat.OLD_CHOLESKY)
def cholesky(a: torch.Tensor, upper: bool = False) -> torch.Tensor:
    factor, info = torch.linalg.cholesky_ex(a, upper=upper)
    raise_on(info, "cholesky")
    return factor


@lowers(aten._cholesky_solve_helper)
def cholesky_solve(b: Array, factor: Array, upper: bool) -> Array:
    half = solve_triangle(factor, b, lower=not upper, adjoint=upper)
    return solve_triangle(factor, half, lower=not upper, adjoint=not upper)


@decomposes(aten.cholesky_inverse)
def cholesky_inverse(factor: torch.Tensor, upper: bool = False) -> torch.Tensor:
    if factor.numel() == 0:
        return torch.empty_like(factor)
    singular, place = (factor.diagonal(0, -2, -1) == 0).max(-1)
    raise_on((singular * (place + 1)).int(), "cholesky_inverse")
    identity = torch.eye(factor.size(-1), dtype=factor.dtype, device=factor.device)
    return torch.cholesky_solve(identity, factor, upper)


@lowers(aten.linalg_solve_triangular)
def solve_triangular(a: Array, b: Array, *, upper: bool, left: bool, unitriangular: bool) -> Array:
    return solve_triangle(a, b, lower=not upper, left_side=left, unit_diagonal=unitriangular)


@lowers(aten.triangular_solve)
def triangular_solve(
    b: Array, a: Array, upper: bool, transpose: bool, unitriangular: bool
) -> tuple[Array, Array]:
    a, b = broadcast_batches(a, b)
    x = solve_triangle(a, b, lower=not upper, transpose_a=transpose, unit_diagonal=unitriangular)
    return x, a
