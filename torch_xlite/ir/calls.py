"""The tensors among a call's arguments, and where its results go."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xlite.ir import trees
from torch_xlite.lowering import schemas
from torch_xlite.lowering.schemas import OpOverload


def tensors(tree: Any) -> list[torch.Tensor]:
    return trees.leaves(tree, torch.Tensor)


def map_tensors(function: Callable[[torch.Tensor], Any], tree: Any) -> Any:
    return trees.map_only(torch.Tensor, function, tree)


def on_device(tensor: torch.Tensor) -> bool:
    return tensor.device.type == "xlite"


@functools.lru_cache(maxsize=4096)
def targets(op: OpOverload) -> tuple[int | None, ...]:
    """Where each result goes: into the argument of that index, or into a new tensor.

    The results are the schema's returns, then the other arguments that the op writes.
    """
    arguments = op._schema.arguments
    written = [i for i, argument in enumerate(arguments) if schemas.is_written(op, argument)]
    by_alias = {frozenset(info.before_set): i for i in written if (info := arguments[i].alias_info)}
    returned = [
        by_alias.get(frozenset(result.alias_info.before_set)) if result.alias_info else None
        for result in op._schema.returns
    ]
    return (*returned, *(i for i in written if i not in returned))


def deliver(op: OpOverload, arguments: tuple[Any, ...], results: tuple[Any, ...]) -> list[Any]:
    """Copy results into the arguments that the op writes, and give the op's returns."""
    returns = list(results)
    for index, (target, result) in enumerate(zip(targets(op), results)):
        if target is not None:
            returns[index] = arguments[target]
            for tensor, value in zip(tensors(arguments[target]), tensors(result)):
                if tensor.shape != value.shape:
                    resize_like(tensor, value)
                tensor.copy_(value)
    return returns


def dense(tensor: torch.Tensor) -> torch.Tensor:
    """A meta tensor of the same layout, unless that has gaps or overlaps."""
    like = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")
    if like.numel() == 0 or like.untyped_storage().nbytes() == like.nbytes:
        return like
    return torch.empty_like(like)


def resize_like(tensor: torch.Tensor, like: torch.Tensor) -> None:
    tensor.resize_(like.shape).as_strided_(like.shape, dense(like).stride())
