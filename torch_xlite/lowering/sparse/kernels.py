"""The table of our own sparse kernels, and what they share. They all compute in the COO layout."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

kernels: dict[str, dict[str, Callable[..., Any]]] = defaultdict(dict)
"""By the start of the dispatch key, and the op's name."""

ANY = ("Sparse", "SparseCsr")
DENSE = ("",)
BLOCKED = (torch.sparse_bsr, torch.sparse_bsc)


def kernel(*names: str, keys: Sequence[str] = ANY) -> Callable[[Any], Any]:
    """Register a function for these ops. It also serves their `out=` and in-place forms."""

    def register(function: Any) -> Any:
        def into_out(*args: Any, out: Tensor, **kwargs: Any) -> Tensor:
            return assign(out, function(*args, **kwargs))

        def in_place(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return assign(x, function(x, *args, **kwargs))

        for name in names:
            form = (
                into_out
                if name.endswith("out")
                else in_place
                if name.partition(".")[0].endswith("_")
                else function
            )
            for key in keys:
                kernels[key][name] = form
        return function

    return register


def assign(out: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"Can't convert result type {result.dtype} to output {out.dtype}")
    if is_dense(out) != is_dense(result):
        raise RuntimeError(f"A result of layout {result.layout} cannot go into one of {out.layout}")
    if is_dense(out):
        return out.resize_(result.shape).copy_(result)
    result = laid_out_as(out, result.to(out.dtype))
    if out.is_sparse:
        out.sparse_resize_and_clear_(result.shape, result.sparse_dim(), result.dense_dim())
    return out.resize_as_sparse_(result).copy_(result)


def is_dense(x: Tensor) -> bool:
    return x.layout == torch.strided


def coo(x: Tensor) -> Tensor:
    return x if x.is_sparse else x.to_sparse_coo()


def laid_out_as(like: Tensor, x: Tensor) -> Tensor:
    return x if x.layout == like.layout else in_layout(x, like.layout, blocks_of(like))


def blocks_of(x: Tensor) -> Sequence[int] | None:
    first = x.ndim - x.dense_dim() - 1
    return x.values().shape[first : first + 2] if x.layout in BLOCKED else None


def in_layout(x: Tensor, layout: torch.layout, blocks: Sequence[int] | None) -> Tensor:
    """PyTorch makes blocks and batches of compressed matrices only from a dense tensor."""
    if layout == torch.sparse_coo or (blocks is None and x.ndim - x.dense_dim() == 2):
        return coo(x).to_sparse(layout=layout)
    size = None if blocks is None else tuple(blocks)
    return x.to_dense().to_sparse(layout=layout, blocksize=size, dense_dim=x.dense_dim())


def make(indices: Tensor, values: Tensor, shape: Sequence[int], coalesced: bool = False) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), check_invariants=False, is_coalesced=coalesced
    )


def positions(x: Tensor) -> Tensor:
    """The row-major place of each entry among the sparse dimensions."""
    places = x._indices().new_zeros(x._nnz())
    for index, size in zip(x._indices(), x.shape):
        places = places * size + index
    return places


def matches(keys: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Every pair of a place in `keys` and a place in `wanted` that hold the same number."""
    ordered, order = keys.sort(stable=True)
    first, end = (
        torch.searchsorted(ordered, wanted.contiguous(), right=side) for side in (False, True)
    )
    theirs = torch.repeat_interleave(end - first)
    shift = end - (end - first).cumsum(0)
    return order[torch.arange(len(theirs), device=keys.device) + shift[theirs]], theirs
