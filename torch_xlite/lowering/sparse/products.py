"""Matrix products in which a factor is sparse."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xlite.lowering.sparse.elements import compress, sparse_mask
from torch_xlite.lowering.sparse.kernels import coo, is_dense, kernel, laid_out_as, make, matches


def _product(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim != 2 or b.ndim != 2 or a.shape[1] != b.shape[0]:
        raise RuntimeError(
            f"mat1 and mat2 shapes cannot be multiplied ({list(a.shape)} and {list(b.shape)})"
        )
    if any(not is_dense(x) and x.dense_dim() for x in (a, b)):
        raise RuntimeError("matrices expected, got a sparse tensor with a dense dimension")
    if a.dtype != b.dtype:
        raise RuntimeError(
            f"mat1 and mat2 must have the same dtype, but got {a.dtype} and {b.dtype}"
        )
    if is_dense(a):
        return a @ b if is_dense(b) else _product(b.t(), a.t()).t().contiguous()
    if not is_dense(b):
        return laid_out_as(a, sparse_product(coo(a), coo(b)))
    if a.layout == torch.sparse_csr and a.is_floating_point() and b.numel():
        return _weighted_rows(b, a.crow_indices(), a.col_indices(), a.values())
    entries = coo(a)
    (rows, columns), values = entries._indices(), entries._values()
    if not (a.is_floating_point() and b.numel()):
        return b.new_zeros(len(a), b.shape[1]).index_add_(0, rows, values[:, None] * b[columns])
    if not (a.is_sparse and a.is_coalesced()):
        rows, order = rows.sort(stable=True)
        columns, values = columns[order], values[order]
    starts = compress(rows, len(a))
    torch._assert_async(starts[-1] - starts[0] == len(rows), "index out of row bound")
    return _weighted_rows(b, starts, columns, values)


def _weighted_rows(b: Tensor, starts: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """It keeps no row for each entry."""
    options: Any = {
        "mode": "sum",
        "per_sample_weights": values.contiguous(),
        "include_last_offset": True,
    }
    return F.embedding_bag(columns, b.contiguous(), starts, **options)


@kernel("_sparse_sparse_matmul", keys=["Sparse"])
def sparse_product(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[1] != b.shape[0]:
        return _product(a, b)  # For its error.
    right, left = matches(b._indices()[0], a._indices()[1])
    indices = torch.stack([a._indices()[0, left], b._indices()[1, right]])
    return make(indices, a._values()[left] * b._values()[right], (len(a), b.shape[1])).coalesce()


def _plus(bias: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    product = product if alpha == 1 else product * alpha
    if is_dense(bias):
        bias, product = bias.expand(product.shape), product.to_dense()
    return product if beta == 0 else bias * beta + product


@kernel("addmm", "addmm_", "addmm.out")
def addmm(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _plus(bias, _product(a, b), beta, alpha)


@kernel("addmv", "addmv_", "addmv.out", keys=["SparseCsr"])
def addmv(bias: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    return _plus(bias, _product(a, b[:, None])[:, 0], beta, alpha)


@kernel("bmm", "bmm.out", keys=["Sparse"])
def bmm(a: Tensor, b: Tensor) -> Tensor:
    """The matrices along a diagonal make one."""
    if not (a.is_sparse and is_dense(b) and a.ndim == b.ndim == 3 and a.shape[::2] == b.shape[:2]):
        raise RuntimeError("bmm takes a sparse and a dense batch of matrices whose sizes fit")
    (count, height, width), (batch, rows, columns) = a.shape, a._indices()
    indices = torch.stack([batch * height + rows, batch * width + columns])
    diagonal = make(indices, a._values(), (count * height, count * width), a.is_coalesced())
    return _product(diagonal, b.flatten(0, 1)).view(count, height, b.shape[2])


@kernel("sparse_sampled_addmm", "sparse_sampled_addmm.out", keys=["SparseCsr"])
def sampled_addmm(x: Tensor, a: Tensor, b: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    if x.ndim != 2 or a.ndim != 2 or x.shape != (len(a), b.shape[-1]) or a.shape[1] != len(b):
        raise NotImplementedError("xlite's sampled_addmm takes three matrices whose sizes fit")
    rows, columns = indices = coo(x)._indices()
    values = _plus(x.values(), (a[rows] * b.t()[columns]).sum(1), beta, alpha)
    return sparse_mask(make(indices, values, x.shape, True), x)


@kernel("_sparse_mm.reduce", keys=["Autograd"])
def reduced_product(a: Tensor, b: Tensor, reduce: str) -> Tensor:
    """In ops that autograd follows."""
    if a.layout != torch.sparse_csr or not is_dense(b) or a.shape[1] != len(b):
        raise RuntimeError("sparse.mm with `reduce` takes a CSR and a dense matrix whose sizes fit")
    rows, columns = coo(a.detach())._indices()
    terms = a.values()[:, None] * b[columns]
    how = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return b.new_zeros(len(a), b.shape[1]).scatter_reduce(
        0, rows[:, None].expand_as(terms), terms, how, include_self=False
    )
