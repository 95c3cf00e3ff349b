"""The LU factorization, and the solves, inverses and determinants that rest on it.

Pivots are LAPACK's: step `i` swaps row `i` with row `pivots[i] - 1`.
"""

from typing import Any

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.matrices import (
    adjoint_of,
    diagonal,
    first_zero,
    identity_like,
    is_vector_rhs,
    lowers_with_info,
    solve_triangle,
    take_rows,
)
from torch_xlite.lowering.registry import Raw, decomposes, lowers

aten = torch.ops.aten


@lowers_with_info(aten.linalg_lu_factor_ex.default, "torch.linalg.lu_factor_ex")
def lu_factor(a: Array, *, pivot: bool = True, check_errors: bool = False) -> tuple[Array, ...]:
    lu, pivots, _ = lax.linalg.lu(a)
    return lu, pivots + 1, first_zero(diagonal(lu))


def _row_order(lu: Array, pivots: Array) -> Array:
    """The rows of the matrix, in the order in which the factors give them."""
    return lax.linalg.lu_pivots_to_permutation(pivots - 1, lu.shape[-2])


def _pivot_bounds(lu: Any, pivots: Any, *_: Any) -> list[Bounds]:
    message = (
        "Pivots must be between 1 and LU.size(-2) inclusive, but one is {}. "
        "Did you properly pass the result of lu_factor?"
    )
    return [Bounds(pivots, 1, lu.shape[-2] + 1, message, RuntimeError)]


def _unpack_bounds(lu: Any, pivots: Any, unpack_data: bool, unpack_pivots: bool) -> list[Bounds]:
    return _pivot_bounds(lu, pivots) if unpack_pivots else []


@lowers(aten.lu_unpack, bounds=_unpack_bounds)
def lu_unpack(
    lu: Array, pivots: Raw, unpack_data: bool = True, unpack_pivots: bool = True
) -> tuple[Array | None, Array, Array]:
    rows, rank = jnp.arange(lu.shape[-2]), min(lu.shape[-2:])
    permutation = rows[:, None] == _row_order(lu, pivots)[..., None, :] if unpack_pivots else None
    lower = lu[..., :rank]
    return permutation, jnp.tril(lower, -1) + identity_like(lower), jnp.triu(lu[..., :rank, :])


@lowers(aten.linalg_lu)
def linalg_lu(a: Array, *, pivot: bool) -> tuple[Array | None, Array, Array]:
    return lu_unpack(*lu_factor(a)[:2])


@lowers(aten.linalg_lu_solve, bounds=_pivot_bounds)
def lu_solve(
    lu: Array, pivots: Raw, b: Array, *, left: bool = True, adjoint: bool = False
) -> Array:
    if not left:
        return adjoint_of(lu_solve(lu, pivots, adjoint_of(b), adjoint=not adjoint))
    order = _row_order(lu, pivots)
    if adjoint:
        b = solve_triangle(lu, b, lower=False, adjoint=True)
        b = solve_triangle(lu, b, lower=True, adjoint=True, unit_diagonal=True)
        return take_rows(b, jnp.argsort(order))
    b = solve_triangle(lu, take_rows(b, order), lower=True, unit_diagonal=True)
    return solve_triangle(lu, b, lower=False)


@lowers_with_info(aten._linalg_solve_ex.default, "torch.linalg.solve_ex")
def solve(a: Array, b: Array, *, left: bool, check_errors: bool) -> tuple[Array, ...]:
    lu, pivots, info = lu_factor(a)
    if is_vector_rhs(a, b):
        return lu_solve(lu, pivots, b[..., None], left=left)[..., 0], lu, pivots, info
    return lu_solve(lu, pivots, b, left=left), lu, pivots, info


@lowers_with_info(aten.linalg_inv_ex.default, "linalg.inv_ex")
def inv(a: Array, *, check_errors: bool) -> tuple[Array, Array]:
    lu, pivots, info = lu_factor(a)
    return lu_solve(lu, pivots, identity_like(a)), info


def _factors_itself(a: torch.Tensor, **_: Any) -> bool:
    """Otherwise PyTorch's derivatives of determinants expect the factors of the transpose."""
    return a.ndim < 2 or a.is_complex() or not a.is_contiguous() or a.mT.is_contiguous()


decomposes(aten._linalg_det)(lambda a: aten._linalg_det(a.mT))
decomposes(aten._linalg_slogdet)(lambda a: aten._linalg_slogdet(a.mT))


@lowers(aten._linalg_det, when=_factors_itself)
def det(a: Array) -> tuple[Array, ...]:
    lu, pivots, _ = lu_factor(a)
    return _signed(diagonal(lu).prod(-1), pivots), lu, pivots


@lowers(aten._linalg_slogdet, when=_factors_itself)
def slogdet(a: Array) -> tuple[Array, ...]:
    lu, pivots, _ = lu_factor(a)
    sizes = jnp.abs(diagonal(lu))
    signs = jnp.where(sizes > 0, jnp.sign(diagonal(lu)), 0)
    return _signed(signs.prod(-1), pivots), jnp.log(sizes).sum(-1), lu, pivots


def _signed(x: Array, pivots: Array) -> Array:
    swaps = (pivots != jnp.arange(1, pivots.shape[-1] + 1)).sum(-1)
    return jnp.where(swaps % 2 == 1, -x, x)
