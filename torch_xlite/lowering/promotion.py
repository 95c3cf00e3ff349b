"""PyTorch's rules for the dtype that an op computes in. JAX's own differ, and are never used."""

import enum
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite._compat import E4M3_SATURATES
from torch_xlite.lowering.checks import require
from torch_xlite.runtime.dtypes import array_dtype


class Promote(enum.Enum):
    """What is done to a rule's `Array` and `Scalar` arguments. Results are always cast back."""

    NONE = enum.auto()
    """Nothing. Numbers arrive at full width, as float64, int64, complex128 or bool."""
    WIDEN = enum.auto()
    """Half types become float32, and scalars take the dtype of the first array."""
    EXACT = enum.auto()
    """All take the operands' common dtype."""
    COMMON = enum.auto()
    """All take the common dtype, and then half types become float32."""
    FLOAT = enum.auto()
    """As COMMON, with the default dtype in place of an integer or bool."""


MAY_CONTRACT = "may_contract"


def may_contract() -> Any:
    """A context in which a product may fuse with the next sum, and so skip its rounding.

    What is computed within must then be stored, or its readers could each see another value.
    """
    return jax.named_scope(MAY_CONTRACT)


def is_inexact(dtype: Any) -> bool:
    return jnp.issubdtype(dtype, jnp.inexact)


def opmath(dtype: Any) -> np.dtype:
    """The dtype in which PyTorch does arithmetic on `dtype`."""
    dtype = np.dtype(dtype)
    return np.dtype(np.float32) if is_inexact(dtype) and dtype.itemsize < 4 else dtype


def widen(x: Array) -> Array:
    return convert(x, opmath(x.dtype))


def convert(x: Array, dtype: Any) -> Array:
    """Cast as PyTorch does on x86: integers wrap around where XLA would saturate."""
    dtype = np.dtype(dtype)
    if x.dtype == dtype:
        return x
    if dtype.kind == "b":
        return x != 0
    if x.dtype.kind == "c" and dtype.kind != "c":
        return convert(lax.real(x), dtype)
    if is_inexact(x.dtype) and dtype.kind in "iu" and dtype != np.uint64:
        via: np.dtype = np.dtype(np.int32 if dtype.kind == "i" and dtype.itemsize < 8 else np.int64)
        lowest, x = np.iinfo(via).min, widen(x)
        x = jnp.where(x < -float(lowest), lax.convert_element_type(x, via), via.type(lowest))
    elif is_inexact(dtype) and dtype.itemsize < 4:
        x = lax.convert_element_type(x, np.float32)  # PyTorch rounds twice too.
        if dtype == jnp.float8_e4m3fn and E4M3_SATURATES:
            x = jnp.clip(x, -448, 448)
    return lax.convert_element_type(x, dtype)


def convert_checked(x: Array, dtype: np.dtype) -> Array:
    """Cast a tensor that stands for a number, which PyTorch refuses if it does not fit."""
    if dtype.kind == "b" or np.can_cast(x.dtype, dtype):
        return convert(x, dtype)
    real = convert(x, np.float64)
    if is_inexact(dtype):
        fits = ~jnp.isfinite(real) | (jnp.abs(real) <= float(jnp.finfo(dtype).max))
    else:
        low, high = float(np.iinfo(dtype).min), float(np.iinfo(dtype).max)
        wraps = dtype.kind == "u" and not is_inexact(x.dtype)
        fits = (real >= (-high if wraps else low)) & (real <= high)
    if dtype.kind != "c":
        fits &= jnp.imag(x) == 0
    require(fits, f"value cannot be converted to type {dtype} without overflow")
    return convert(x, dtype)


def common_dtype(operands: Sequence[Any], promote: Promote) -> np.dtype | None:
    """The dtype that the operands, which are tensors and Python numbers, are promoted to."""
    if promote in (Promote.NONE, Promote.WIDEN):
        return None
    numbers = [x for x in operands if not isinstance(x, torch.Tensor)]
    kinds = [bool, int, float, complex]
    # A lower rank counts only if it is of a higher kind: numbers, then 0-d tensors, then the rest.
    result: Any = max(map(type, numbers), key=kinds.index, default=bool)()
    for rank in (0, 1):
        dtypes = [x.dtype for x in operands if torch.is_tensor(x) and min(x.ndim, 1) == rank]
        if dtypes:
            tensor = torch.empty([0] * rank, dtype=functools.reduce(torch.promote_types, dtypes))
            result = torch.empty((), dtype=torch.result_type(tensor, result))
    dtype = torch.result_type(result, result)
    if promote is Promote.FLOAT and not (dtype.is_floating_point or dtype.is_complex):
        dtype = torch.get_default_dtype()
    return array_dtype(dtype)
