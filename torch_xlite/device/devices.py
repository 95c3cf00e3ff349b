"""Counting, choosing and waiting for devices. With no GPU, none of these starts JAX."""

from typing import Any, NamedTuple

import torch

from torch_xlite import backends
from torch_xlite.graph import callbacks
from torch_xlite.graph.tape import tapes
from torch_xlite.runtime.process import process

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
    return backends.device_count()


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


def device_of(tensor: torch.Tensor) -> device:
    """A context manager within which the tensor's device is current, if that is an xlite one."""
    return device(tensor.device if tensor.device.type == "xlite" else -1)


class DeviceProperties(NamedTuple):
    name: str
    """The kind of hardware, as JAX calls it."""
    platform: str
    """JAX's platform, such as "cpu" or "gpu"."""
    total_memory: int


def get_device_properties(device: DeviceLike = None) -> DeviceProperties:
    """What the device runs on. This starts JAX."""
    found = tapes[index_of(device)].backend
    return DeviceProperties(found.device.device_kind, found.device.platform, found.capacity())


def get_device_name(device: DeviceLike = None) -> str:
    """The kind of hardware that the device runs on. This starts JAX."""
    return get_device_properties(device).name


def init() -> None:
    """Start JAX and the current device now, not at the first allocation."""
    callbacks.start_device(current_device())


def synchronize(device: DeviceLike = None) -> None:
    """Run the device's pending ops, wait for them, and raise any error that they had."""
    callbacks.synchronize(index_of(device))


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Always true, since XLA emulates bfloat16 where the hardware lacks it."""
    return True


def _is_in_bad_fork() -> bool:
    return process.in_bad_fork
