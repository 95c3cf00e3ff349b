"""Registers xlite before PyTorch's test machinery looks for devices."""

import os

# Tests count compiles, so they must not see the user's cache. Those of the cache set their own.
os.environ["XLITE_CACHE_DIR"] = ""

import jax

import torch_xlite  # noqa: F401

jax.config.update("jax_num_cpu_devices", 2)
