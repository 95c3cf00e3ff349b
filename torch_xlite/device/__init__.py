"""What PyTorch finds as `torch.xlite`. It is shaped like `torch.cuda`."""

from torch_xlite.device.devices import (
    _is_in_bad_fork,
    current_device,
    device,
    device_count,
    device_of,
    get_amp_supported_dtype,
    get_device_name,
    get_device_properties,
    init,
    is_available,
    is_bf16_supported,
    is_initialized,
    set_device,
    synchronize,
)
from torch_xlite.device.exchange import from_jax, to_jax
from torch_xlite.device.export import export
from torch_xlite.device.jax_calls import call_jax
from torch_xlite.device.memory import (
    empty_cache,
    max_memory_allocated,
    max_memory_reserved,
    mem_get_info,
    memory_allocated,
    memory_reserved,
    memory_stats,
    reset_accumulated_memory_stats,
    reset_peak_memory_stats,
)
from torch_xlite.device.modes import blocking, strict
from torch_xlite.device.random import (
    default_generators,
    get_rng_state,
    get_rng_state_all,
    initial_seed,
    manual_seed,
    manual_seed_all,
    seed,
    seed_all,
    set_rng_state,
    set_rng_state_all,
)
from torch_xlite.device.reports import Report, explain, reset_metrics
from torch_xlite.device.streams import (
    Event,
    Stream,
    current_stream,
    default_stream,
    set_stream,
    stream,
)
from torch_xlite.runtime.metrics import Metrics, metrics
from torch_xlite.runtime.observers import PerformanceWarning

# torch.utils.checkpoint replays a device's RNG state only if this is true, and raises if it turns
# true midway. Generators live on the host, so they are always ready.
_initialized = True

__all__ = [
    "Event",
    "Metrics",
    "PerformanceWarning",
    "Report",
    "Stream",
    "_is_in_bad_fork",
    "blocking",
    "call_jax",
    "current_device",
    "current_stream",
    "default_generators",
    "default_stream",
    "device",
    "device_count",
    "device_of",
    "empty_cache",
    "explain",
    "export",
    "from_jax",
    "get_amp_supported_dtype",
    "get_device_name",
    "get_device_properties",
    "get_rng_state",
    "get_rng_state_all",
    "init",
    "initial_seed",
    "is_available",
    "is_bf16_supported",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "max_memory_reserved",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "memory_stats",
    "metrics",
    "reset_accumulated_memory_stats",
    "reset_metrics",
    "reset_peak_memory_stats",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "set_stream",
    "stream",
    "strict",
    "synchronize",
    "to_jax",
]
