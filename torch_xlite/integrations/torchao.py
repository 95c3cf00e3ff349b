"""torchao's integer weights go to kernels that read them as they are.

torchao's own products would make a float copy of a weight at every call. Its tensor classes take
other implementations, but not for one device alone, so ours hand on the calls that they decline.
"""

import functools
import math
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from torch_xlite.integrations.imports import after_import, replace
from torch_xlite.ir.calls import on_device
from torch_xlite.lowering.rules.quantized import FEW_ROWS, INT4_GROUPS, STEP

_MODULE = "torchao.quantization"
_NARROW = [getattr(torch, f"int{bits}") for bits in range(1, 5)]
_SMALLEST_STEP = torch.finfo(torch.float32).eps


def install() -> None:
    after_import(_MODULE, _extend)


def _extend() -> None:
    for name, product in (("Int8Tensor", _int8), ("IntxUnpackedToInt8Tensor", _intx)):
        kind = getattr(sys.modules[_MODULE], name)
        original = kind._TORCH_FN_TABLE[kind][F.linear]
        kind.implements_torch_function(F.linear)(functools.partial(_linear, product, original))
    replace(sys.modules["torchao.kernel.intmm"], "safe_int_mm", _int_mm)


def _int_mm(original: Any, a: Tensor, b: Tensor) -> Tensor:
    """torchao's would print `a`, to see whether that is fake, and copy `b` as int32."""
    return torch._int_mm(a, b) if on_device(a) else original(a, b)


def _linear(product: Callable[..., Tensor | None], original: Any, *call: Any) -> Tensor:
    _, _, args, kwargs = call
    given: list[Any] = [*args, None, None, None]
    x, weight, bias = given[:3]
    plain = not kwargs and type(x) is Tensor and on_device(x) and x.numel() > 0
    if not plain or (x.requires_grad and torch.is_grad_enabled()):
        return original(*call)
    with torch._C.DisableTorchFunctionSubclass():  # Or each of its attributes would come back here.
        data = weight.qdata
        fits = data.ndim == 2 and x.shape[-1:] == data.shape[1:] and x.dtype == weight.dtype
        y = (
            product(x.reshape(-1, x.shape[-1]), weight)
            if fits and data.shape[1] % STEP == 0
            else None
        )
    if y is None:
        return original(*call)
    y = y.view(*x.shape[:-1], -1)
    return y if bias is None else y.add_(bias)


def _int8(rows: Tensor, weight: Any) -> Tensor | None:
    data, scale, activations = weight.qdata, weight.scale, weight.act_quant_kwargs
    if weight.act_pre_scale is not None:
        return None
    if weight.block_size[1] < data.shape[1]:
        return None if activations else _in_groups(rows, weight)
    if activations and not _is_by_row(rows, weight):
        return None  # It calls `safe_int_mm`.
    scales = scale.to(rows.dtype).view(-1).expand(len(data)).contiguous()
    if not activations:
        return torch._weight_int8pack_mm(rows.contiguous(), data.contiguous(), scales)
    largest = torch.linalg.vector_norm(rows, math.inf, 1, keepdim=True)
    steps = (largest / 127.5).float().clamp_(min=_SMALLEST_STEP)
    levels = (rows * steps.reciprocal()).round_().clamp_(-128, 127).to(rows.dtype)
    return torch._weight_int8pack_mm(levels.contiguous(), data.contiguous(), scales).mul_(steps)


def _is_by_row(rows: Tensor, weight: Any) -> bool:
    """Whether a few rows are quantized as by default. bfloat16 holds each of their levels."""
    options = weight.act_quant_kwargs
    default = options == type(options)(sys.modules[_MODULE].PerRow())
    few = len(rows) <= FEW_ROWS and rows.dtype == torch.bfloat16
    return few and default and weight.act_quant_scale is None


def _intx(rows: Tensor, weight: Any) -> Tensor | None:
    if weight.activation_quantization is not None:
        return None
    fits = weight.target_dtype in _NARROW and weight.block_size[1] in INT4_GROUPS
    packs = fits and rows.dtype == torch.bfloat16 and len(weight.qdata) % STEP == 0
    return _in_groups(rows, weight, packs)


def _in_groups(rows: Tensor, weight: Any, packs: bool = False) -> Tensor | None:
    """With more rows, the copy costs little beside the product."""
    data, scale, zero = weight.qdata, weight.scale, weight.zero_point
    many = len(rows) > FEW_ROWS and not packs
    if many or weight.block_size[0] != 1 or weight.block_size[1] == 1 or scale.ndim != 2:
        return None
    op = torch.ops.xlite.int4_mm if packs else torch.ops.xlite.grouped_mm
    return op.default(rows, data, scale, zero)
