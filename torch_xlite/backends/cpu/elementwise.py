"""Functions that XLA's CPU backend computes one element at a time."""

import torch
from jax import Array

from torch_xlite.backends.cpu import library
from torch_xlite.ir.primitives import Node

_SCALAR_CALLS = ("sin", "cos", "tan", "atan2")


def applies(node: Node) -> bool:
    if node.name not in _SCALAR_CALLS:
        return False
    result = node.outputs[0]
    same = all(value.aval.shape == result.aval.shape for value in node.inputs)
    return same and library.suits_elements(result.aval)


def emit(node: Node) -> list[Array]:
    return [library.elementwise(getattr(torch.ops.aten, node.name).default, *node.arrays)]
