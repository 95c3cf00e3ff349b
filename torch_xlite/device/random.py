"""The default generator of each device."""

import torch

from torch_xlite import _C
from torch_xlite.device.devices import DeviceLike, index_of


def manual_seed(seed: int) -> None:
    """Seed the current device."""
    _C.default_generator(index_of(None)).manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device."""
    for index in range(_C.MAX_DEVICES):
        _C.default_generator(index).manual_seed(int(seed))


def get_rng_state(device: DeviceLike = "xlite") -> torch.Tensor:
    """The device's seed and offset, as 16 bytes on the CPU."""
    return _C.default_generator(index_of(device)).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "xlite") -> None:
    """Restore a state from `get_rng_state`."""
    _C.default_generator(index_of(device)).set_state(new_state)
