"""A function of tensors as a function of JAX arrays, by recording its ops once."""

import dataclasses
import functools
import hashlib
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite import _C
from torch_xlite.backends.portable import Backend
from torch_xlite.compiler.emit import emit
from torch_xlite.graph.functions import place_of
from torch_xlite.graph.tape import Capture, Tape
from torch_xlite.ir import layout, ops
from torch_xlite.ir.graph import Graph, Stored
from torch_xlite.ir.layout import Layout
from torch_xlite.ir.signature import Place
from torch_xlite.lowering.checks import Check
from torch_xlite.runtime import modes
from torch_xlite.runtime.dtypes import Spec


class Subgraph(NamedTuple):
    """Its places are by the graph's numbers. An input that it never uses is None."""

    graph: Graph
    inputs: tuple[Place | None, ...]
    outputs: tuple[Place, ...]
    constants: dict[int, np.ndarray]

    def digest(self) -> str:
        """Equal for equal ones, in every process."""
        constants = [
            (slot, x.dtype.name, x.shape, x.tobytes()) for slot, x in self.constants.items()
        ]
        digests = [signature.digest for signature in self.graph.signatures]
        parts = digests, self.graph.slots, self.inputs, self.outputs, constants
        return hashlib.sha256(repr(parts).encode()).hexdigest()

    def __call__(
        self, arrays: Sequence[Array], words: Any
    ) -> tuple[list[Array], list[tuple[Check, Array]]]:
        """Its results, and its checks with their verdicts."""
        storages = {slot: jnp.asarray(value) for slot, value in self.constants.items()}
        for place, array in zip(self.inputs, arrays, strict=True):
            if place is not None:
                storages[place.slot] = layout.write(None, place.layout, 0, array)
        nodes = Backend.patterns.apply(ops.build(self.graph))
        storages, found = emit(nodes, self.graph, storages, words)
        return [layout.read(storages.get(slot), where) for slot, where, _ in self.outputs], found


@dataclasses.dataclass
class Recording:
    """The ops of one call, which have not run."""

    capture: Capture
    inputs: list[Place]
    outputs: list[Place]

    @property
    def words(self) -> bytes:
        return b"".join(entry[2] for entry in self.capture.entries)

    @property
    def draws(self) -> bool:
        return any(entry[0].random for entry in self.capture.entries)

    @property
    def mutates(self) -> bool:
        """Whether it writes to a tensor that it has not made."""
        given = {place.slot for place in (*self.inputs, *self.others)}
        oldest = min((place.slot for place in self.inputs), default=0)
        written = (entry[1][o.position] for entry in self.capture.entries for o in entry[0].mutated)
        return any(slot in given or slot < oldest for slot in written)

    @functools.cached_property
    def others(self) -> list[Place]:
        """The storages that it reads and has neither been given nor made."""
        known, found = {*self.capture.constants, *(place.slot for place in self.inputs)}, {}
        for signature, slots, _, _ in self.capture.entries:
            patched = (operand for operand in signature.written if not operand.layout.whole)
            for position, where, *_ in (*signature.read, *patched):
                if slots[position] not in known and not where.empty:
                    size = where.nbytes // where.dtype.itemsize
                    found[slots[position]] = Layout(where.dtype, (size,), (1,), where.nbytes)
                    known.add(slots[position])
            known.update(slots[operand.position] for operand in signature.written)
        return [Place(*each) for each in found.items()]

    def subgraph(self) -> Subgraph:
        """It takes the inputs, and then the `others`."""
        constants, given = self.capture.constants, [*self.inputs, *self.others]
        stored = {slot: Stored(Spec(value.shape, value.dtype)) for slot, value in constants.items()}
        stored |= {
            p.slot: Stored(layout.stored_spec(p.layout)) for p in given if not p.layout.empty
        }
        kept, entries = {place.slot for place in self.outputs}, self.capture.entries
        signatures, slots = tuple(entry[0] for entry in entries), (entry[1] for entry in entries)
        graph, numbers = Graph.of(signatures, slots, stored.get, lambda slot: slot not in kept)

        def numbered(place: Place) -> Place:
            return place._replace(slot=numbers.get(place.slot, -1))

        inputs = (numbered(p) if p.slot in numbers and p.slot in stored else None for p in given)
        used = {numbers[slot]: value for slot, value in constants.items() if slot in numbers}
        return Subgraph(graph, tuple(inputs), tuple(map(numbered, self.outputs)), used)


def record(
    tape: Tape, function: Callable[..., Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]
) -> Recording:
    """Call the function on tensors that are whole storages, and set its ops aside.

    It raises `NeedsValues` if it reads a value that one of its ops or inputs decides.
    """

    def call() -> list[Place]:
        return [place_of(result.clone()) for result in function(*inputs)]

    with modes.strict.on():
        capture, outputs = _C.on_tape(list(inputs), lambda: tape.captured(call))
    return Recording(capture, list(map(place_of, inputs)), outputs)
