"""Copies between xlite and other devices. Neither side ever sees the other's later writes."""

from typing import Any

import numpy as np
import torch

from torch_xlite import _C
from torch_xlite.graph.call import Call, Plan
from torch_xlite.graph.host import view_like
from torch_xlite.graph.tape import tapes
from torch_xlite.ir.calls import on_device
from torch_xlite.ir.layout import Layout, read_host, stored_spec
from torch_xlite.runtime.dtypes import storage_dtype
from torch_xlite.runtime.host import CPU, storage_over


def copy(arguments: tuple[Any, ...]) -> tuple[torch.Tensor]:
    """`copy_`, where the two tensors are on different devices."""
    target, source, _ = arguments
    if on_device(target):
        _upload(target, source)
    else:
        _download(target, source)
    return (target,)


def plan_item(call: Call) -> Plan:
    """`_local_scalar_dense`, which is behind `item()`, `bool()` and `float()`."""
    layout, read = Layout.of(call.arguments[0])._replace(shape=(), strides=()), call.tape.read
    if call.arguments[0].numel() == 0 or layout.dtype == torch.complex32:
        return Plan(lambda arguments: (torch.ops.aten._local_scalar_dense(arguments[0].cpu()),))

    dtype = storage_dtype(layout.dtype)

    def item(arguments: tuple[torch.Tensor]) -> tuple[Any]:
        value = read(_C.slot(arguments[0]))
        if value is None:
            return (np.zeros(*layout.spec).item(),)
        if value.size == 1 and value.dtype == dtype:
            return (value.item(),)
        return (read_host(value, layout, int(arguments[0].storage_offset())).item(),)

    return Plan(item)


def _download(target: torch.Tensor, source: torch.Tensor) -> None:
    value = tapes[source.device.index].read(_C.slot(source)) if source.numel() else None
    if value is None:
        target.copy_(torch.zeros((), dtype=source.dtype).expand(source.shape))
    else:
        _C.transfer(target, view_like(source, storage_over(value)))


def _upload(target: torch.Tensor, source: torch.Tensor) -> None:
    # JAX may keep or read the host's memory later, so it gets a copy that nobody else has.
    private = _C.transfer(torch.empty_like(target, device=CPU), source)
    if target.numel() and not _try_upload(target, private):
        fresh = torch.empty_like(target)
        _C.on_tape([fresh], lambda: _try_upload(fresh, private))
        target.copy_(fresh)


def _try_upload(target: torch.Tensor, private: torch.Tensor) -> bool:
    layout = Layout.of(target)
    if not layout.whole or layout.conj or layout.neg or layout.nbytes != private.nbytes:
        return False
    spec = stored_spec(layout)
    raw = private.as_strided([private.numel()], [1]).view(torch.uint8).numpy()
    host = raw.view(spec.dtype).reshape(spec.shape)
    return tapes[target.device.index].try_upload(_C.slot(target), host)
