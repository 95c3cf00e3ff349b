"""Memory statistics. They count the bytes of live tensors, whether or not those are computed."""

from typing import Any

import torch

from torch_xlite.device.devices import DeviceLike, index_of

empty_cache = torch.accelerator.empty_cache


def memory_stats(device: DeviceLike = None) -> dict[str, Any]:
    """The statistics of `torch.accelerator.memory_stats`."""
    return torch.accelerator.memory_stats(index_of(device))


def memory_allocated(device: DeviceLike = None) -> int:
    """The bytes that the device's tensors take now."""
    return torch.accelerator.memory_allocated(index_of(device))


def max_memory_allocated(device: DeviceLike = None) -> int:
    """The most that they have taken since the start, or since `reset_peak_memory_stats`."""
    return torch.accelerator.max_memory_allocated(index_of(device))


# xlite keeps no pool of its own.
memory_reserved = memory_allocated
max_memory_reserved = max_memory_allocated


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Set the peaks to the present values."""
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Zero the totals of what was allocated and freed."""
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that xlite's tensors leave free, and the bytes that the device has."""
    return torch.accelerator.get_memory_info(index_of(device))
