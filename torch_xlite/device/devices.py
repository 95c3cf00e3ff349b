"""Counting, choosing and waiting for devices. Nothing here starts JAX on a machine with no GPU."""

from typing import Any

import torch

from torch_xlite.graph import callbacks
from torch_xlite.graph.tape import tapes
from torch_xlite.runtime import platform

DeviceLike = torch.device | str | int | None


def index_of(device: DeviceLike) -> int:
    """The index of an xlite device, which is the current one unless another is named."""
    if device is None:
        return current_device()
    device = torch.device("xlite", device) if isinstance(device, int) else torch.device(device)
    if device.type != "xlite":
        raise ValueError(f"Expected an xlite device, but got: {device}")
    if device.index is None:
        return current_device()
    if device.index > 0 and device.index >= (count := device_count()):
        raise RuntimeError(
            f"xlite: invalid device ordinal {device.index}; there are {count} xlite devices"
        )
    return device.index


def is_available() -> bool:
    """Always true, since JAX can use the CPU."""
    return True


def is_initialized() -> bool:
    """Whether any xlite tensor has been made."""
    return bool(tapes) and not _is_in_bad_fork()


def device_count() -> int:
    """The number of JAX's local devices."""
    return platform.device_count()


def current_device() -> int:
    """The index of the device that "xlite" stands for on this thread."""
    return torch._C._accelerator_getDeviceIndex()


def set_device(device: DeviceLike) -> None:
    """Make the device current on this thread. A negative index does nothing."""
    if not (isinstance(device, int) and device < 0):
        torch.accelerator.set_device_index(index_of(device))


class device:
    """A context manager within which the given device is current."""

    def __init__(self, device: DeviceLike) -> None:
        self._device = device

    def __enter__(self) -> None:
        self._before = current_device()
        set_device(self._device)

    def __exit__(self, *_: Any) -> None:
        set_device(self._before)


def synchronize(device: DeviceLike = None) -> None:
    """Run the device's pending ops, wait for them, and raise any error that they had."""
    callbacks.synchronize(index_of(device))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def _is_in_bad_fork() -> bool:
    return platform.process.in_bad_fork
