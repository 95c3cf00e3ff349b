"""Ties to other parts of PyTorch and to JAX."""

from torch_xlite.integrations import rnn


def install() -> None:
    """Register each integration with the library that it serves."""
    rnn.install()
