"""Ties to other parts of PyTorch and to JAX."""


def install() -> None:
    """Register each integration with the library that it serves."""
