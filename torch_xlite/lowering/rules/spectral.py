"""Eigenvalues, singular values and the matrix exponential."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import require
from torch_xlite.lowering.matrices import each, identity_like
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import lowers

aten = torch.ops.aten


def _if_finite(factor: Callable[[Array], Any], a: Array) -> list[Array]:
    """The factors, or NaNs for a matrix that is not finite, on which LAPACK may never return."""
    finite = jnp.isfinite(a).all((-2, -1))
    return [
        jnp.where(jnp.expand_dims(finite, tuple(range(finite.ndim, x.ndim))), x, np.nan)
        for x in factor(jnp.where(each(finite), a, 0))
    ]


def _require_converged(a: Array, values: Array, message: str) -> None:
    """As in PyTorch, an infinite element gives NaNs, and a NaN element an error."""
    excused = jnp.isinf(a).any((-2, -1)) & ~jnp.isnan(a).any((-2, -1))
    require(excused | ~jnp.isnan(values).any(-1), message, torch.linalg.LinAlgError)


@lowers(aten._linalg_svd)
def svd(
    a: Array, full_matrices: bool, compute_uv: bool, *, driver: str | None
) -> tuple[Array | None, Array, Array | None]:
    u = vh = None
    if compute_uv:
        u, values, vh = _if_finite(lambda a: jnp.linalg.svd(a, full_matrices), a)
    else:
        (values,) = _if_finite(lambda a: [jnp.linalg.svdvals(a)], a)
    _require_converged(
        a,
        values,
        "linalg.svd: The algorithm failed to converge because the input matrix contained "
        "non-finite values.",
    )
    return u, values, vh


@lowers(aten._linalg_eigh)
def eigh(a: Array, triangle: str, compute_v: bool) -> tuple[Array, Array]:
    lower = triangle.upper() == "L"
    a = jnp.tril(a) if lower else jnp.triu(a)
    vectors, values = _if_finite(
        lambda a: lax.linalg.eigh(a, lower=lower, symmetrize_input=False), a
    )
    _require_converged(
        a,
        values,
        "linalg.eigh: The algorithm failed to converge because the input matrix is "
        "ill-conditioned or has too many repeated eigenvalues.",
    )
    return values, vectors


@lowers(aten.linalg_eig)
def eig(a: Array, vectors: bool = True) -> list[Array]:
    require(jnp.isfinite(a), "torch.linalg.eig: input tensor should not contain infs or NaNs.")
    sides: dict[str, Any] = {
        "compute_left_eigenvectors": False,
        "compute_right_eigenvectors": vectors,
    }
    return _if_finite(lambda a: lax.linalg.eig(a, **sides), a)


@lowers(aten._linalg_eigvals, aten.linalg_eigvals.out)
def eigvals(a: Array) -> Array:
    return eig(a, vectors=False)[0]


@lowers(aten.linalg_matrix_exp, promote=Promote.WIDEN)
def matrix_exp(a: Array) -> Array:
    """Sixteen terms of the series, on the matrix halved until they suffice, then squared back.

    JAX's `expm` gives NaN for a large norm, and on a batch evaluates every degree that it knows.
    """
    if a.shape[-1] == 1:
        return jnp.exp(a)
    reach = (float(jnp.finfo(a.dtype).eps) / 16 * math.factorial(16)) ** (1 / 16)
    norm = each(jnp.abs(a).sum(-2).max(-1))
    halvings = jnp.maximum(jnp.frexp(norm / reach)[1], 0)
    a = a * jnp.where(jnp.isfinite(norm), jnp.ldexp(jnp.ones_like(norm), -halvings), np.nan)

    square = a @ a
    powers, fourth = (identity_like(a), a, square, square @ a), square @ square

    def four_terms(first: int) -> Any:
        return sum(power * (1 / math.factorial(k)) for k, power in enumerate(powers, first))

    series = four_terms(12)
    for first in (8, 4, 0):
        series = four_terms(first) + fourth @ series
    return lax.fori_loop(0, halvings.max(), lambda i, x: jnp.where(i < halvings, x @ x, x), series)
