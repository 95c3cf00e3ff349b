"""Between the values of a jagged tensor and a padded one."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torch_xlite.lowering.registry import decomposes

aten = torch.ops.aten


@decomposes(aten._jagged_to_padded_dense_forward, reads_values=True, infer=lambda _, x, *__: x)
def to_padded(
    values: Tensor, offsets: Sequence[Tensor], lengths: Sequence[int], padding: float
) -> Tensor:
    (ends,), (length,) = offsets, lengths
    places = ends[:-1, None] + torch.arange(length, device=values.device)
    padded = torch.cat([values, values.new_full((1, *values.shape[1:]), padding)])
    return padded[places.where(places < ends[1:, None], len(values))]


@decomposes(aten._padded_dense_to_jagged_forward, reads_values=True, infer=lambda _, x, *__: x)
def from_padded(dense: Tensor, offsets: Sequence[Tensor], total: int | None) -> Tensor:
    (ends,) = offsets
    places = torch.arange(int(ends[-1]) if total is None else total, device=dense.device)
    rows = torch.searchsorted(ends, places, right=True) - 1
    return dense[rows, places - ends[rows]]
