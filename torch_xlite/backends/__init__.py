"""All that knows a platform. `portable.Backend` is the interface.

XLA starts at the first allocation. A process cannot fork safely after that, so nothing that a
CPU-only program reaches may start it.
"""

import functools
import importlib.util
import os
import re
from typing import Any

import jax

from torch_xlite import _compat
from torch_xlite.backends.cpu.backend import CpuBackend
from torch_xlite.backends.portable import Backend
from torch_xlite.runtime import environment, modes
from torch_xlite.runtime.process import process

host_kernel = CpuBackend.host_kernel
"""How an op runs at once, on a backend that `interprets`."""


def start(index: int) -> Backend:
    """The backend of a device: that of JAX's platform, unless `XLITE_BACKEND` names another."""
    process.refuse_bad_fork()
    name = os.environ.get("XLITE_BACKEND") or ("cpu" if _has_only_cpus() else "portable")
    if name not in ("cpu", "portable"):
        raise ValueError(f"XLITE_BACKEND must be 'cpu' or 'portable', but is {name!r}")
    known = {"all", *CpuBackend.switches()}
    if unknown := modes.disabled - known:
        raise ValueError(f"XLITE_DISABLE has {sorted(unknown)}, but takes only {sorted(known)}")
    process.has_device = True
    return CpuBackend.of(index) if name == "cpu" else Backend(index, _local_devices()[index])


def device_count() -> int:
    """The number of devices. JAX is started for this only if it could have an accelerator.

    PyTorch asks at every backward pass.
    """
    if _compat.jax_has_started() or _has_plugins():
        return len(_local_devices())
    if (configured := _compat.configured_cpu_devices()) > 0:
        return configured
    flag = re.search(r"host_platform_device_count=(\d+)", os.environ.get("XLA_FLAGS", ""))
    return int(flag[1]) if flag else 1


@functools.cache
def _has_plugins() -> bool:
    return any(map(importlib.util.find_spec, ("jax_plugins", "libtpu")))


def _has_only_cpus() -> bool:
    return not _has_plugins() or _local_devices()[0].platform == "cpu"


def _local_devices() -> list[Any]:
    # JAX reads this as it starts. By default it would take three quarters of a GPU at once.
    name = "XLA_PYTHON_CLIENT_PREALLOCATE"
    with environment.variable(name, os.environ.get(name, "false")):
        return jax.local_devices()
