"""Every private PyTorch or JAX name that differs between versions."""

from typing import Any

import jax
import numpy as np
from jax._src import xla_bridge
from jaxlib import xla_client

Executable = xla_client.LoadedExecutable


def jax_has_started() -> bool:
    return xla_bridge.backends_are_initialized()


def put(host: np.ndarray, sharding: jax.sharding.Sharding, device: Any) -> jax.Array:
    """`jax.device_put` at an eighth of the cost, and at full width whatever the user's settings."""
    aval = jax.core.ShapedArray(host.shape, host.dtype)
    array: Any = xla_client.batched_device_put(aval, sharding, [host], [device], enable_x64=True)
    return array
