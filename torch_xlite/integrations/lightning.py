"""Lightning: `Trainer(strategy=XliteStrategy(device))`. The package itself never imports this."""

from typing import Any

import torch
from lightning.pytorch.strategies import SingleDeviceStrategy

from torch_xlite.device.devices import DeviceLike, index_of
from torch_xlite.integrations.lightning_trainer import accelerator_of

XliteAccelerator = accelerator_of("lightning.pytorch")


class XliteStrategy(SingleDeviceStrategy):
    """Trains on one xlite device."""

    def __init__(self, device: DeviceLike = None, **options: Any) -> None:
        super().__init__(torch.device("xlite", index_of(device)), XliteAccelerator(), **options)
