"""Functions of either JAX arrays or CPU tensors, for rules that are their own `host` function."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import torch
from jax import lax
from torch import Tensor

from torch_xlite.lowering import schemas
from torch_xlite.lowering.registry import lowers


def _either(for_arrays: Callable[..., Any], for_tensors: Callable[..., Any]) -> Callable[..., Any]:
    return lambda x, *rest: (for_tensors if isinstance(x, Tensor) else for_arrays)(x, *rest)


sigmoid = _either(jax.nn.sigmoid, torch.sigmoid)
tanh = _either(jnp.tanh, torch.tanh)
relu = _either(jax.nn.relu, torch.relu)
where = _either(jnp.where, torch.where)
zeros_like = _either(jnp.zeros_like, torch.zeros_like)
split = _either(jnp.split, torch.tensor_split)


def concatenate(parts: Any, dim: int) -> Any:
    return (torch.cat if isinstance(parts[0], Tensor) else jnp.concatenate)(parts, dim)


def scan(step: Callable[[Any, Any], Any], state: Any, sequences: Any, reverse: bool) -> Any:
    """As `lax.scan`."""
    leaves, structure = jax.tree.flatten(sequences)
    if not isinstance(leaves[0], Tensor):
        return lax.scan(step, state, sequences, reverse=reverse)
    order, results = -1 if reverse else 1, []
    for now in list(zip(*(leaf.unbind() for leaf in leaves)))[::order]:
        state, result = step(state, jax.tree.unflatten(structure, now))
        results.append(result)
    return state, jax.tree.map(lambda *steps: torch.stack(steps), *results[::order])


def _on_host(op: schemas.OpOverload, rule: Any, infer: Any) -> Callable[..., Any]:
    """The rule as a `host` function. It computes half types in float32."""

    def widened(x: Any) -> Any:
        return (
            x.float() if isinstance(x, Tensor) and x.is_floating_point() and x.itemsize < 4 else x
        )

    def as_inferred(like: Tensor | None, x: Tensor) -> Tensor | None:
        return None if like is None else x.to(like.dtype).contiguous()

    def host(*arguments: Any) -> Any:
        likes, structure = jax.tree.flatten(infer(op, *arguments), lambda x: x is None)
        results = jax.tree.leaves(rule(*jax.tree.map(widened, arguments)))
        return jax.tree.unflatten(structure, map(as_inferred, likes, results))

    return host


def lowers_both(op: Any, infer: Any, **options: Any) -> Callable[[Any], Any]:
    """As `lowers`, for a rule that is written in these functions."""
    return lambda rule: lowers(op, infer=infer, host=_on_host(op.default, rule, infer), **options)(
        rule
    )
