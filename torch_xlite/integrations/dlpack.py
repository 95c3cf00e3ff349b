"""DLPack. PyTorch would export a slot's address, behind which there is no memory."""

import functools
from typing import Any

import torch
from torch.utils import dlpack

from torch_xlite.ir.calls import on_device

_REFUSAL = (
    "An xlite tensor has no memory to share through DLPack. Export `tensor.cpu()`, or use "
    "`torch.xlite.to_jax(tensor)`."
)


def install() -> None:
    """Wrap the exporters, since they ask the backend nothing."""
    tensor_class: Any = torch.Tensor
    locate = tensor_class.__dlpack_device__

    @functools.wraps(locate)
    def device_of(tensor: torch.Tensor) -> Any:
        if on_device(tensor):
            return dlpack.DLDeviceType.kDLExtDev, tensor.device.index
        return locate(tensor)

    tensor_class.__dlpack_device__ = device_of
    for name in ("_to_dlpack", "_to_dlpack_versioned"):  # `Tensor.__dlpack__` ends in these.
        setattr(torch._C, name, _guarded(getattr(torch._C, name)))
    torch.to_dlpack = dlpack.to_dlpack = torch._C._to_dlpack


def _guarded(export: Any) -> Any:
    @functools.wraps(export)
    def guarded(data: torch.Tensor, **options: Any) -> Any:
        if isinstance(data, torch.Tensor) and on_device(data):
            to_host = options.get("dl_device") == (dlpack.DLDeviceType.kDLCPU, 0)
            if not to_host or options.get("copy") is False:
                raise BufferError(_REFUSAL)
            data = data.cpu()
        return export(data, **options)

    return guarded
