"""The default generator of each device. Nothing here waits for the device or flushes its tape."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch

from torch_xlite import _C
from torch_xlite.device.devices import DeviceLike, device_count, index_of


class _DefaultGenerators(Sequence[torch.Generator]):
    """One for each device. A tuple would have to count the devices at import."""

    def __len__(self) -> int:
        return device_count()

    def __getitem__(self, index: Any) -> Any:
        return tuple(map(_C.default_generator, range(len(self))))[index]


default_generators = _DefaultGenerators()


def _generator(device: DeviceLike = None) -> torch.Generator:
    return _C.default_generator(index_of(device))


def manual_seed(seed: int) -> None:
    """Seed the current device."""
    _generator().manual_seed(int(seed))


def manual_seed_all(seed: int) -> None:
    """Seed every device."""
    for index in range(_C.MAX_DEVICES):
        _C.default_generator(index).manual_seed(int(seed))


def seed() -> None:
    """Seed the current device from the operating system's randomness."""
    _generator().seed()


def seed_all() -> None:
    """Give every device one seed from the operating system's randomness."""
    manual_seed_all(_generator().seed())


def initial_seed() -> int:
    """The current device's seed."""
    return _generator().initial_seed()


def get_rng_state(device: DeviceLike = "xlite") -> torch.Tensor:
    """The device's seed and offset, as 16 bytes on the CPU."""
    return _generator(device).get_state()


def set_rng_state(new_state: torch.Tensor, device: DeviceLike = "xlite") -> None:
    """Restore a state from `get_rng_state`."""
    _generator(device).set_state(new_state)


def get_rng_state_all() -> list[torch.Tensor]:
    """The state of each device."""
    return [generator.get_state() for generator in default_generators]


def set_rng_state_all(new_states: Iterable[torch.Tensor]) -> None:
    """Restore the states from `get_rng_state_all`."""
    for index, state in enumerate(new_states):
        set_rng_state(state, index)
