"""Ties to other parts of PyTorch, and to other libraries."""

from torch_xlite.integrations import queues, refusals
from torch_xlite.integrations.patches import PATCHES


def install() -> None:
    for module in (refusals, queues, *PATCHES):
        module.install()
