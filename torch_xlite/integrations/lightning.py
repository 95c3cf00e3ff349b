"""Lightning: `Trainer(strategy=XliteStrategy())`. Nothing else in the package imports this."""

from typing import Any

import torch
from lightning.pytorch.accelerators import Accelerator
from lightning.pytorch.strategies import SingleDeviceStrategy

from torch_xlite import device as xlite
from torch_xlite.device.devices import DeviceLike, index_of


class XliteAccelerator(Accelerator):
    """What Lightning asks of a kind of device."""

    def setup_device(self, device: torch.device) -> None:
        xlite.set_device(device)

    def teardown(self) -> None:
        xlite.empty_cache()

    def get_device_stats(self, device: DeviceLike) -> dict[str, Any]:
        return xlite.memory_stats(device)

    @staticmethod
    def parse_devices(devices: int | str | list[int]) -> list[int]:
        return devices if isinstance(devices, list) else list(range(int(devices)))

    @staticmethod
    def get_parallel_devices(devices: list[int]) -> list[torch.device]:
        return [torch.device("xlite", index) for index in devices]

    @staticmethod
    def auto_device_count() -> int:
        return xlite.device_count()

    @staticmethod
    def is_available() -> bool:
        return xlite.is_available()

    @staticmethod
    def name() -> str:
        return "xlite"


class XliteStrategy(SingleDeviceStrategy):
    """Trains on one xlite device. With the accelerator alone, Lightning would choose the CPU."""

    def __init__(self, device: DeviceLike = None, **options: Any) -> None:
        super().__init__(torch.device("xlite", index_of(device)), XliteAccelerator(), **options)
