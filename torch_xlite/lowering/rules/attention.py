"""Scaled dot-product attention."""

import torch


def fuses_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    dropout: float,
    grouped: bool,
) -> bool:
    """Whether a call goes to the fused op. The others take PyTorch's own composite."""
    return False
