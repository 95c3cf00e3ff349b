"""Registers xlite before PyTorch's test machinery looks for devices."""

import os

# Tests count compiles, so they must not see the user's cache. Those of the cache set their own.
os.environ["XLITE_CACHE_DIR"] = ""

import jax

from torch_xlite.backends.cpu.backend import CpuBackend

jax.config.update("jax_num_cpu_devices", 2)
# Or the step at which a loop is compiled would depend on the machine.
CpuBackend.has_spare_core = lambda _: False
