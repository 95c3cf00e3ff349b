"""The precision of products of float32, which PyTorch's flags for CUDA may lower."""

from typing import Any, Literal

import torch

from torch_xlite.lowering.candidates import step

Products = Literal["matmul", "conv"]


def allowed(kind: Products) -> str:
    """What the flags say now, such as "ieee" or "tf32"."""
    backends: Any = torch.backends
    return (backends.cuda.matmul if kind == "matmul" else backends.cudnn.conv).fp32_precision


@step
def of_products(allowed: str) -> str:
    """The precision to use, by JAX's name for it."""
    return "highest"
