"""Hugging Face Transformers."""

import os

from torch_xlite.integrations.imports import after_import


def install() -> None:
    after_import("transformers", _turn_off_hub_kernels)


def _turn_off_hub_kernels() -> None:
    # Transformers looks for native kernels in `from_pretrained`, `train` and `eval`, and raises
    # for a device that is not on its list. None of them could run on xlite.
    os.environ.setdefault("USE_HUB_KERNELS", "0")
