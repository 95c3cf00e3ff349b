"""Compiles a graph into a program."""

from collections import defaultdict

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from torch_xlite.backends.portable import Backend, Lowering
from torch_xlite.backends.program import Program
from torch_xlite.compiler import guards
from torch_xlite.compiler.emit import emit
from torch_xlite.ir import ops, primitives, trees
from torch_xlite.ir.bits import fit, reinterpret
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.steady import Derived
from torch_xlite.runtime.dtypes import Spec
from torch_xlite.runtime.metrics import counts
from torch_xlite.runtime.process import trim_heap

LARGE = 100
"""The compile of this many ops leaves tens of megabytes free in its threads' heaps."""


def compile_graph(graph: Graph, backend: Backend) -> Program:
    program, lowering = lower(graph, backend)
    if program.outputs or program.checks:
        with backend.settings():
            program.executable = lowering.module.compile(lowering.options).runtime_executable()
        counts.compiles += 1
    if len(graph.signatures) >= LARGE:
        del lowering
        trim_heap()
    return program


def op_graph(graph: Graph, backend: Backend) -> ops.OpGraph:
    with backend.settings():
        return backend.patterns.apply(ops.build(graph))


def lower(graph: Graph, backend: Backend) -> tuple[Program, Lowering]:
    """The program without its executable, and what XLA is to compile for it."""
    results = graph.results()
    stored = {slot: value.spec for slot, value in enumerate(graph.stored) if value}
    # JAX pairs donated inputs with outputs of the same shape in order, so pairs go first on both
    # sides. Any other pairing makes XLA copy.
    donors = _donors(graph, results)
    inputs = tuple(dict.fromkeys([*donors.values(), *stored]))
    outputs = tuple(dict.fromkeys([*donors, *results]))
    program = Program(inputs, outputs, tuple(results[slot] for slot in outputs))
    program.deterministic = any(signature.deterministic for signature in graph.signatures)
    nodes = op_graph(graph, backend)
    derived = dict.fromkeys(trees.leaves([node.arguments for node in nodes.nodes], Derived))
    program.derived = tuple((each, tuple(map(inputs.index, each.slots))) for each in derived)

    def function(*arguments: Array) -> list[Array]:
        rest = iter(arguments)
        storages, run_time = dict(zip(inputs, rest)), next(rest) if words else None
        storages, found = emit(nodes, graph, storages, run_time, zip(derived, rest))
        program.checks = [check for check, _ in found]
        arrays = [
            fit(reinterpret(storages[slot], spec.dtype), spec.shape)
            for slot, spec in zip(outputs, program.specs)
        ]
        return [*arrays, jnp.stack([verdict for _, verdict in found])] if found else arrays

    specs = [stored[slot] for slot in inputs]
    if words := sum(signature.words for signature in graph.signatures):
        specs.append(Spec((words,), np.dtype(np.int64)))
    specs += [each.spec for each in derived]
    with backend.settings():
        traced = guards.resolve(
            jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*s) for s in specs))
        )
        # A callback may raise when the program has already overwritten what it was given.
        donated = 0 if primitives.uses(traced.jaxpr, ("pure_callback",)) else len(donors)
        return program, backend.lower(program, traced, donated)


def _donors(graph: Graph, results: dict[int, Spec]) -> dict[int, int]:
    """For as many outputs as can have one, the input whose buffer it takes over."""
    donors, spare = {}, defaultdict(list)
    for slot, stored in enumerate(graph.stored):
        if stored is None or stored.shared:
            continue
        if results.get(slot) == stored.spec:
            donors[slot] = slot
        elif graph.dead[slot]:
            spare[stored.spec].append(slot)
    for slot, spec in results.items():
        if slot not in donors and spare[spec]:
            donors[slot] = spare[spec].pop(0)
    return donors
