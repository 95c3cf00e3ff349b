"""Sparse tensors. They are PyTorch's own, and their indices and values are dense xlite tensors.

Many of PyTorch's sparse kernels only call ops on those components, and serve as they are. Those
that read memory themselves are written again in this package, or are refused.
"""

import functools
from typing import Any, NoReturn

import torch

from torch_xlite.lowering.sparse import elements, products  # noqa: F401  They register kernels.
from torch_xlite.lowering.sparse.kernels import kernels

Key = torch._C.DispatchKey

# Each stands for all forms of the op. Their kernels for the CPU and for CUDA are one function.
_SHARED = frozenset(
    """
    _coalesced _conj_physical _dimI _dimV _indices _nnz _sparse_broadcast_to
    _sparse_coo_tensor_with_dims _sparse_coo_tensor_with_dims_and_tensors _to_dense _to_sparse
    _to_sparse_bsc _to_sparse_bsr _to_sparse_csc _to_sparse_csr _values abs add angle any asin
    asinh atan atanh cat ccol_indices ceil clone col_indices conj_physical copy
    copy_sparse_to_sparse crow_indices deg2rad dense_dim div empty empty_like erf erfinv expm1
    fill floor floor_divide frac indices is_coalesced isinf isnan isneginf isposinf log1p mm mul
    mv nan_to_num narrow_copy native_norm neg norm normal permute pow rad2deg relu resize
    resize_as_sparse round row_indices select select_copy sgn sign signbit sin sinh sparse_dim
    sparse_resize sparse_resize_and_clear sqrt sub sum tan tanh threshold_backward trunc unsqueeze
    values view_as_complex view_as_real zero zeros
    """.split()  # noqa: SIM905
)
_MAKERS = (
    "_to_sparse",
    "_to_sparse.sparse_dim",
    *(f"_to_sparse_{x}" for x in ("csr", "csc", "bsr", "bsc")),
)

_library = torch.library.Library("aten", "IMPL")
_fallbacks = torch.library.Library("_", "IMPL")


def install() -> None:
    for kind in ("Sparse", "SparseCsr"):
        key, own = f"{kind}PrivateUse1", kernels[kind]
        _fallbacks.fallback(_refuse, key)
        names = torch._C._dispatch_get_registrations_for_dispatch_key(f"{kind}CPU")
        for name in {
            name.removeprefix("aten::") for name in names if name.startswith("aten::")
        } | own.keys():
            if name.partition(".")[0].removesuffix("_") in _SHARED:
                default: Any = functools.partial(_as_on_cpu, name, getattr(Key, f"{kind}CPU"))
            else:
                default = functools.partial(_refuse, f"aten.{name}")
            _library.impl(name, own.get(name, default), key)
    for name in _MAKERS:
        _library.impl(name, functools.partial(_as_on_cpu, name, Key.CPU), "PrivateUse1")
    for key in ("", "Autograd"):
        for name, function in kernels[key].items():
            _library.impl(name, function, f"{key}PrivateUse1")


@functools.cache
def _op(name: str) -> Any:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


def _as_on_cpu(name: str, key: Any, /, *args: Any, **kwargs: Any) -> Any:
    return _op(name)._op_dk(key, *args, **kwargs)


def _refuse(op: Any, /, *_: Any, **__: Any) -> NoReturn:
    raise NotImplementedError(
        f"xlite does not support {op} on sparse tensors. Use `to_dense()`, or call it on the CPU."
    )
