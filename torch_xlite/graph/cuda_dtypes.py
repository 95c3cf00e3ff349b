"""Dtypes for which CUDA has a kernel and the CPU has none.

Libraries take every accelerator to have CUDA's kernels. Such a call is made in a wider dtype, and
its results are cast back, so the probe and the first tier see only calls that the CPU can run.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xlite.graph.call import Call
from torch_xlite.ir import trees
from torch_xlite.lowering import schemas

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

# The ops by name, as OpInfo's `dtypesIfCUDA` has them, with those that their gradients need.
_LACKING = {
    (torch.bool,): "abs trace",
    _INTEGERS: "histc",
    (torch.float16,): "_fft_r2c rrelu_with_noise",
    (torch.float16, torch.bfloat16): """avg_pool3d avg_pool3d_backward
        multi_margin_loss multi_margin_loss_backward
        multilabel_margin_loss_forward multilabel_margin_loss_backward
        _upsample_bilinear2d_aa _upsample_bilinear2d_aa_backward
        _upsample_bicubic2d_aa _upsample_bicubic2d_aa_backward""",
    (torch.complex32,): """acos acosh angle asin asinh atan atanh cos cosh cumprod div exp flip lerp
        log logaddexp pow prod reciprocal rsqrt sigmoid sigmoid_backward sin sinh sqrt sum tan tanh
        tanh_backward trace _fft_c2c _fft_c2r""",
    (torch.complex32, torch.complex64, torch.complex128): "nansum",
}

# These refuse a dtype with a plain RuntimeError. The others have then passed all their checks.
_REFUSE_EARLY = ("_fft_c2c", "_fft_c2r", "_fft_r2c", "nansum")

_HALVES = {torch.float16: torch.float32, torch.complex32: torch.complex64}
_WIDER = {
    torch.bool: {torch.bool: torch.uint8},
    **{dtype: {dtype: torch.float64} for dtype in _INTEGERS},
    torch.bfloat16: {torch.bfloat16: torch.float32},
    torch.float16: _HALVES,
    torch.complex32: _HALVES,
}


def find_substitute(call: Call, refusal: Exception) -> Callable[..., Any] | None:
    """What serves for the op's functional form, if the CPU refused only for such a dtype."""
    form = schemas.functional(call.op)
    name = form._schema.name.removeprefix("aten::")
    if not (isinstance(refusal, NotImplementedError) or name in _REFUSE_EARLY):
        return None
    if not (found := lacked_dtypes(call.op, call.arguments)):
        return None
    if name == "nansum":  # No wider dtype would do.
        return lambda x, *args, **kwargs: x.masked_fill(x.isnan(), 0).sum(*args, **kwargs)
    return functools.partial(call_wider, form, min(found, key=str))


def lacked_dtypes(op: schemas.OpOverload, arguments: tuple[Any, ...]) -> set[torch.dtype]:
    """Those of the call for which only CUDA has this op."""
    name = schemas.functional(op)._schema.name.removeprefix("aten::")
    lacking = {d for dtypes, names in _LACKING.items() if name in names.split() for d in dtypes}
    return lacking & _dtypes_in(arguments)


def call_wider(op: schemas.OpOverload, lacking: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """Call the op with a wider dtype in place of this one, and cast back what it gives."""
    wider = _WIDER[lacking]
    wide_args, wide_kwargs = _cast((args, kwargs), wider)
    results = op(*wide_args, **wide_kwargs)
    for declared, tensor, wide in zip(op._schema.arguments, args, wide_args):
        if declared.is_write and wide is not tensor:
            tensor.copy_(wide)
    return _cast(results, {wide: narrow for narrow, wide in wider.items()})


def _cast(tree: Any, dtypes: dict[torch.dtype, torch.dtype]) -> Any:
    def cast(leaf: Any) -> Any:
        if isinstance(leaf, torch.Tensor):
            return leaf.to(cast(leaf.dtype))
        return dtypes.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf

    return pytree.tree_map(cast, tree)


def _dtypes_in(arguments: tuple[Any, ...]) -> set[torch.dtype]:
    found: set[Any] = {
        torch.complex128 if isinstance(leaf, complex) else getattr(leaf, "dtype", leaf)
        for leaf in trees.leaves(arguments, torch.Tensor | torch.dtype | complex)
    }
    if torch.float16 in found and any(dtype.is_complex for dtype in found):
        found.add(torch.complex32)  # What a complex number promotes float16 to.
    return found
