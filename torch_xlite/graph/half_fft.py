"""Fourier transforms of float16, which PyTorch's composites allow only on a list of devices.

They are differentiated through their parts, so they have to be replaced above autograd.
"""

import functools
import itertools
from typing import Any

import torch

from torch_xlite.graph.cuda_dtypes import call_wider
from torch_xlite.ir.calls import resize_like
from torch_xlite.lowering.schemas import OpOverload

_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for kind, dims in itertools.product(_KINDS, ("", "2", "n")):
        forms = getattr(torch.ops.aten, f"fft_{kind}{dims}")
        for op in (forms.default, forms.out):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference_mode skips the first.
                _library.impl(op, functools.partial(_transform, op), key)


def _transform(op: OpOverload, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    if x.dtype != torch.float16:
        return op._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, x, *args, **kwargs)
    result = call_wider(op.overloadpacket.default, x.dtype, x, *args)
    if (out := kwargs.get("out")) is None:
        return result
    if out.is_complex() != result.is_complex() or not torch.can_cast(result.dtype, out.dtype):
        raise RuntimeError(f"{op} cannot write a result of {result.dtype} to {out.dtype}")
    if out.shape != result.shape:
        resize_like(out, result)
    return out.copy_(result)
