"""Coalescing, converting, elementwise ops and sums."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_xlite.lowering.sparse.kernels import (
    ANY,
    BLOCKED,
    DENSE,
    assign,
    blocks_of,
    coo,
    in_layout,
    is_dense,
    kernel,
    kernels,
    laid_out_as,
    make,
    matches,
    positions,
)


@kernel("_coalesce", keys=["Sparse"])
def coalesce(x: Tensor) -> Tensor:
    if x._nnz() < 2:
        return x.clone()._coalesced_(True)
    places, targets = positions(x).unique(return_inverse=True)
    indices = (
        x._indices().new_empty(x.sparse_dim(), len(places)).index_copy_(1, targets, x._indices())
    )
    values = x._values().new_zeros(len(places), *x._values().shape[1:])
    return make(indices, values.index_add_(0, targets, x._values()), x.shape, True)


@kernel("_convert_indices_from_coo_to_csr", "_convert_indices_from_coo_to_csr.out", keys=DENSE)
def compress(rows: Tensor, size: int, *, out_int32: bool = False) -> Tensor:
    starts = torch.arange(size + 1, dtype=rows.dtype, device=rows.device)
    return torch.searchsorted(rows.contiguous(), starts, out_int32=out_int32)


@kernel("_convert_indices_from_csr_to_coo", "_convert_indices_from_csr_to_coo.out", keys=DENSE)
def expand(
    starts: Tensor, columns: Tensor, *, out_int32: bool = False, transpose: bool = False
) -> Tensor:
    shape = columns.shape
    *batch, entries = (
        x.reshape(-1)
        for x in torch.meshgrid(
            [torch.arange(n, device=starts.device) for n in shape], indexing="ij"
        )
    )
    rows = (
        torch.searchsorted(
            starts.contiguous(), entries.view(shape).to(starts.dtype).contiguous(), right=True
        )
        - 1
    )
    pair = rows.view(-1), columns.reshape(-1).long()
    return torch.stack([*batch, *pair[:: -1 if transpose else 1]]).to(
        torch.int32 if out_int32 else torch.int64
    )


@kernel("_to_sparse", keys=["SparseCsr"])
def convert(
    x: Tensor, *, layout: Any = None, blocksize: Any = None, dense_dim: int | None = None
) -> Tensor:
    """Between the compressed layouts, PyTorch's own needs a kernel of the device's."""
    if layout in (None, torch.sparse_coo, x.layout):
        options = {"layout": layout, "blocksize": blocksize, "dense_dim": dense_dim}
        return torch.ops.aten._to_sparse.default._op_dk(
            torch._C.DispatchKey.SparseCsrCPU, x, **options
        )
    return in_layout(x, layout, blocksize or (blocks_of(x) if layout in BLOCKED else None))


def _converter(layout: torch.layout) -> Callable[..., Tensor]:
    def converted(x: Tensor, *rest: Any) -> Tensor:
        return convert(x, layout=layout, blocksize=rest[0] if layout in BLOCKED else None)

    return converted


for _name in ("csr", "csc", "bsr", "bsc"):
    kernel(f"_to_sparse_{_name}", keys=["SparseCsr"])(_converter(getattr(torch, f"sparse_{_name}")))


@kernel("_validate_compressed_sparse_indices", keys=DENSE)
def validate(is_row: bool, starts: Tensor, others: Tensor, *sizes: int) -> None:
    torch._validate_compressed_sparse_indices(is_row, starts.cpu(), others.cpu(), *sizes)


@kernel("add.Tensor", "add.out")
def add(x: Any, y: Any, *, alpha: Any = 1) -> Tensor:
    if not torch.is_tensor(y) or (x.is_sparse and is_dense(y)):
        raise RuntimeError("add(sparse, dense) is not supported. Use add(dense, sparse) instead.")
    if is_dense(x) or is_dense(y):
        dense, sparse = (x, y) if is_dense(x) else (y * alpha, x)
        total = dense.to(torch.result_type(x, y), copy=True)
        return add_(total, sparse, alpha=alpha if is_dense(x) else 1)
    _check_shapes(x, y)
    a, b = coo(x), coo(y * alpha if alpha != 1 else y)
    if a._nnz() and b._nnz() and a.sparse_dim() != b.sparse_dim():
        raise RuntimeError("add: expected 'self' and 'other' to have same density")
    dtype, parts = torch.result_type(x, y), [each for each in (a, b) if each._nnz()] or [a]
    values = torch.cat([each._values().to(dtype) for each in parts])
    total = make(torch.cat([each._indices() for each in parts], 1), values, x.shape)
    return laid_out_as(x, total.coalesce() if a.is_coalesced() and b.is_coalesced() else total)


def add_(x: Tensor, y: Any, *, alpha: Any = 1) -> Tensor:
    """Into a dense tensor, it touches only the places of the entries."""
    if not is_dense(x):
        return assign(x, add(x, y, alpha=alpha))
    _check_shapes(x, y)
    if not torch.can_cast(y.dtype, x.dtype):
        raise RuntimeError(
            f"Can't convert result type {y.dtype} to output {x.dtype} in add operation"
        )
    y = coo(y)
    values = (y._values() if alpha == 1 else y._values() * alpha).to(x.dtype)
    if y.sparse_dim() == 0:
        return x.add_(values.sum(0, dtype=x.dtype))
    if y.sparse_dim() == 1:
        return x.index_add_(0, y._indices()[0], values)
    return x.index_put_(tuple(y._indices()), values, accumulate=True)


for _key in ANY:
    kernels[_key]["add_.Tensor"] = add_


def _check_shapes(x: Tensor, y: Tensor) -> None:
    if x.shape != y.shape:
        raise RuntimeError(
            f"expected sizes of 'self' and 'other' to match, but {list(x.shape)} != {list(y.shape)}"
        )


def _at(x: Tensor, mask: Tensor) -> Tensor:
    """What `x` holds at each entry of a COO tensor."""
    if is_dense(x):
        x = x.expand(mask.shape)
        return x[tuple(mask._indices())] if mask.sparse_dim() else x.expand(mask._nnz(), *x.shape)
    x = coo(x)
    if x.shape != mask.shape or x.sparse_dim() != mask.sparse_dim():
        return _at(x.to_dense(), mask)
    ours, theirs = matches(positions(x), positions(mask))
    return x._values().new_zeros(mask._values().shape).index_add_(0, theirs, x._values()[ours])


def _with_values(x: Tensor, values: Tensor) -> Tensor:
    """The same entries, in any layout. The values are in the order of those of `coo(x)`."""
    if x.is_sparse:
        return make(x._indices().clone(), values, x.shape, x.is_coalesced())
    if x.layout != torch.sparse_csr:
        return laid_out_as(x, _with_values(coo(x), values))
    parts = x.crow_indices().clone(), x.col_indices().clone(), values.reshape(x.values().shape)
    return torch.sparse_csr_tensor(*parts, x.shape, check_invariants=False)


@kernel("mul.Tensor", "mul_.Tensor", "mul.out")
def mul(x: Any, y: Any) -> Tensor:
    x, y = (y, x) if not torch.is_tensor(x) or is_dense(x) else (x, y)
    if not torch.is_tensor(y) or (is_dense(y) and y.ndim == 0):
        return _with_values(x, coo(x)._values() * y)
    if (shape := torch.broadcast_shapes(x.shape, y.shape)) != x.shape:
        x = laid_out_as(x, torch._sparse_broadcast_to(coo(x), shape))
    if is_dense(y):
        entries = coo(x)
        return _with_values(x, entries._values() * _at(y, entries))
    _check_shapes(x, y)
    a, b = coo(x).coalesce(), coo(y).coalesce()
    ours, theirs = matches(positions(b), positions(a))
    return laid_out_as(
        x, make(a._indices()[:, theirs], a._values()[theirs] * b._values()[ours], shape, True)
    )


@kernel("sparse_mask")
def sparse_mask(x: Tensor, mask: Tensor) -> Tensor:
    _check_shapes(x, mask)
    return _with_values(mask, _at(x, coo(mask)))


@kernel("_sparse_mask_projection", keys=["Sparse"])
def project(x: Tensor, mask: Tensor, accumulate_matches: bool = False) -> Tensor:
    """The entries of `x`, with its values where the mask has an entry too, and zeros elsewhere."""
    uses = _at(_with_values(mask, torch.ones_like(mask._values(), dtype=torch.int64)), x)
    return _with_values(x, x._values() * (uses if accumulate_matches else uses > 0))


@kernel("_sparse_sum_backward", keys=["Sparse"])
def sum_backward(grad: Tensor, x: Tensor, dims: Sequence[int]) -> Tensor:
    summed = {dim % max(x.ndim, 1) for dim in dims}
    shape = [1 if dim in summed else size for dim, size in enumerate(x.shape)]
    return sparse_mask(grad.to_dense().reshape(shape).expand(x.shape), x.coalesce())


def _collapsed(x: Tensor, dims: Sequence[int], keepdim: bool, dtype: Any) -> Tensor:
    """The entries of a compressed matrix, each at the place that a reduction gives it to."""
    if not keepdim or x.ndim != 2:
        raise RuntimeError(
            "reduction operations on CSR tensors need keepdim=True, and two dimensions"
        )
    entries, reduced = coo(x), {dim % 2 for dim in dims or (0, 1)}
    indices = torch.stack(
        [index * (dim not in reduced) for dim, index in enumerate(entries._indices())]
    )
    values = entries._values().to(dtype or entries._values()[:0].sum().dtype)
    return make(indices, values, [1 if dim in reduced else n for dim, n in enumerate(x.shape)])


@kernel("_sparse_csr_sum.dim_dtype", keys=["SparseCsr"])
def compressed_sum(
    x: Tensor, dims: Sequence[int], keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return laid_out_as(x, _collapsed(x, dims, keepdim, dtype).coalesce())


@kernel("_sparse_csr_prod.dim_dtype", keys=["SparseCsr"])
def compressed_product(
    x: Tensor, dims: Sequence[int], keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """Of the stored entries alone."""
    entries = _collapsed(x, dims, keepdim, dtype)
    result = entries.coalesce().clone()
    places = torch.searchsorted(positions(result), positions(entries))
    result._values().fill_(1).scatter_reduce_(0, places, entries._values(), "prod")
    return laid_out_as(x, result)


@kernel("index_select", keys=["Sparse"])
def index_select(x: Tensor, dim: int, index: Tensor) -> Tensor:
    size, dim = x.size(dim), dim % x.ndim
    shape = [len(index) if each == dim else n for each, n in enumerate(x.shape)]
    if dim >= x.sparse_dim():
        values = x._values().index_select(dim - x.sparse_dim() + 1, index)
        return make(x._indices().clone(), values, shape, x.is_coalesced())
    if ((index < -size) | (index >= size)).any():
        raise IndexError(
            f"index_select(): an index is out of range for dimension {dim} of {x.shape}"
        )
    ours, theirs = matches(x._indices()[dim], index % max(size, 1))
    indices = x._indices()[:, ours]
    indices[dim] = theirs
    return make(indices, x._values()[ours], shape)
