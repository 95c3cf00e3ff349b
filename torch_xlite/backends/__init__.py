"""All that knows a platform. `portable.Backend` is the interface.

XLA starts at the first allocation. A process cannot fork safely after that, so nothing that a
CPU-only program reaches may start it.
"""

import functools
import importlib.util
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax

from torch_xlite import _compat
from torch_xlite.backends.cpu.backend import CpuBackend
from torch_xlite.backends.gpu.backend import GpuBackend
from torch_xlite.backends.portable import Backend
from torch_xlite.runtime import environment, modes
from torch_xlite.runtime.process import process

_BACKENDS: dict[str, type[Backend]] = {"cpu": CpuBackend, "gpu": GpuBackend, "portable": Backend}

host_kernel = CpuBackend.host_kernel
"""How an op runs at once, on a backend that `interprets`."""


def start(index: int) -> Backend:
    """The backend of a device: that of JAX's platform, unless `XLITE_BACKEND` names another."""
    process.refuse_bad_fork()
    name = os.environ.get("XLITE_BACKEND") or _default_name()
    if name not in _BACKENDS:
        raise ValueError(f"XLITE_BACKEND must be 'cpu', 'gpu' or 'portable', but is {name!r}")
    known = {"all"}.union(*(backend.switches() for backend in _BACKENDS.values()))
    if unknown := modes.disabled - known:
        raise ValueError(f"XLITE_DISABLE has {sorted(unknown)}, but takes only {sorted(known)}")
    process.has_device = True
    return (
        CpuBackend.of(index) if name == "cpu" else _BACKENDS[name](index, _local_devices()[index])
    )


def export(
    function: Callable[..., Any], platforms: Sequence[str] | None, args: Any, kwargs: Any
) -> jax.export.Exported:
    """A function of arrays, traced with the portable rules."""
    with Backend(0, _local_devices()[0]).settings():
        return jax.export.export(jax.jit(function), platforms=platforms)(*args, **kwargs)


def device_count() -> int:
    """The number of devices. PyTorch asks at every backward pass, so this never starts JAX."""
    if _compat.jax_has_started():
        return len(_local_devices())
    if (
        _has_plugins()
        and jax.config.values["jax_platforms"] != "cpu"
        and (found := _accelerators())
    ):
        return found
    if (configured := _compat.configured_cpu_devices()) > 0:
        return configured
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(flag[1]) if flag else 1


_accelerators = functools.cache(_compat.count_accelerators)


@functools.cache
def _has_plugins() -> bool:
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def _default_name() -> str:
    if not _has_plugins() or (device := _local_devices()[0]).platform == "cpu":
        return "cpu"
    return "gpu" if "cuda" in device.client.platform_version else "portable"


def _local_devices() -> list[Any]:
    # JAX reads this as it starts. By default it would take three quarters of a GPU at once.
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    with environment.variable(name, os.environ.get(name, "false")):
        return jax.local_devices()
