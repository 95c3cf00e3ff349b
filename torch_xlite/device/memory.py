"""Memory statistics. They count the bytes of live tensors, whether or not those are computed."""

from typing import Any

import torch

from torch_xlite.device.devices import DeviceLike, index_of
from torch_xlite.graph.tape import tapes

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


def memory_reserved(device: DeviceLike = None) -> int:
    """The bytes that XLA's allocator holds, or if that keeps no count, `memory_allocated`."""
    return _of_allocator(device, "pool_bytes", "bytes_in_use") or memory_allocated(device)


def max_memory_reserved(device: DeviceLike = None) -> int:
    """The same at its peak. XLA's allocator cannot reset that."""
    return _of_allocator(device, "peak_pool_bytes", "peak_bytes_in_use") or max_memory_allocated(
        device
    )


def _of_allocator(device: DeviceLike, *names: str) -> int:
    stats = tapes[index].backend.memory_stats() if (index := index_of(device)) in tapes else {}
    return max(stats.get(name, 0) for name in names)


def reset_peak_memory_stats(device: DeviceLike = None) -> None:
    """Set the peaks to the present values."""
    torch.accelerator.reset_peak_memory_stats(index_of(device))


def reset_accumulated_memory_stats(device: DeviceLike = None) -> None:
    """Zero the totals of what was allocated and freed."""
    torch.accelerator.reset_accumulated_memory_stats(index_of(device))


def mem_get_info(device: DeviceLike = None) -> tuple[int, int]:
    """The bytes that are free, and the bytes that the device has."""
    free, total = torch.accelerator.get_memory_info(index_of(device))
    return min(free, total - _of_allocator(device, "bytes_in_use")), total
