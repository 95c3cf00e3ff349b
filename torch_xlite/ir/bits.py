"""Views the bytes of an array as another dtype or shape."""

import functools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def fit(value: Array, shape: Sequence[int]) -> Array:
    """The elements in row-major order as `shape`, cut short or padded with zeros at the end."""
    missing = math.prod(shape) - value.size
    if missing:
        value = lax.pad(value.ravel(), np.zeros((), value.dtype), [(0, missing, 0)])
    return lax.reshape(value, tuple(shape))


def reinterpret(value: Array, dtype: np.dtype) -> Array:
    """The same bytes as `dtype`, in any shape. The last element is padded with zeros."""
    if value.dtype == dtype:
        return value
    if value.dtype.kind == "c":
        return reinterpret(jnp.stack([value.real, value.imag], -1), dtype)
    if value.dtype == bool:
        return reinterpret(value.astype(np.uint8), dtype)
    if dtype.kind == "c":
        parts = _groups(reinterpret(value, np.finfo(dtype).dtype), 2)
        return lax.complex(parts[:, 0], parts[:, 1])
    if dtype.kind == "b":
        return reinterpret(value, np.dtype(np.uint8)) != 0
    if dtype.itemsize > value.dtype.itemsize:
        value = _groups(value, dtype.itemsize // value.dtype.itemsize)
    return lax.bitcast_convert_type(value, dtype)


def unsigned(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"uint{8 * dtype.itemsize}")


@functools.cache
def widens(dtype: np.dtype) -> bool:
    """Whether XLA moves such values through a wider type, which changes the bits of a NaN."""
    return dtype.name.startswith(("bfloat16", "float8"))


def _groups(value: Array, size: int) -> Array:
    return fit(value, (-(-value.size // size), size))
