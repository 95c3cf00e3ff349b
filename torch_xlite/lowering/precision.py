"""The precision of products of float32, which PyTorch's flags may lower."""

from typing import Any, Literal, NamedTuple

import torch

from torch_xlite.lowering.candidates import step

Products = Literal["matmul", "conv"]


class Allowed(NamedTuple):
    tf32: bool = False
    """By the flags for CUDA."""
    bfloat16: bool = False
    """By the flag for the CPU's matrix products."""


def allowed(kind: Products) -> Allowed:
    """What the flags say now."""
    backends: Any = torch.backends
    if kind == "conv":
        return Allowed(backends.cudnn.conv.fp32_precision == "tf32")
    cuda, cpu = backends.cuda.matmul, backends.mkldnn.matmul
    return Allowed(cuda.fp32_precision == "tf32", cpu.fp32_precision == "bf16")


@step
def of_products(allowed: Allowed) -> str:
    """The precision to use, by JAX's name for it."""
    return "highest"
