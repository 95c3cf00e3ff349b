"""Weights of products that are cast or packed once."""

import dataclasses
from typing import Any

import torch
from jax import Array

from torch_xlite.backends.cpu import host_products, library
from torch_xlite.backends.cpu.patterns import patterns
from torch_xlite.ir.ops import Node, Value
from torch_xlite.ir.patterns import Op, with_arguments
from torch_xlite.ir.steady import Derived, all_steady, sole_use
from torch_xlite.lowering.registry import Applied

aten = torch.ops.aten

MIN_CAST = 1 << 14
"""With fewer elements, finding a kept cast takes longer than making it."""

_WEIGHTS = (aten.mm.default, 1), (aten.addmm.default, 2), (aten._convolution.default, 1)


@patterns.rewrites(Op(aten.copy.default, ..., "source"))
def steady_cast(copy: Node, source: Value) -> Node | None:
    """Autocast casts each weight anew in each of its regions."""
    (result,), sources = copy.outputs, all_steady(source)
    if not (sources and source.spec and result.spec and sole_use(result) in _WEIGHTS):
        return None
    dtype = {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(result.spec.dtype.name)
    if dtype and source.spec == (result.spec.shape, "f4") and result.spec.size >= MIN_CAST:
        return with_arguments(copy, src=Derived(_cast, (dtype,), sources, result.spec))
    return None


def _cast(dtype: torch.dtype, x: torch.Tensor) -> torch.Tensor:
    return x.to(dtype)


@patterns.rewrites(Op(torch.ops.xlite.int4_mm.default, "x", "weight", "scale", "zero"))
def packed_int4(node: Node, x: Value, weight: Value, scale: Value, zero: Any) -> Node | None:
    sources, out = all_steady(weight, scale, zero), node.outputs[0].spec
    if not (sources and out and weight.spec and scale.spec and isinstance(node.rule, Applied)):
        return None
    if out.shape[0] > host_products.MAX_PACKED_ROWS:
        return None
    group = weight.spec.size // scale.spec.size

    def rule(arguments: tuple[Array, ...], _: None) -> Any:
        x, levels, steps = arguments[:3]
        op = aten._weight_int4pack_mm_for_cpu.default
        return library.call(op, (x, levels, group, steps), {0: out}, 1)

    levels = Derived(host_products.int4_levels, (), sources[:1], library.ADDRESS)
    steps = Derived(host_products.int4_steps, (), sources[1:], library.ADDRESS)
    return dataclasses.replace(node, arguments=(x, levels, steps, None), rule=rule)
