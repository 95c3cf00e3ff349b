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
from torch_xlite.runtime.metrics import Metrics, metrics, reset_metrics

# torch.utils.checkpoint replays a device's RNG state only if this is true, and raises if it turns
# true midway. Generators live on the host, so they are always ready.
_initialized = True

__all__ = [
    "Metrics",
    "_is_in_bad_fork",
    "blocking",
    "current_device",
    "default_generators",
    "device",
    "device_count",
    "get_amp_supported_dtype",
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "is_available",
    "is_initialized",
    "manual_seed",
    "manual_seed_all",
    "metrics",
    "reset_metrics",
    "seed",
    "seed_all",
    "set_device",
    "set_rng_state",
    "set_rng_state_all",
    "strict",
    "synchronize",
]
