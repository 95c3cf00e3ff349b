"""Within a program, an op that depends on a failed check overwrites nothing.

Each write to a tensor that outlives the program chooses between the old and the new storage. Where
the write touches only part of the storage, the choice moves into it, so that it stays cheap.
`graph.failures` follows the same dependences on the host, once it has the verdicts.
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from torch_xlite.ir import primitives
from torch_xlite.ir.bits import fit, reinterpret
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.primitives import Node, Value
from torch_xlite.lowering.checks import PASSED, Check

_MOVES = ("reshape", "squeeze", "bitcast_convert_type", "transpose")

_keep = core.Primitive("xlite_keep")
"""Of (failed, before, after). `resolve` replaces it, once it can see what computes `after`."""
_keep.def_abstract_eval(lambda failed, before, after: after)


class Guards:
    """The checks that each entry depends on, as a mask of their places in `found`."""

    def __init__(self, graph: Graph, found: list[tuple[Check, Array]]) -> None:
        self._entries, self._found = graph.entries(), found
        self._of_entries: list[int] = []
        self._of_slots: dict[int, int] = {}
        self._assigned = 0
        self._failed = functools.cache(self._any_failed)

    def keep(self, entry: int, before: Array, after: Array, born: int | None) -> Array:
        """The storage after an entry, all of whose checks have been made."""
        if not self._found:
            return after
        while len(self._of_entries) <= entry:
            self._follow(*next(self._entries)[:2])
        causes = self._of_entries[entry]
        if not causes & ~(0 if born is None else self._of_entries[born]):
            return after
        before = fit(reinterpret(before, after.dtype), after.shape)
        return _keep.bind(self._failed(causes), before, after)

    def _follow(self, signature: Any, slots: tuple[int, ...]) -> None:
        read = (self._of_slots.get(slots[operand.position], 0) for operand in signature.read)
        causes = functools.reduce(operator.or_, read, 0)
        for check, _ in self._found[self._assigned :]:
            if check.entry > len(self._of_entries):
                break
            causes, self._assigned = causes | 1 << self._assigned, self._assigned + 1
        for operand in signature.written:
            slot = slots[operand.position]
            rest = 0 if operand.layout.whole else self._of_slots.get(slot, 0)
            self._of_slots[slot] = causes | rest
        self._of_entries.append(causes)

    def _any_failed(self, causes: int) -> Array:
        last = causes.bit_length() - 1
        failed, others = self._found[last][1] != PASSED, causes ^ 1 << last
        return failed | self._failed(others) if others else failed


def resolve(program: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """The program with plain operations for its guards."""
    if not any(eqn.primitive is _keep for eqn in program.jaxpr.eqns):
        return program

    def form(node: Node) -> Sequence[Any]:
        return [_choice(node)] if node.eqn.primitive is _keep else node.again()

    flat = primitives.flatten(program, primitives.leaves_channels_last)
    return jax.make_jaxpr(lambda *arrays: primitives.emit(flat, arrays, form))(*program.in_avals)


def _choice(guard: Node) -> Array:
    (failed, before, after), (_, old, value) = guard.arrays, guard.inputs
    origins = {old}
    while old.producer and old.producer.name in _MOVES:
        origins.add(old := old.producer.inputs[0])
    steps: list[Node] = []
    while value not in origins and _is_step(value):
        assert value.producer is not None
        steps.append(value.producer)
        value = value.producer.inputs[0]
    if value not in origins or all(step.name in _MOVES for step in steps):
        return lax.select(failed, before, after)
    storage = value.array
    for step in reversed(steps):
        storage = _unless(failed, step, storage)
    return storage


def _is_step(value: Value) -> bool:
    """Whether the value is its first operand, rearranged or changed at some indices."""
    node = value.producer
    if node is not None and node.name.startswith("scatter"):
        return node.inputs[1].aval.shape[-1] > 0
    return node is not None and node.name in (*_MOVES, "dynamic_update_slice")


def _unless(failed: Array, step: Node, storage: Array) -> Array:
    _, *rest = step.arrays
    if step.name in _MOVES:
        return step.bind(storage)[0]
    if step.name == "dynamic_update_slice":
        part, *corner = rest
        old = lax.dynamic_slice(storage, corner, part.shape, allow_negative_indices=False)
        return step.bind(storage, lax.select(failed, old, part), *corner)[0]
    outside = jnp.where(failed, -1, lax.convert_element_type(rest[0], np.int64))
    dropped = {"mode": lax.GatherScatterMode.FILL_OR_DROP, "unique_indices": False}
    return step.bind(storage, outside, rest[1], **dropped)[0]
