"""What the linear algebra rules share. A matrix is an array's last two axes."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.registry import decomposes, lowers
from torch_xlite.lowering.schemas import OpOverload

aten = torch.ops.aten


def adjoint_of(a: Array) -> Array:
    return a.mT.conj()


def diagonal(a: Array) -> Array:
    return jnp.diagonal(a, axis1=-2, axis2=-1)


def identity_like(a: Array) -> Array:
    return jnp.broadcast_to(jnp.eye(a.shape[-2], a.shape[-1], dtype=a.dtype), a.shape)


def each(x: Array) -> Array:
    """One value for each matrix, shaped to broadcast over its elements."""
    return x[..., None, None]


def first_zero(x: Array) -> Array:
    """LAPACK's `info`: the place, from 1, of the first zero along the last axis, or else 0."""
    count = x.shape[-1]
    places = jnp.where(x == 0, jnp.arange(1, count + 1, dtype=np.int32), count + 1)
    return places.min(-1, initial=count + 1) % (count + 1)


def broadcast_batches(*matrices: Array) -> list[Array]:
    batch = jnp.broadcast_shapes(*(a.shape[:-2] for a in matrices))
    return [jnp.broadcast_to(a, batch + a.shape[-2:]) for a in matrices]


def solve_triangle(a: Array, b: Array, *, lower: bool, adjoint: bool = False, **how: bool) -> Array:
    """Solve `a x = b`, reading one triangle of `a`. The batches broadcast."""
    options = {"left_side": True, "transpose_a": adjoint, "conjugate_a": adjoint, **how}
    return lax.linalg.triangular_solve(*broadcast_batches(a, b), lower=lower, **options)


def take_rows(a: Array, rows: Array) -> Array:
    a, rows = broadcast_batches(a, rows[..., None])
    return jnp.take_along_axis(a, rows, -2, mode="clip")


def is_vector_rhs(a: Any, b: Any) -> bool:
    """Whether PyTorch takes the right-hand side `b` for a batch of vectors."""
    return b.ndim == 1 or tuple(b.shape) == tuple(a.shape[:-1])


def raise_on(info: torch.Tensor, name: str) -> None:
    """Raise PyTorch's error for a nonzero `info`, in the words of the function of that name.

    As on CUDA this waits for the device, so that `try` around the call catches the error.
    """
    aten._linalg_check_errors(info, name, is_matrix=info.ndim == 0)


def lowers_with_info(
    op: OpOverload, name: str, when: Callable[..., bool] = lambda *_: True
) -> Callable[[Any], Any]:
    """As `lowers`, for an op whose last result is `info`, on which `check_errors` raises."""

    @decomposes(op)
    def checked(*args: Any, check_errors: bool, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        results = op(*args, **kwargs)
        raise_on(results[-1], name)
        return results

    return lowers(op, when=lambda *args, check_errors, **_: not check_errors and when(*args))
