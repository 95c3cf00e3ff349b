"""Ties to other parts of PyTorch and to JAX."""

from torch_xlite.integrations import rng_prims, rnn


def install() -> None:
    """Register each integration with the library that it serves."""
    rng_prims.install()
    rnn.install()
