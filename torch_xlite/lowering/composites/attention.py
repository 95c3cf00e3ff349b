"""The fused op that csrc/attention.cpp chooses for a large call with dropout.

It keeps its place in the generator's stream as two CPU tensors, which autograd hands back.
"""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_xlite import _C

_OP = "_scaled_dot_product_fused_attention_overrideable"

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    _library.impl(_OP, _forward, "PrivateUse1")
    _library.impl(f"{_OP}_backward", _backward, "PrivateUse1")


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    p: float = 0.0,
    causal: bool = False,
    *,
    scale: float | None = None,
) -> tuple[Any, ...]:
    generator = _C.default_generator(q.device.index)
    place = _C.reserve(generator, math.prod(q.shape[:3]) * k.shape[2])
    stream = torch.from_numpy(np.array(place, np.uint64).view(np.int64)).unbind()
    results = torch.ops.xlite.dropout_attention(q, k, v, mask, *stream, p, causal, scale)
    return *results, None, None, q.shape[2], k.shape[2], *stream, None


def _backward(*arguments: Any, scale: float | None = None) -> tuple[Tensor | None, ...]:
    grad, q, k, v, mask, _, _, log_total, *_, p, causal, seed, offset = arguments
    call = q, k, v, mask, seed, offset, p, causal, scale
    return *torch.ops.xlite.dropout_attention_backward(*call, grad, log_total), None
