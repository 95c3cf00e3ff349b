"""Ties to other parts of PyTorch and to JAX."""

from torch_xlite.integrations import (
    distributed,
    dlpack,
    dynamo,
    huggingface,
    refusals,
    rng_prims,
    rnn,
    serialization,
    sync_batch_norm,
    transformer,
)


def install() -> None:
    """Register each integration with the library that it serves."""
    rng_prims.install()
    refusals.install()
    rnn.install()
    transformer.install()
    dlpack.install()
    dynamo.install()
    distributed.install()
    sync_batch_norm.install()
    serialization.install()
    huggingface.install()
