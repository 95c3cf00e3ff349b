"""Values for a rule's `infer` option: ways to find its results' layouts without doing its work."""

import contextlib
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xlite.lowering.schemas import OpOverload

# Up to this many elements, even a matrix product takes less time than a compile.
SMALL = 1 << 21


def by_meta(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """Ask the Meta kernel, which misses errors and does not always know the CPU's strides."""

    def to_meta(x: torch.Tensor) -> torch.Tensor:
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")

    args, kwargs = pytree.tree_map_only(torch.Tensor, to_meta, (args, kwargs))
    return op(*args, **kwargs)


def by_meta_if_large(op: OpOverload, *args: Any, **kwargs: Any) -> Any:
    """For a product, whose checks ask only which of the operands' sizes are 0, 1 or equal.

    The Meta kernel misses errors, so the CPU's checks a miniature of the call. Anything doubtful
    goes to the CPU kernel in full, which raises with the true sizes before it starts to work.
    """
    tensors = [x for x in args if isinstance(x, torch.Tensor)]
    sizes = sorted({0, 1, *(size for x in tensors for size in x.shape)})

    def miniature(x: torch.Tensor) -> torch.Tensor:
        return x.new_zeros([sizes.index(size) for size in x.shape])

    if sum(x.numel() for x in tensors) > SMALL:
        with contextlib.suppress(RuntimeError, IndexError, ValueError, AssertionError):
            op(*pytree.tree_map_only(torch.Tensor, miniature, args), **kwargs)
            return by_meta(op, *args, **kwargs)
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
