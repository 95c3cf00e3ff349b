"""A function of tensors as a function of JAX arrays, by recording its ops once."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite import _C
from torch_xlite.backends.portable import Backend
from torch_xlite.compiler.emit import emit
from torch_xlite.graph.decompose import place_of
from torch_xlite.graph.tape import Capture, Tape
from torch_xlite.ir import layout, ops
from torch_xlite.ir.graph import Graph, Stored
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

    def __call__(
        self, arrays: Sequence[Array], words: Array | None
    ) -> tuple[list[Array], list[tuple[Check, Array]]]:
        """Its results, and its checks with their verdicts."""
        storages = {slot: jnp.asarray(value) for slot, value in self.constants.items()}
        for place, array in zip(self.inputs, arrays, strict=True):
            if place is not None:
                storages[place.slot] = layout.write(None, place.layout, 0, array)
        nodes = Backend.patterns.apply(ops.build(self.graph))
        storages, found = emit(nodes, self.graph, storages, words)
        return [layout.read(storages.get(slot), where) for slot, where, _ in self.outputs], found


class Recording(NamedTuple):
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

    def others(self) -> list[int]:
        """The slots that it may read, and that are neither inputs nor its own results."""
        known, found = {place.slot for place in self.inputs}, []
        for signature, slots, _, _ in self.capture.entries:
            patched = (operand for operand in signature.written if not operand.layout.whole)
            found += [
                s for o in (*signature.read, *patched) if (s := slots[o.position]) not in known
            ]
            known.update(slots[o.position] for o in (*signature.read, *signature.written))
        return list(dict.fromkeys(found))

    def subgraph(self, constants: dict[int, np.ndarray]) -> Subgraph:
        """With these values for the `others`. Those that are left out hold zeros."""
        stored = {slot: Stored(Spec(value.shape, value.dtype)) for slot, value in constants.items()}
        stored |= {
            slot: Stored(layout.stored_spec(where))
            for slot, where, _ in self.inputs
            if not where.empty
        }
        kept, entries = {place.slot for place in self.outputs}, self.capture.entries
        signatures, slots = tuple(entry[0] for entry in entries), (entry[1] for entry in entries)
        graph, numbers = Graph.of(signatures, slots, stored.get, lambda slot: slot not in kept)

        def numbered(place: Place) -> Place:
            return place._replace(slot=numbers.get(place.slot, -1))

        inputs = (
            numbered(p) if p.slot in numbers and p.slot in stored else None for p in self.inputs
        )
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
