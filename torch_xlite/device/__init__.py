"""What PyTorch finds as `torch.xlite`. It is shaped like `torch.cuda`."""

from torch_xlite.device.devices import (
    _is_in_bad_fork,
    current_device,
    device,
    device_count,
    get_amp_supported_dtype,
    is_available,
    is_initialized,
    set_device,
    synchronize,
)
from torch_xlite.device.modes import blocking, strict
from torch_xlite.device.random import (
    get_rng_state,
    manual_seed,
    manual_seed_all,
    set_rng_state,
)
from torch_xlite.runtime.metrics import Metrics, metrics, reset_metrics

# torch.utils.checkpoint replays a device's RNG state only if this is true, and raises if it turns
# true midway. Generators live on the host, so they are always ready.
_initialized = True

__all__ = [
    "Metrics",
    "_is_in_bad_fork",
    "blocking",
    "current_device",
    "device",
    "device_count",
    "get_amp_supported_dtype",
    "get_rng_state",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "metrics",
    "reset_metrics",
    "set_device",
    "set_rng_state",
    "strict",
    "synchronize",
]
