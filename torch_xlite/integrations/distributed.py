"""Lets Gloo groups take xlite tensors. The collectives themselves are in csrc/collectives.cpp."""

import datetime

import torch
import torch.distributed as dist


def install() -> None:
    dist.Backend.backend_capability[dist.Backend.GLOO].append("xlite")
    # With no backend named, PyTorch would set up the accelerator's alone, and leave out the CPU's.
    dist.Backend.register_backend("xlite", _create_group, devices=["cpu", "xlite"])


def _create_group(
    store: dist.Store, rank: int, size: int, timeout: datetime.timedelta
) -> dist.ProcessGroup:
    group, kind = dist.ProcessGroup(store, rank, size), dist.ProcessGroup.BackendType.GLOO
    gloo = dist.ProcessGroupGloo(store, rank, size, timeout)
    group._set_default_backend(kind)
    for device in ("cpu", "xlite"):
        group._register_backend(torch.device(device), kind, gloo)
    return group
