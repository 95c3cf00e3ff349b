"""CPU tensors that stand in for a call's arguments."""

import functools
from collections import defaultdict
from typing import Any

import numpy as np
import torch

from torch_xlite import _C
from torch_xlite.ir.calls import map_tensors, on_device, targets, tensors
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.host import CPU, strided


def stand_ins(op: OpOverload, arguments: tuple[Any, ...], may_grow: bool = True) -> list[Any]:
    """The arguments with CPU tensors of zeros, laid out and sharing memory as the originals do."""
    written = [arguments[target] for target in targets(op) if target is not None and may_grow]
    # Only `out=` lists are resized, and the others may hold all the weights of a model.
    if not any(argument.is_out for argument in op._schema.arguments):
        written = [value for value in written if not isinstance(value, list)]
    resizable = {_C.slot(tensor) for tensor in tensors(written) if on_device(tensor)}
    spans: dict[int, list[int]] = defaultdict(list)
    for tensor in filter(on_device, tensors(arguments)):
        spans[_C.slot(tensor)] += span(tensor)

    storages = {}
    for slot, ends in spans.items():
        start = min(ends) // 64 * 64
        size = max(ends) - start
        if slot in resizable:
            memory = torch.zeros(size, dtype=torch.uint8)
        else:  # NumPy's zeros take no memory until they are written.
            memory = torch.from_numpy(np.zeros(size, np.uint8))
        storages[slot] = memory.untyped_storage(), start

    @functools.cache  # Some kernels ask whether two arguments are the very same tensor.
    def stand_in(tensor: torch.Tensor) -> torch.Tensor:
        return view_like(tensor, *storages[_C.slot(tensor)]) if on_device(tensor) else tensor

    return [
        CPU if isinstance(argument, torch.device) else map_tensors(stand_in, argument)
        for argument in arguments
    ]


def view_like(tensor: torch.Tensor, storage: Any, start: int = 0) -> torch.Tensor:
    """The tensor's layout over a CPU storage that holds its storage from byte `start` on."""
    offset = int(tensor.storage_offset()) - start // tensor.itemsize
    bits = tensor.is_conj(), tensor.is_neg()
    return strided(storage, tensor.dtype, offset, tensor.shape, tensor.stride(), *bits)


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor with its broadcast dimensions cut to one element, so that it can be written."""
    sizes = [
        size if stride else min(size, 1) for size, stride in zip(tensor.shape, tensor.stride())
    ]
    return tensor.as_strided(sizes, tensor.stride())


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from the tensor's first element to just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + (last + 1 if tensor.numel() else 0)) * tensor.itemsize
