"""The inference paths of nn.MultiheadAttention and of nn.TransformerEncoder and its layers.

They exist to fuse what XLA fuses anyway, so they are written in ordinary ops. They are kernels and
not decompositions, so that the caller's autocast reaches those ops: the modules check only CUDA's.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_PADDING_MASK = 1

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    _library.impl("_native_multi_head_attention", _attention, "PrivateUse1")
    _library.impl("_transformer_encoder_layer_fwd", _encoder_layer, "PrivateUse1")
    # TransformerEncoder asks this only to decide whether to make a nested tensor of its batch.
    _library.impl("_nested_tensor_from_mask_left_aligned", lambda *_: False, "PrivateUse1")
    _library.impl("_nested_tensor_from_mask", _refuse_nesting, "PrivateUse1")


def _refuse_nesting(*_: Any) -> None:
    raise NotImplementedError(
        "xlite has no nested tensors: build TransformerEncoder with enable_nested_tensor=False, "
        "or leave its mask_check on"
    )


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    parts = map(F.linear, (query, key, value), qkv_weight.chunk(3), qkv_bias.chunk(3))
    q, k, v = (part.unflatten(-1, (heads, width // heads)).transpose(1, 2) for part in parts)
    if mask is not None:  # As in PyTorch's kernels, any value but zero hides a key.
        mask = (mask[:, None, None] if mask_type == _PADDING_MASK else mask).bool()
    if need_weights:
        scores = q / math.sqrt(width // heads) @ k.mT
        weights = (scores if mask is None else scores.masked_fill(mask, -math.inf)).softmax(-1)
        mixed, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        mixed = F.scaled_dot_product_attention(q, k, v, None if mask is None else ~mask)
        mixed = mixed if mask is None else mixed.masked_fill(mask.all(-1, True), math.nan)
        weights = None
    return F.linear(mixed.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, *arguments: Any) -> Tensor:
    attention, (gelu, norm_first, eps) = arguments[:6], arguments[6:9]
    first_norm, second_norm, up, down = zip(arguments[9:17:2], arguments[10:17:2])
    mask, mask_type = (*arguments[17:], None, None)[:2]  # Trailing defaults are left out.

    def attend(x: Tensor) -> Tensor:
        return _attention(x, x, x, *attention, mask, False, False, mask_type)[0]  # type: ignore

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if gelu else F.relu)(F.linear(x, *up)), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed_forward, second_norm)):
        if norm_first:
            x = x + block(F.layer_norm(x, x.shape[-1:], weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), x.shape[-1:], weight, bias, eps)
    return x
