"""safetensors' readers with an xlite device, which go through the CPU.

They have a fixed list of devices, and no hook for another.
"""

import contextlib
import functools
import sys
from typing import Any

import torch

from torch_xlite.integrations.imports import after_import, replace


def install() -> None:
    for name in ("safetensors", "safetensors.torch"):
        after_import(name, functools.partial(_accept_xlite, name))


def _accept_xlite(name: str) -> None:
    replace(sys.modules[name], "safe_open", _open)


def _open(original: Any, filename: Any, framework: str, device: Any = "cpu", **options: Any) -> Any:
    if str(device).partition(":")[0] != "xlite":
        return original(filename, framework, device, **options)
    return _Uploading(original(filename, framework, "cpu", **options), torch.device(device))


class _Uploading(contextlib.AbstractContextManager["_Uploading"]):
    """A reader of CPU tensors, or of a slice, that gives them on a device."""

    def __init__(self, reader: Any, device: torch.device) -> None:
        self._reader, self._device = reader, device

    def __exit__(self, *error: Any) -> None:
        self._reader.__exit__(*error)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._reader, name)

    def get_tensor(self, name: str) -> torch.Tensor:
        return self._reader.get_tensor(name).to(self._device)

    def get_slice(self, name: str) -> "_Uploading":
        return _Uploading(self._reader.get_slice(name), self._device)

    def __getitem__(self, index: Any) -> torch.Tensor:
        return self._reader[index].to(self._device)

    def get_tensors(self) -> dict[str, torch.Tensor]:
        return {name: self.get_tensor(name) for name in self._reader.offset_keys()}
