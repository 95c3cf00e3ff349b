"""Ties to other parts of PyTorch and to JAX."""

from torch_xlite.integrations import (
    data_parallel,
    distributed,
    dlpack,
    dynamo,
    flex_attention,
    half_fft,
    huggingface,
    peft,
    refusals,
    rng_prims,
    rnn,
    safetensors,
    serialization,
    sync_batch_norm,
    trainer,
    transformer,
)


def install() -> None:
    """Register each integration with the library that it serves."""
    rng_prims.install()
    refusals.install()
    rnn.install()
    half_fft.install()
    transformer.install()
    dlpack.install()
    dynamo.install()
    distributed.install()
    sync_batch_norm.install()
    data_parallel.install()
    flex_attention.install()
    serialization.install()
    safetensors.install()
    huggingface.install()
    trainer.install()
    peft.install()
