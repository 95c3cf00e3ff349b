"""The JAX platform: devices, dtypes, buffers and counts of what ran."""
