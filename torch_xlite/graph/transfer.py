"""Copies between xlite and other devices. Neither side ever sees the other's later writes."""

from typing import Any, cast

import jax
import numpy as np
import torch

from torch_xlite import _C
from torch_xlite.graph.call import Call, Plan
from torch_xlite.graph.host import view_like, without_repeats
from torch_xlite.graph.tape import tapes
from torch_xlite.ir.calls import on_device
from torch_xlite.ir.layout import Layout, read_host, stored_spec
from torch_xlite.runtime.dtypes import storage_dtype
from torch_xlite.runtime.host import CPU, storage_over

MAX_UNASKED_BYTES = 1 << 16
"""What a read may move beyond the elements that it asks for. That takes less than a program."""


def copy(arguments: tuple[Any, ...]) -> tuple[torch.Tensor]:
    """`copy_`, where the two tensors are on different devices."""
    target, source, non_blocking = arguments
    if on_device(target) and on_device(source):
        _send(target, source)
    elif on_device(target):
        _upload(target, source, non_blocking)
    else:
        _download(target, source)
    return (target,)


def plan_item(call: Call) -> Plan:
    """`_local_scalar_dense`, which is behind `item()`, `bool()` and `float()`."""
    layout, read = Layout.of(call.arguments[0])._replace(shape=(), strides=()), call.tape.read
    if call.arguments[0].numel() == 0 or layout.dtype == torch.complex32:
        return Plan(lambda arguments: (torch.ops.aten._local_scalar_dense(arguments[0].cpu()),))

    if _is_small_part(call.arguments[0]):
        return Plan(lambda arguments: (torch.ops.aten._local_scalar_dense(arguments[0].clone()),))

    dtype = storage_dtype(layout.dtype)

    def item(arguments: tuple[torch.Tensor]) -> tuple[Any]:
        value = read(_C.slot(arguments[0]))
        if value is None:
            return (np.zeros(*layout.spec).item(),)
        if value.size == 1 and value.dtype == dtype:
            return (value.item(),)
        return (read_host(value, layout, int(arguments[0].storage_offset())).item(),)

    return Plan(item)


def _is_small_part(x: torch.Tensor) -> bool:
    """Whether to gather its elements on the device, rather than move all of its storage."""
    spare = _C.storage_nbytes(x) - without_repeats(x).nbytes
    return spare > MAX_UNASKED_BYTES and not tapes[x.device.index].backend.interprets


def _send(target: torch.Tensor, source: torch.Tensor) -> None:
    """From one device to another. Unless they are the host, the values never come there."""
    sender, receiver = tapes[source.device.index], tapes[target.device.index]
    if sender.backend.interprets or not source.numel():
        _upload(target, source, False)
        return
    packed = source.clone()
    fresh = torch.empty_like(packed, device=target.device)
    array = sender.share(_C.slot(packed), lambda array: cast(jax.Array, array))
    _C.on_tape([fresh], lambda: receiver.adopt(_C.slot(fresh), array))
    target.copy_(fresh)


def _download(target: torch.Tensor, source: torch.Tensor) -> None:
    if _is_small_part(source):
        source = without_repeats(source).clone().expand(source.shape)
    value = tapes[source.device.index].read(_C.slot(source)) if source.numel() else None
    if value is None:
        target.copy_(torch.zeros((), dtype=source.dtype).expand(source.shape))
    else:
        _C.transfer(target, view_like(source, storage_over(value)))


def _upload(target: torch.Tensor, source: torch.Tensor, non_blocking: bool) -> None:
    # JAX may keep or read the host's memory later, so it gets a copy that nobody else has. As on
    # CUDA, the caller may instead promise to leave pinned memory alone until it has synchronized.
    backend = tapes[target.device.index].backend
    lent = non_blocking and backend.copies_uploads and source.is_cpu and source.is_pinned()
    if (
        lent
        and source.is_floating_point()
        and Layout.of(source)[:6] == Layout.of(target)[:6]
        and Layout.of(source).whole
    ):
        private = source.detach()
    else:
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
