"""The values of one device's slots."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
import torch

from torch_xlite.backends.portable import Backend
from torch_xlite.ir.graph import Graph, Stored
from torch_xlite.ir.layout import stored_spec
from torch_xlite.runtime.dtypes import Spec


class HostIndices(NamedTuple):
    """Integers that were uploaded and have not been written since."""

    values: np.ndarray
    low: int
    high: int


@functools.lru_cache(maxsize=4096)
def _stored_as(spec: Spec, shared: bool = False) -> Stored:
    """Equal values are mostly one object, which makes comparing graphs quick."""
    return Stored(spec, shared)


class Store:
    """A slot that is on the tape and missing here was never written."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.arrays: dict[int, jax.Array] = {}
        self.stored: dict[int, Stored] = {}
        self.indices: dict[int, HostIndices] = {}
        self.hosts: dict[int, torch.Tensor] = {}
        """The slots that have no array, but a CPU tensor. The C++ kernel adds to these."""

    def put(self, slot: int, array: jax.Array, shared: bool = False) -> None:
        self.arrays[slot] = array
        self.stored[slot] = _stored_as(Spec(array.shape, array.dtype), shared)

    def update(self, slots: list[int], arrays: Sequence[jax.Array], specs: Iterable[Spec]) -> None:
        self.arrays.update(zip(slots, arrays))
        self.stored.update(zip(slots, map(_stored_as, specs)))

    def upload(self, slot: int, host: np.ndarray) -> None:
        """Replace the slot's value by `host`, which nobody may write to again."""
        self.indices.pop(slot, None)
        self.hosts.pop(slot, None)
        self.put(slot, self.backend.put(host))
        if host.dtype.kind in "iu" and host.itemsize >= 4 and host.size:
            self.indices[slot] = HostIndices(host, int(host.min()), int(host.max()))

    def drop(self, slots: set[int]) -> None:
        for slot in self.hosts.keys() & slots if self.hosts else ():
            del self.hosts[slot]
        for slot in slots.intersection(self.arrays) if len(slots) > len(self.arrays) else slots:
            if self.arrays.pop(slot, None) is not None:
                del self.stored[slot]
                self.indices.pop(slot, None)

    def take(self, slots: set[int]) -> list[jax.Array]:
        """Drop these slots, and give those of their arrays that nothing else holds."""
        own = [self.arrays[s] for s in self.arrays.keys() & slots if not self.stored[s].shared]
        self.drop(slots)
        return own

    def resize(self, slot: int, spec: Spec) -> None:
        """Change a slot's spare capacity, on the host, which needs no program for each size."""
        host, new = self.backend.get(self.arrays[slot]), np.zeros(*spec)
        new.reshape(-1)[: host.size] = host.reshape(-1)[: new.size]
        self.put(slot, self.backend.put(new))

    def to_arrays(self, slots: Iterable[int]) -> int:
        """Gives the number that were not arrays yet."""
        for slot in (moved := self.hosts.keys() & slots):
            value = self.backend.from_host(self.hosts[slot])
            self.upload(slot, value) if isinstance(value, np.ndarray) else self.put(slot, value)
            self.hosts.pop(slot, None)
        return len(moved)

    def to_hosts(self, slots: Iterable[int]) -> None:
        for slot in self.arrays.keys() & slots:
            self.hosts[slot] = self.backend.to_host(self.arrays[slot], self.stored[slot].shared)
            del self.arrays[slot], self.stored[slot]
            self.indices.pop(slot, None)

    def move_to(self, backend: Backend) -> None:
        self.arrays = {slot: backend.from_jax(array) for slot, array in self.arrays.items()}
        self.backend.release()
        self.backend = backend

    def restore_dtypes(self, graph: Graph, slots: list[int]) -> bool:
        """Give slots that hold raw bytes, as loaded ones do, the dtype that the graph reads.

        On the host that costs nothing, and in the program it would cost a pass at every run.
        """
        raw = {n for n, stored in enumerate(graph.stored) if stored and stored.spec.dtype == "u1"}
        changed = False
        for signature, numbers, _ in graph.entries() if raw else ():
            for operand in (*signature.read, *signature.written):
                number, spec = numbers[operand.position], stored_spec(operand.layout)
                if number in raw and not operand.layout.empty and not signature.copies_storage:
                    raw.remove(number)
                    host = self.backend.get(self.arrays[slots[number]]).reshape(-1)
                    if spec.dtype.itemsize > 1 and host.size == spec.nbytes:
                        typed = host.view(spec.dtype).reshape(spec.shape)
                        self.put(slots[number], self.backend.put(typed))
                        changed = True
        return changed
