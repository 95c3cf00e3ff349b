"""The values of one device's slots."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import jax
import numpy as np

from torch_xlite.compiler.graph import Stored
from torch_xlite.runtime.dtypes import Spec
from torch_xlite.runtime.platform import Device

Failure = Callable[[], Exception]
"""Makes the error that a lost value raises."""


class HostIndices(NamedTuple):
    """Integers that were uploaded and have not been written since."""

    values: np.ndarray
    low: int
    high: int


@functools.lru_cache(maxsize=4096)
def stored_as(spec: Spec, shared: bool = False) -> Stored:
    """Equal values are mostly one object, which makes comparing graphs quick."""
    return Stored(spec, shared)


class Store:
    """A slot that is missing here was never written. The tape's lock guards all of it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.arrays: dict[int, jax.Array] = {}
        self.stored: dict[int, Stored] = {}
        self.failures: dict[int, Failure] = {}
        self.indices: dict[int, HostIndices] = {}

    def put(self, slot: int, array: jax.Array, shared: bool = False) -> None:
        stored = stored_as(Spec(array.shape, array.dtype), shared)
        # No call comes between these, so no signal handler can either.
        self.arrays[slot], self.stored[slot] = array, stored

    def upload(self, slot: int, host: np.ndarray) -> None:
        """Replace the slot's value by `host`, which nobody may write to again."""
        self.drop([slot])
        self.put(slot, self.device.put(host))
        if host.dtype.kind in "iu" and host.itemsize >= 4:
            self.indices[slot] = HostIndices(host, int(host.min()), int(host.max()))

    def value(self, slot: int) -> jax.Array | None:
        """The slot's array, which the next flush may donate. Raises if the value was lost."""
        if slot in self.failures:
            raise self.failures[slot]()
        return self.arrays.get(slot)

    def share(self, slot: int) -> jax.Array | None:
        """The slot's array, which is never donated from now on."""
        if (array := self.value(slot)) is not None:
            self.put(slot, array, shared=True)
        return array

    def download(self, slot: int) -> np.ndarray | None:
        """The slot's value, which on the CPU is a view of XLA's buffer."""
        array = self.value(slot)
        return None if array is None else np.asarray(array, order="C")

    def fail(self, slots: Iterable[int], failure: Failure) -> None:
        """Lose the values of these slots. Each raises when it is read, until it is overwritten."""
        for slot in slots:
            # It keeps a value, so that a program takes it as an input and passes the failure on.
            self.upload(slot, np.zeros(1, np.int8))
            self.failures[slot] = failure

    def drop(self, slots: Iterable[int]) -> None:
        slots = set(slots)
        for table in (self.stored, self.arrays, self.failures, self.indices):
            for slot in table.keys() & slots:
                del table[slot]
