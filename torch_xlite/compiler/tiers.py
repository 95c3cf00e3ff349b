"""Gets a graph's program: a loaded one, a stored one or a new one, whole or in blocks."""

from torch_xlite.backends.portable import Backend
from torch_xlite.backends.program import Program, Stage
from torch_xlite.compiler import blocks, disk
from torch_xlite.compiler.build import compile_graph
from torch_xlite.compiler.cache import programs
from torch_xlite.ir.graph import Graph
from torch_xlite.lowering.checks import OpFailed


def compiled(graph: Graph, backend: Backend) -> Program:
    if (program := programs.get(backend, graph)) is not None:
        return program
    parts = blocks.split(graph)
    if len(parts) <= 1:
        return _whole(graph, backend)
    program = _in_blocks(graph, parts, backend)
    programs.add(backend, graph, program)
    return program


def op_by_op(graph: Graph, backend: Backend) -> Program:
    """A row of programs of one op, which other graphs share. It is not cached as the graph's."""
    return _in_blocks(graph, blocks.single_ops(graph), backend)


def unfolded(graph: Graph, backend: Backend) -> Program:
    """A faster program for a graph that has one in blocks. That one keeps it, as its `better`."""
    program, parts = compiled(graph, backend), blocks.split(graph, folded=False)
    if len(parts) > 1:
        program.better = _in_blocks(graph, parts, backend)
    else:
        program.better = stored_or_new(graph, backend)
    programs.add(backend, graph, program)  # For its new weight.
    return program.better


def _in_blocks(graph: Graph, parts: list[blocks.Block], backend: Backend) -> Program:
    stages = []
    for block in parts:
        try:
            inner = _whole(block.graph, backend)
        except OpFailed as error:
            raise OpFailed(block.entries[error.entry], error.failure) from error
        ended = tuple(slot for slot, dead in zip(block.slots, block.graph.dead) if dead)
        read, written = (
            tuple(block.slots[n] for n in each) for each in (inner.inputs, inner.outputs)
        )
        stages.append(Stage(inner, read, written, ended, block.entries, block.words, block.done))
    inputs = tuple(slot for slot, stored in enumerate(graph.stored) if stored)
    return Program.in_stages(inputs, tuple(graph.results()), stages)


def missing(graph: Graph, backend: Backend) -> list[Graph]:
    """What would have to be compiled for the graph, if the disk had nothing."""
    distinct = dict.fromkeys(block.graph for block in blocks.split(graph))
    return [block for block in distinct if programs.get(backend, block) is None]


def _whole(graph: Graph, backend: Backend) -> Program:
    if (program := programs.get(backend, graph)) is None:
        programs.add(backend, graph, program := stored_or_new(graph, backend))
    return program


def stored_or_new(graph: Graph, backend: Backend) -> Program:
    if (program := disk.load(graph, backend)) is None:
        program = compile_graph(graph, backend)
        disk.store(graph, backend, program)
    return program
