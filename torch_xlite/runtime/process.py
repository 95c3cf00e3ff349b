"""What the process can and cannot do: fork after XLA has started, and take more memory."""

import ctypes
import os

from torch_xlite import _compat


class _Process:
    """Whether this process was forked from one in which XLA was running."""

    def __init__(self) -> None:
        self.has_device = False
        self.in_bad_fork = False
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def _before_fork(self) -> None:
        self._xla_was_running = self.has_device or _compat.jax_has_started()

    def _after_fork(self) -> None:
        self.in_bad_fork = self._xla_was_running

    def refuse_bad_fork(self) -> None:
        if self.in_bad_fork:
            raise RuntimeError(
                "Cannot use xlite in a forked subprocess, because JAX was already running in its "
                "parent. To use xlite with multiprocessing, use the 'spawn' start method."
            )


process = _Process()


def is_out_of_memory(error: Exception) -> bool:
    """Whether NumPy, XLA or PyTorch's CPU allocator raised this for want of memory."""
    signs = "RESOURCE_EXHAUSTED", "Out of memory", "DefaultCPUAllocator"
    return isinstance(error, MemoryError) or any(sign in str(error) for sign in signs)


def trim_heap() -> None:
    """Give what was freed within malloc's heaps back to the system."""
    ctypes.CDLL(None).malloc_trim(0)
