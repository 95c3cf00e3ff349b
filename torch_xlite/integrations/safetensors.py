"""`safetensors.torch.load_file` and `load_model` with an xlite device, which go through the CPU.

The reader that they open has a fixed list of devices, and no hook for another.
"""

import contextlib
import sys
from typing import Any

import torch

from torch_xlite.integrations.imports import after_import


def install() -> None:
    after_import("safetensors.torch", _accept_xlite)


def _accept_xlite() -> None:
    module: Any = sys.modules["safetensors.torch"]
    original = module.safe_open

    def safe_open(filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
        if str(device).partition(":")[0] != "xlite":
            return original(filename, framework, device, **options)
        return _Uploading(original(filename, framework, "cpu", **options), torch.device(device))

    module.safe_open = safe_open


class _Uploading(contextlib.AbstractContextManager["_Uploading"]):
    """A reader of CPU tensors that gives them on a device."""

    def __init__(self, reader: Any, device: torch.device) -> None:
        self._reader, self._device = reader, device

    def __exit__(self, *error: Any) -> None:
        self._reader.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._reader.get_tensor(name).to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._reader.offset_keys()}
