"""The inference paths of nn.MultiheadAttention and of nn.TransformerEncoder and its layers.

They exist to fuse what XLA fuses anyway, so they are written in ordinary ops. They are kernels and
not decompositions, so that the caller's autocast reaches those ops: the modules check only CUDA's.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils import _pytree as pytree

_PADDING_MASK = 1

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    _library.impl("_native_multi_head_attention", _attention, "PrivateUse1")
    _library.impl("_transformer_encoder_layer_fwd", _encoder_layer, "PrivateUse1")
    _library.impl("_nested_tensor_from_mask_left_aligned", _is_left_aligned, "PrivateUse1")
    _library.impl("_nested_tensor_from_mask", _Sequences.of, "AutogradPrivateUse1")


def _is_left_aligned(_: Tensor, kept: Tensor) -> bool:
    return not (kept[:, 1:] & ~kept[:, :-1]).any()


class _Sequences(Tensor):
    """Stands for the nested tensor that TransformerEncoder makes of a padded batch.

    It keeps the padding, hides that from attention, and gives zeros for it in the end.
    """

    batch: Tensor
    padding: Tensor
    __torch_function__: Any = torch._C._disabled_torch_function_impl

    def __new__(cls, batch: Tensor, padding: Tensor) -> "_Sequences":
        new = Tensor._make_wrapper_subclass(
            cls, batch.shape, dtype=batch.dtype, device=batch.device
        )
        new.batch, new.padding = batch, padding
        return new

    @classmethod
    def of(cls, batch: Tensor, kept: Tensor, mask_check: bool = True) -> "_Sequences":
        padding = torch.arange(batch.shape[1], device=batch.device) >= kept.sum(1, keepdim=True)
        return cls(batch.masked_fill(padding[..., None], 0), padding)

    @classmethod
    def __torch_dispatch__(cls, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        padding = next(x.padding for x in pytree.tree_leaves(args) if isinstance(x, cls))
        args, kwargs = pytree.tree_map_only(cls, lambda x: x.batch, (args, kwargs or {}))
        if op is torch.ops.aten.to_padded_tensor.default:
            return args[0].masked_fill(padding[..., None], args[1])
        names = [argument.name for argument in op._schema.arguments]
        if "mask_type" in names:  # An empty sequence sees its padding, which is then not NaN.
            hidden = padding & ~padding.all(1, keepdim=True)
            args, kwargs = (
                (),
                dict(zip(names, args)) | kwargs | {"mask": hidden, "mask_type": _PADDING_MASK},
            )
        return pytree.tree_map_only(Tensor, lambda x: cls(x, padding), op(*args, **kwargs))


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
