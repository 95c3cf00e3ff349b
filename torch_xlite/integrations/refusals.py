"""Clear errors for strided nested tensors and PyTorch's deprecated quantized dtypes."""

import functools
from typing import Any, NoReturn

import torch

# For each kind: its dispatch keys, and the ops that would make one from dense tensors.
_KINDS = {
    "strided nested": (
        ("NestedTensor",),
        ("_nested_tensor_from_tensor_list", "_nested_from_padded", "_nested_view_from_buffer"),
    ),
    "quantized": (
        ("Quantized",),
        ("quantize_per_tensor", "quantize_per_tensor_dynamic", "quantize_per_channel"),
    ),
}

_fallbacks = torch.library.Library("_", "IMPL")
_kernels = torch.library.Library("aten", "IMPL")


def install() -> None:
    for kind, (keys, makers) in _KINDS.items():
        refuse = functools.partial(_refuse, kind)
        for key in keys:
            _fallbacks.fallback(refuse, f"{key}PrivateUse1")
        for name in makers:
            packet = getattr(torch.ops.aten, name)
            for overload in packet.overloads():
                _kernels.impl(getattr(packet, overload), refuse, "PrivateUse1")


def _refuse(kind: str, /, *_: Any, **__: Any) -> NoReturn:
    instead = "torchao" if kind == "quantized" else "`layout=torch.jagged`"
    raise NotImplementedError(f"xlite does not support {kind} tensors. Use {instead}, or the CPU.")
