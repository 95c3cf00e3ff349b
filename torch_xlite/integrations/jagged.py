"""Attention on jagged nested tensors, one sequence at a time.

PyTorch has a fixed choice of CUDA's kernels and of strided nested tensors, which xlite lacks.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F

from torch_xlite.integrations.imports import after_import, replace

_OPS = "torch.nested._internal.ops"


def install() -> None:
    after_import(
        _OPS, lambda: replace(sys.modules[_OPS], "jagged_scaled_dot_product_attention", _attention)
    )


def _attention(original: Any, *args: Any, **kwargs: Any) -> Any:
    named = (
        dict(zip(("query", "key", "value", "attn_mask", "dropout_p", "is_causal"), args)) | kwargs
    )
    query, key, value = inputs = [named.pop(name) for name in ("query", "key", "value")]
    ragged = all(x.is_nested and x.dim() == 4 and x._ragged_idx == 2 for x in inputs)
    if query.device.type != "xlite" or not ragged or named.get("attn_mask") is not None:
        return original(*args, **kwargs)
    if any(x.lengths() is not None for x in inputs) or key.shape[2] != value.shape[2]:
        raise ValueError("xlite needs jagged tensors with no holes, and as many keys as values")

    def sequences(x: Any) -> Any:
        return x.values()[None].split(x.offsets().diff().tolist(), 2)

    each = zip(*map(sequences, inputs), strict=True)
    outputs = [F.scaled_dot_product_attention(*qkv, **named)[0].transpose(0, 1) for qkv in each]
    limits = {"min_seqlen": query._maybe_min_seqlen, "max_seqlen": query._maybe_max_seqlen}
    return torch.nested.nested_tensor_from_jagged(
        torch.cat(outputs), query.offsets(), **limits
    ).transpose(1, 2)
