"""nn.DataParallel, which runs its module in place, as it does with no accelerator and on MPS.

Left alone, it would move any module to xlite, even in a program for the CPU, and then fail: only
CUDA builds of PyTorch can scatter a batch.
"""

import functools
import importlib
import itertools
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_xlite.ir.calls import on_device


def install() -> None:
    # The package has a function of this name too.
    module: Any = importlib.import_module("torch.nn.parallel.data_parallel")
    available, forward = module._get_available_device_type, module.DataParallel.forward

    def available_but_xlite() -> str | None:
        return None if (kind := available()) == "xlite" else kind

    @functools.wraps(forward)
    def forward_from_any_device(self: Any, *args: Any, **kwargs: Any) -> Any:
        first = next(itertools.chain(self.parameters(), self.buffers()), None)
        if first is not None and on_device(first):
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda tensor: tensor.to(first.device), (args, kwargs)
            )
        return forward(self, *args, **kwargs)

    module._get_available_device_type = available_but_xlite
    module.DataParallel.forward = forward_from_any_device
