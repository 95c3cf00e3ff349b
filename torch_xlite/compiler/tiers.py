"""Chooses how a graph runs: as a loaded program, a stored one, a new one, or op by op.

Some loops never repeat a shape, such as generation with a growing cache. Graphs with the same
sequence of ops therefore share a budget: a compile spends it, and runs of their programs earn it
back. Without budget, a graph runs op by op until it has recurred often enough to pay. Only counts
decide, never the clock, so a program takes the same course every time.

Often only a few ops change, such as those that touch the cache. The graph is then split, and the
stretches between those ops are compiled once for all shapes.
"""

import dataclasses
import functools
import itertools
import operator
from collections import Counter
from typing import NamedTuple

from torch_xlite.backends.portable import Backend
from torch_xlite.backends.program import Program
from torch_xlite.compiler import disk
from torch_xlite.compiler.build import compile_graph
from torch_xlite.compiler.cache import programs
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.signature import Signature

COMPILE_COST = 16
"""The runs that pay for one compile."""
FULL_BUDGET = 3 * COMPILE_COST
RECURRENCES = 48
"""The runs op by op after which a graph is compiled whatever the budget."""
LONG = 64
"""The ops from which a compile takes about a second."""
MIN_STRETCH = 8
"""The ops in a row that are worth a program of their own."""
MAX_REMEMBERED = 4096


class Part(NamedTuple):
    """Some consecutive ops of a graph."""

    length: int
    changing: bool = False
    """Whether their shapes are not expected to return."""


@dataclasses.dataclass
class _Family:
    """The graphs that have one sequence of ops."""

    budget: int = FULL_BUDGET
    recurrences: Counter[int] = dataclasses.field(default_factory=Counter)
    latest: tuple[Signature, ...] = ()
    """Those of the last graph that had no program."""
    parts: list[Part] = dataclasses.field(default_factory=list)
    """Where that one differed from the one before."""

    def split(self, signatures: tuple[Signature, ...]) -> list[Part]:
        """The parts of a graph, if it is the second in a row to change only in those places."""
        parts: list[Part] = []
        for same, run in itertools.groupby(map(operator.is_, self.latest, signatures)):
            length = len(list(run))
            changing = not same or length < MIN_STRETCH
            if changing and parts and parts[-1].changing:
                length += parts.pop().length
            parts.append(Part(length, changing))
        repeated, self.latest, self.parts = parts == self.parts, signatures, parts
        steady = sum(part.length for part in parts if not part.changing)
        return parts if repeated and len(signatures) / 2 <= steady < len(signatures) else []


@functools.lru_cache(maxsize=MAX_REMEMBERED)
def _family(ops: int) -> _Family:
    return _Family()


def _ops(graph: Graph) -> int:
    return hash(tuple(signature.op for signature in graph.signatures))


def loaded(graph: Graph, backend: Backend) -> Program | None:
    program = programs.get(backend, graph)
    if program is not None and (family := _family(program.family)).budget < FULL_BUDGET:
        family.budget += 1
    return program


def choose(
    graph: Graph, backend: Backend, must_compile: bool, passing: bool
) -> Program | list[Part] | None:
    """For a graph with no loaded program: one, or the parts in which to run it, or None to compile.

    `passing` says that the graph is not expected to return.
    """
    if not graph.signatures:
        return Program((), (), ())
    if passing and not must_compile:
        return _op_by_op(graph)
    family = _family(_ops(graph))
    if len(family.recurrences) >= MAX_REMEMBERED:
        family.recurrences.clear()
    shapes = hash(graph.signatures)
    seen, parts = family.recurrences[shapes], family.split(graph.signatures)
    # A long compile is staked on shapes that may never return only if the last ones paid.
    needed = COMPILE_COST if seen or len(graph.signatures) < LONG else FULL_BUDGET
    pays = not parts and (family.budget >= needed or seen >= RECURRENCES)
    if not (pays or must_compile):
        family.recurrences[shapes] += 1
        return parts or _op_by_op(graph)
    family.recurrences[shapes] = 1
    family.budget = max(0, family.budget - COMPILE_COST)
    return _stored(graph, backend)


def compiled(graph: Graph, backend: Backend) -> Program:
    """The graph's program from a cache, or else a new one."""
    program = programs.get(backend, graph) or _stored(graph, backend)
    if program is None:
        program = compile_graph(graph, backend)
        disk.store(graph, backend, program)
        _keep(graph, backend, program)
    return program


def _stored(graph: Graph, backend: Backend) -> Program | None:
    if (program := disk.load(graph, backend)) is not None:
        _keep(graph, backend, program)
    return program


def _keep(graph: Graph, backend: Backend, program: Program) -> None:
    program.family = _ops(graph)
    programs.add(backend, graph, program)


def _op_by_op(graph: Graph) -> Program:
    results = graph.results()
    inputs = tuple(slot for slot, stored in enumerate(graph.stored) if stored)
    return Program(inputs, tuple(results), tuple(results.values()), interpreted=True)
