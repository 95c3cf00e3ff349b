"""Asks PyTorch what a call raises, or how its results are laid out.

PyTorch's CPU kernels are the only faithful source of both: the Meta kernels miss many errors and
differ in strides. So the first call with each key runs the CPU kernel once, on placeholder values,
and a large call runs it on a miniature. No value comes from there.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch

from torch_xlite.graph import miniature
from torch_xlite.graph.call import Call
from torch_xlite.graph.host import stand_ins, without_repeats
from torch_xlite.ir import trees
from torch_xlite.ir.calls import on_device, tensors
from torch_xlite.lowering import schemas
from torch_xlite.runtime.process import is_out_of_memory

Probed = tuple[list[Any], tuple[Any, ...]]
"""The arguments, with their tensors as the op leaves them, and its returns."""

# Zeros are no valid divisors, pivots or probabilities, and ones are a singular matrix.
_FILLS = (lambda x: x.fill_(1), lambda x: x.ndim > 1 and x.diagonal(0, -2, -1).fill_(1))


def probe(call: Call, infer: Callable[..., Any] | None, layouts: bool = True) -> Probed:
    """Raise the call's error. Without `layouts`, what it gives may be a miniature's."""

    def in_miniature(sizes: dict[int, int]) -> Probed:
        after, returns = _run(call, lambda: miniature.stand_ins(call, sizes), None)
        if layouts and trees.leaves(returns, int | float | complex):
            raise miniature.Unlike
        return after, returns

    for sizes in () if infer else miniature.choices(call):
        # A true error is raised again below, with the true sizes, before the kernel does any work.
        with contextlib.suppress(Exception):
            return miniature.enlarged(sizes, in_miniature, layouts)
    function = functools.partial(infer, call.op) if infer else None
    may_grow = not infer or any(declared.is_out for declared in call.op._schema.arguments)
    return _run(call, lambda: stand_ins(call.op, call.arguments, may_grow), function)


def _run(call: Call, make_arguments: Callable[[], list[Any]], function: Any) -> Probed:
    def attempt(arguments: list[Any], fill: Callable[[torch.Tensor], Any] | None) -> Probed:
        for original, tensor in zip(tensors(call.arguments), tensors(arguments)):
            if fill and on_device(original):
                fill(without_repeats(tensor))
        for index, declared in enumerate(call.op._schema.arguments):
            if declared.name == "generator":
                arguments[index] = torch.Generator()  # The CPU's own must not move.
        return arguments, schemas.call(call.op, arguments, function)

    try:
        return attempt(make_arguments(), None)
    except Exception as error:
        if is_out_of_memory(error):
            raise torch.OutOfMemoryError(f"xlite out of memory in {call.op}: {error}") from None
        for fill in _FILLS:
            with contextlib.suppress(Exception):
                return attempt(make_arguments(), fill)
        raise error from None
