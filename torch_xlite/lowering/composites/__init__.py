"""Ops that are written in torch ops and run at every call, so that autograd and autocast see those.

They are kernels of PyTorch's dispatcher, and need no plan or signature of their own.
"""

from torch_xlite.lowering.composites import attention, rnn, sync_batch_norm, transformer


def install() -> None:
    for module in (attention, rnn, sync_batch_norm, transformer):
        module.install()
