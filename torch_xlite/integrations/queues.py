"""Tensors go between processes by value, since a slot has no memory to share."""

import functools
import pickle
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.multiprocessing.reductions import reduce_tensor

from torch_xlite.ir.calls import on_device


def install() -> None:
    for kind in (torch.Tensor, torch.nn.Parameter):
        ForkingPickler.register(kind, _reduce)


def _reduce(tensor: torch.Tensor) -> Any:
    if not on_device(tensor) or (tensor.requires_grad and not tensor.is_leaf):
        return reduce_tensor(tensor)
    # The copy leaves the rest of a view's storage behind.
    values = pickle.dumps(tensor.detach().cpu())
    return functools.partial(_rebuild, type(tensor), tensor.device, tensor.requires_grad), (values,)


def _rebuild(kind: type, device: torch.device, requires_grad: bool, values: bytes) -> torch.Tensor:
    tensor = pickle.loads(values).to(device)
    return (
        kind(tensor, requires_grad)
        if kind is torch.nn.Parameter
        else tensor.requires_grad_(requires_grad)
    )
