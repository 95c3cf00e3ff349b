"""The methods of a storage whose C++ reaches it by address. Pickle and legacy files use them."""

from typing import Any

import torch

_Base: Any = torch._C.StorageBase


def install() -> None:
    storage_class: Any = torch.UntypedStorage
    storage_class._write_file = _write_file
    storage_class._set_from_file = _set_from_file
    storage_class._byteswap = _byteswap


def _write_file(storage: torch.UntypedStorage, *arguments: Any) -> None:
    _Base._write_file(storage.cpu() if storage.device.type == "xlite" else storage, *arguments)


def _set_from_file(storage: torch.UntypedStorage, *arguments: Any) -> Any:
    if storage.device.type != "xlite":
        return _Base._set_from_file(storage, *arguments)
    return storage.copy_(_Base._set_from_file(torch.UntypedStorage(storage.nbytes()), *arguments))


def _byteswap(storage: torch.UntypedStorage, itemsize: int) -> None:
    host = storage.cpu() if storage.device.type == "xlite" else storage
    _Base._byteswap(host, itemsize)
    if host is not storage:
        storage.copy_(host)
