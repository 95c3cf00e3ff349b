"""Values for a rule's `infer` option: ways to find its results' layouts without doing its work."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xlite.lowering.schemas import OpOverload


def by_meta(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Ask the Meta kernel, which misses errors and does not always know the CPU's strides."""

    def to_meta(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    return op(*args, **kwargs)


def by_two_samples(*batched: int) -> Callable[..., Any]:
    """For an op that does the same to each sample of the arguments at these positions.

    Its first result must be batched too. Two samples get the kernel, and so the memory format,
    that all would get.
    """

    def infer(op: OpOverload, *args: Any) -> Any:
        sizes = {args[i].shape[:1] for i in batched}
        if len(sizes) > 1 or sizes.pop() <= (2,):
            return op(*args)
        try:
            few = op(*(x[:2] if i in batched else x for i, x in enumerate(args)))
        except RuntimeError:
            return op(*args)  # For a message with the true sizes.
        first, *rest = few if isinstance(few, tuple) else (few,)
        if first is not None:
            shape = (len(args[batched[0]]), *first.shape[1:])
            first = torch.empty_strided(shape, first.stride(), dtype=first.dtype, device="meta")
        return (first, *rest) if rest else first

    return infer
