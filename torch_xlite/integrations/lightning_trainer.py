"""Lightning's `Trainer(accelerator="xlite")`, under both of its package's names.

The registry takes an accelerator. But the Trainer would then still choose the CPU for a single
device, CUDA's autocast, and a CUDA stream for DDP.
"""

import functools
import importlib
from typing import Any

import torch

from torch_xlite import device as xlite
from torch_xlite.device.devices import DeviceLike
from torch_xlite.integrations.imports import after_import, replace


def install() -> None:
    for package in ("lightning.pytorch", "pytorch_lightning"):
        after_import(package, functools.partial(_extend, package))


@functools.cache
def accelerator_of(package: str) -> Any:
    base: Any = importlib.import_module(f"{package}.accelerators").Accelerator

    class XliteAccelerator(base):
        """What Lightning asks of a kind of device."""

        def __reduce__(self) -> Any:
            return _accelerator, (package,)

        def setup_device(self, device: torch.device) -> None:
            xlite.set_device(device)

        def teardown(self) -> None:
            xlite.empty_cache()

        def get_device_stats(self, device: DeviceLike) -> dict[str, Any]:
            return xlite.memory_stats(device)

        @staticmethod
        def parse_devices(devices: int | str | list[int]) -> list[int]:
            """If there are more processes than devices, they share those."""
            if isinstance(devices, list):
                return devices
            count = xlite.device_count()
            return [rank % count for rank in range(count if int(devices) < 0 else int(devices))]

        @staticmethod
        def get_parallel_devices(devices: list[int]) -> list[torch.device]:
            return [torch.device("xlite", index) for index in devices]

        auto_device_count = staticmethod(xlite.device_count)
        is_available = staticmethod(xlite.is_available)

        @staticmethod
        def name() -> str:
            return "xlite"

    return XliteAccelerator


def _accelerator(package: str) -> Any:
    return accelerator_of(package)()


def _extend(package: str) -> None:
    def load(name: str) -> Any:
        return importlib.import_module(f"{package}.{name}")

    accelerator, strategies = accelerator_of(package), load("strategies")
    connector = load("trainer.connectors.accelerator_connector")._AcceleratorConnector

    def choose_strategy(original: Any, self: Any) -> Any:
        chosen = original(self)
        if isinstance(self.accelerator, accelerator) and not isinstance(chosen, str):
            return strategies.SingleDeviceStrategy(self._parallel_devices[0])
        return chosen

    def choose_precision(original: Any, self: Any) -> Any:
        mixed = self._precision_flag in ("16-mixed", "bf16-mixed")
        if isinstance(self.accelerator, accelerator) and mixed and not self._precision_plugin_flag:
            return load("plugins").MixedPrecision(self._precision_flag, "xlite")
        return original(self)

    def device_ids(original: Any, self: Any) -> list[int] | None:
        return None if self.root_device.type == "xlite" else original(self)

    load("accelerators").AcceleratorRegistry.register("xlite", accelerator, override=True)
    replace(connector, "_choose_strategy", choose_strategy)
    replace(connector, "_check_and_init_precision", choose_precision)
    replace(strategies.DDPStrategy, "determine_ddp_device_ids", device_ids)
