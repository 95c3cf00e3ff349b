"""Memory for programs' intermediate values on the CPU, kept from one run to the next.

XLA takes each run's scratch memory from malloc, which maps a large block afresh every time, and
faulting its pages in costs a fifth of a training step. But XLA also keeps intermediate values in
the buffer of any output that is not yet computed. So a program gets spare buffers as donated
inputs, and gives them back as outputs that it "computes" last, with a call that does nothing.
"""

import functools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array

from torch_xlite import _C

_TARGET = "xlite_nothing"

jax.ffi.register_ffi_target(_TARGET, _C.NOTHING_HANDLER, platform="cpu")


def specs(sizes: Iterable[int]) -> list[jax.ShapeDtypeStruct]:
    return [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes]


def undefined(sizes: Sequence[int], after: Sequence[Array] = ()) -> Sequence[Array]:
    """Buffers of these sizes that nothing writes, made once the arrays `after` are computed."""
    return jax.ffi.ffi_call(_TARGET, specs(sizes))(*after)


class Scratch:
    """The spare buffers of one device that no program is using."""

    def __init__(self, device: Any) -> None:
        self._device = device
        self._idle: dict[int, list[Array]] = defaultdict(list)

    def take(self, sizes: Sequence[int]) -> list[Array]:
        idle = self._idle
        taken = [idle[size].pop() if idle[size] else None for size in sizes]
        if any(buffer is None for buffer in taken):
            self.clear()  # So that no more is ever kept than one program has needed.
            self._device.ensure_room(sum(size for size, got in zip(sizes, taken) if got is None))
        return [
            _allocator(self._device, size).execute([])[0] if buffer is None else buffer
            for size, buffer in zip(sizes, taken)
        ]

    def give_back(self, sizes: Sequence[int], buffers: Sequence[Array]) -> None:
        for size, buffer in zip(sizes, buffers):
            self._idle[size].append(buffer)

    def clear(self) -> None:
        self._idle.clear()


@functools.cache  # Sizes are powers of two.
def _allocator(device: Any, size: int) -> Any:
    """A program that gives a buffer which XLA owns, and so can donate, and touches none of it."""
    with device.settings():
        return jax.jit(lambda: undefined([size])).lower().compile().runtime_executable()
