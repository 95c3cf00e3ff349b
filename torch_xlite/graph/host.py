"""CPU tensors that stand in for a call's arguments.

PyTorch's CPU kernels are the only faithful source of its errors and of its results' strides: the
Meta kernels miss many of the first and differ in the second. So the first call with each key runs
the CPU kernel once, on placeholder values, and keeps only the layouts. No value comes from there.
"""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from torch_xlite import _C
from torch_xlite.graph.call import Call, map_tensors, on_device, targets, tensors
from torch_xlite.lowering import schemas
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime import interruptions
from torch_xlite.runtime.host import CPU, strided
from torch_xlite.runtime.platform import is_out_of_memory


def stand_ins(op: OpOverload, arguments: tuple[Any, ...]) -> list[Any]:
    """The arguments with CPU tensors of zeros, laid out and sharing memory as the originals do."""
    written = [arguments[target] for target in targets(op) if target is not None]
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


def probe(call: Call, infer: Callable[..., Any] | None) -> tuple[list[Any], tuple[Any, ...]]:
    """Raise the call's error, or give its arguments as the op leaves them, and its returns."""

    def run(fill: Callable[[torch.Tensor], Any] | None) -> tuple[list[Any], tuple[Any, ...]]:
        arguments = stand_ins(call.op, call.arguments)
        for original, tensor in zip(tensors(call.arguments), tensors(arguments)):
            if fill and tensor is not original:
                fill(without_repeats(tensor))
        for index, declared in enumerate(call.op._schema.arguments):
            if declared.name == "generator":
                arguments[index] = torch.Generator()  # The CPU's own must not move.
        function = (lambda *args, **kwargs: infer(call.op, *args, **kwargs)) if infer else None
        return arguments, schemas.call(call.op, arguments, function)

    try:
        return run(None)
    except Exception as error:
        interruptions.pass_on(error)
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(f"xlite out of memory in {call.op}: {error}") from None
        # Zeros are no valid divisors, pivots or probabilities, and ones are a singular matrix.
        for fill in (lambda x: x.fill_(1), lambda x: x.ndim > 1 and x.diagonal(0, -2, -1).fill_(1)):
            try:
                return run(fill)
            except Exception as again:
                interruptions.pass_on(again)
        raise error from None


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from the tensor's first element to just past its last."""
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride()))
    first = int(tensor.storage_offset())
    return first * tensor.itemsize, (first + (last + 1 if tensor.numel() else 0)) * tensor.itemsize
