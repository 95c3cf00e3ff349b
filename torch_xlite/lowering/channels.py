"""Images with their channels on the last axis, which is how fast convolutions want them."""

import jax
import jax.numpy as jnp
from jax import Array


def channels_last(x: Array) -> Array:
    return jnp.moveaxis(x, 1, -1)


@jax.jit
def channels_second(x: Array) -> Array:
    """Back to PyTorch's order. backends/cpu/transposes.py puts this off while it can."""
    return jnp.moveaxis(x, -1, 1)


def channel_sum(x: Array) -> Array:
    """The sum over all axes but the second."""
    return x.sum((0, *range(2, x.ndim)), x.dtype)


def per_channel(values: Array, like: Array) -> Array:
    """Shaped to broadcast against images. The values' last axis is the channel."""
    return values.reshape(*values.shape, *[1] * (like.ndim - 2))
