"""CPU tensors over memory that NumPy or XLA owns."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def storage_over(array: np.ndarray) -> Any:
    """A storage of a contiguous array's bytes. The caller keeps the array alive."""
    address = array.__array_interface__["data"][0]
    return torch._C._construct_storage_from_data_pointer(address, CPU, array.nbytes)


def strided(
    storage: Any,
    dtype: torch.dtype,
    offset: int,
    shape: Sequence[int],
    strides: Sequence[int],
    conj: bool = False,
    neg: bool = False,
) -> torch.Tensor:
    tensor = torch.empty(0, dtype=dtype).set_(storage, offset, shape, strides)
    if conj or neg:
        torch._C._set_conj(tensor, conj)
        torch._C._set_neg(tensor, neg)
    return tensor
