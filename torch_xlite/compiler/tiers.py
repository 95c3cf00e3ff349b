"""Chooses how a graph runs: as a loaded program, a stored one, a new one, or op by op.

Some loops never repeat a shape, such as generation with a growing cache. Graphs with the same
sequence of ops therefore share a budget: a compile spends it, and runs of their programs earn it
back. Without budget, a graph runs op by op until it has recurred often enough to pay. Only counts
decide, never the clock, so a program takes the same course every time.
"""

import dataclasses
import functools
import weakref
from collections import Counter

from torch_xlite.compiler import disk
from torch_xlite.compiler.cache import programs
from torch_xlite.compiler.graph import Graph
from torch_xlite.compiler.interpreter import interpreted
from torch_xlite.compiler.program import Program, compile_graph
from torch_xlite.runtime import observers
from torch_xlite.runtime.platform import Device

COMPILE_COST = 16
"""The runs that pay for one compile."""
FULL_BUDGET = 3 * COMPILE_COST
RECURRENCES = 48
"""The runs op by op after which a graph is compiled whatever the budget."""
LONG = 64
"""The ops from which a compile takes about a second."""
MAX_REMEMBERED = 4096


@dataclasses.dataclass
class _Family:
    """The graphs that have one sequence of ops."""

    budget: int = FULL_BUDGET
    recurrences: Counter[int] = dataclasses.field(default_factory=Counter)


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def _family(ops: int) -> _Family:
    return _Family()


_families: weakref.WeakKeyDictionary[Program, _Family] = weakref.WeakKeyDictionary()


def loaded(graph: Graph, device: Device) -> Program | None:
    program = programs.get(device.index, graph)
    family = program and _families.get(program)
    if family and family.budget < FULL_BUDGET:
        family.budget += 1
    return program


def obtain(graph: Graph, device: Device, must_compile: bool) -> Program:
    """A program for a graph that has none loaded."""
    family = _family(hash(tuple(signature.op for signature in graph.signatures)))
    if len(family.recurrences) >= MAX_REMEMBERED:
        family.recurrences.clear()
    shapes = hash(graph.signatures)
    seen = family.recurrences[shapes]
    # A long compile is staked on shapes that may never return only if the last ones paid.
    needed = COMPILE_COST if seen or len(graph.signatures) < LONG else FULL_BUDGET
    pays = family.budget >= needed or seen >= RECURRENCES
    if not (pays or must_compile or device.platform != "cpu"):
        family.recurrences[shapes] += 1
        return interpreted(graph, device, compiled)
    family.recurrences[shapes] = 1
    family.budget = max(0, family.budget - COMPILE_COST)
    program = compiled(graph, device)
    _families[program] = family
    return program


def compiled(graph: Graph, device: Device) -> Program:
    program = programs.get(device.index, graph)
    if program is None:
        program = disk.load(graph, device)
        if program is None:
            with observers.compiling(len(graph.signatures)):
                program = compile_graph(graph, device)
            disk.store(graph, device, program)
        if not any(check.transient for check in program.checks):
            programs.add(device.index, graph, program)
    return program


def forget() -> None:
    """Unload every program and restore every budget."""
    programs.clear()
    _family.cache_clear()
