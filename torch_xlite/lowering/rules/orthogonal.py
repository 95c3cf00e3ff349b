"""The QR factorization, Householder reflectors and least squares."""

import jax.numpy as jnp
import torch
from jax import Array, lax

from torch_xlite.lowering.matrices import identity_like, is_vector_rhs
from torch_xlite.lowering.registry import decomposes, lowers

aten = torch.ops.aten


@lowers(aten.linalg_qr)
def qr(a: Array, mode: str) -> tuple[Array, Array]:
    return lax.linalg.qr(a, full_matrices=mode == "complete")


@lowers(aten.geqrf)
def geqrf(a: Array) -> tuple[Array, Array]:
    transposed, tau = jnp.linalg.qr(a, mode="raw")
    return transposed.mT, tau


@lowers(aten.linalg_householder_product)
def householder_product(a: Array, tau: Array) -> Array:
    return lax.linalg.householder_product(a, tau) if tau.size else identity_like(a)


@lowers(aten.ormqr)
def ormqr(a: Array, tau: Array, other: Array, left: bool, transpose: bool) -> Array:
    return lax.linalg.ormqr(a, tau, other, left=left, transpose=transpose) if tau.size else other


@decomposes(aten.linalg_lstsq, reads_values=True)
def lstsq(
    a: torch.Tensor, b: torch.Tensor, rcond: float | None = None, *, driver: str = "gelsy"
) -> tuple[torch.Tensor, ...]:
    """The driver decides which results are given. All but "gels" allow for a deficient rank."""
    driver, (rows, columns) = driver.lower(), a.shape[-2:]
    vector = is_vector_rhs(a, b)
    b = b.unsqueeze(-1) if vector else b
    nothing = torch.empty(0, dtype=a.dtype.to_real(), device=a.device)
    if driver == "gels":
        x, rank, values = _solve_by_qr(a, b), nothing.long(), nothing.clone()
    else:
        eps = torch.finfo(a.dtype).eps
        rcond = eps * max(rows, columns) if rcond is None else eps if rcond < 0 else rcond
        x, rank, values = _solve_by_svd(a, b, rcond)
    if driver == "gelsy":
        values = nothing.clone()
    has_residuals = rows > columns and driver != "gelsy"
    if has_residuals and (driver == "gels" or (rank == columns).all()):
        residuals = (a @ x - b).abs().square().sum(-2)
    else:
        residuals = nothing
    # LAPACK leaves the solution in the top rows of a column-major copy of `b`.
    x = aten.constant_pad_nd(x.mT, (0, max(rows - columns, 0))).contiguous()[..., :columns].mT
    return x.squeeze(-1) if vector else x, residuals, rank, values


def _solve_by_qr(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    wide = a.size(-2) < a.size(-1)
    q, r = torch.linalg.qr(a.mH if wide else a)
    if wide:
        x = q @ torch.linalg.solve_triangular(r.mH, b, upper=False)
    else:
        x = torch.linalg.solve_triangular(r, q.mH @ b, upper=True)
    # LAPACK answers zero for a matrix of zeros, and refuses any other that is exactly singular.
    nonzero = (a != 0).any((-2, -1), keepdim=True)
    if ((r.diagonal(0, -2, -1) == 0) & nonzero.squeeze(-1)).any():
        raise torch.linalg.LinAlgError(
            "torch.linalg.lstsq: The least squares solution could not be computed because the "
            "input matrix does not have full rank."
        )
    return torch.where(nonzero, x, 0)


def _solve_by_svd(a: torch.Tensor, b: torch.Tensor, rcond: float) -> tuple[torch.Tensor, ...]:
    u, values, vh = torch.linalg.svd(a, full_matrices=False)
    kept = values > rcond * values[..., :1]
    inverses = torch.where(kept, values.reciprocal(), 0).unsqueeze(-1)
    return vh.mH @ (inverses * (u.mH @ b)), kept.sum(-1), values
