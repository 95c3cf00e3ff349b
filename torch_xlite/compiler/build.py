"""Compiles a graph into a program."""

import functools
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.compiler import cpu
from torch_xlite.compiler.bits import fit, reinterpret
from torch_xlite.compiler.graph import Graph
from torch_xlite.compiler.program import Program
from torch_xlite.compiler.rounding import Rounding
from torch_xlite.compiler.trace import Frame
from torch_xlite.lowering import checks
from torch_xlite.runtime import interruptions, scratch
from torch_xlite.runtime.dtypes import Spec
from torch_xlite.runtime.metrics import counts
from torch_xlite.runtime.platform import Device

MIN_BLANK = 1 << 20
"""From this many bytes on, an output on the CPU takes over the buffer of a dead tensor. One from
malloc often has new pages, and faulting those in can take thirty times as long as the op."""

DISABLED_PASSES = (
    "algsimp",  # It rewrites x / c, log(exp(x)), mask * nan and more into something else.
    "reshape-mover",  # Only `algsimp` cancels what it adds, so it can overflow the stack.
)
COMPILER_OPTIONS: dict[str, Any] = {
    # Or a bfloat16 result would skip its rounding.
    "xla_allow_excess_precision": False,
    # YNNPACK's max and min lose NaNs, so it gets only matrix products.
    "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
}


def compile_graph(graph: Graph, device: Device) -> Program:
    program, lowered, options = lower(graph, device)
    if program.outputs or program.checks:
        with device.settings():
            program.executable = lowered.compile(options).runtime_executable()
        counts.compiles += 1
    return program


def lower(graph: Graph, device: Device) -> tuple[Program, jax.stages.Lowered, dict[str, Any]]:
    """The program without its executable, and the StableHLO and compiler options for that."""
    results = graph.results()
    stored = {slot: value.spec for slot, value in enumerate(graph.stored) if value}
    # JAX pairs donated inputs with outputs of the same shape in order, so pairs go first on both
    # sides. Any other pairing makes XLA copy.
    donors = _donors(graph, results)
    inputs = tuple(dict.fromkeys([*donors.values(), *stored]))
    outputs = tuple(dict.fromkeys([*donors, *results]))
    program = Program(None, inputs, outputs, tuple(results[slot] for slot in outputs))

    specs = [stored[slot] for slot in inputs]
    if words := sum(signature.words for signature in graph.signatures):
        specs.append(Spec((words,), np.dtype(np.int64)))
    arguments = [jax.ShapeDtypeStruct(*spec) for spec in specs]
    function: Callable[..., list[Array]] = functools.partial(_trace, graph, program)
    options: dict[str, Any] = {}
    disabled: tuple[str, ...] = ()
    with device.settings():
        traced = jax.make_jaxpr(function)(*arguments)
        function = lambda *arrays: Rounding().run(traced, *arrays)  # noqa: E731
        if device.platform == "cpu":
            function, program.spares, options, disabled = cpu.restate(traced)
            program.blanks = tuple(s for s in program.specs[len(donors) :] if s.nbytes >= MIN_BLANK)
            function = functools.partial(_with_buffers, function, len(specs), program.spares)
            arguments += [jax.ShapeDtypeStruct(*spec) for spec in program.blanks]
            arguments += scratch.specs(program.spares)
        donated = [*range(len(donors)), *range(len(specs), len(arguments))]
        jitted = jax.jit(function, donate_argnums=donated, keep_unused=True)
        lowered = jitted.lower(*arguments)
    options["xla_disable_hlo_passes"] = ",".join(DISABLED_PASSES + disabled)
    return program, lowered, COMPILER_OPTIONS | options


def _with_buffers(
    function: Callable[..., list[Array]], count: int, spares: tuple[int, ...], *arguments: Array
) -> list[Array]:
    results = function(*arguments[:count])
    return [*results, *scratch.undefined(spares, after=results)] if spares else results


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


def _trace(graph: Graph, program: Program, *arguments: Array) -> list[Array]:
    """The function that XLA compiles. Tracing it also fills in the program's checks."""
    frame = Frame(dict(zip(program.inputs, arguments)))

    def word(first: int, index: int) -> Any:
        return lax.index_in_dim(arguments[-1], first + index, keepdims=False)

    with checks.collecting() as found:
        for entry, (signature, slots, first_word) in enumerate(graph.entries()):
            try:
                frame.apply(signature, slots, functools.partial(word, first_word))
            except Exception as error:  # Only what depends on this op is lost.
                interruptions.pass_on(error)
                checks.fail(signature.op, error)
            made = found[len(program.checks) :]
            program.checks += [check._replace(entry=entry) for check, _ in made]

    results = [
        fit(reinterpret(frame.values[slot], spec.dtype), spec.shape)
        if slot in frame.values
        else jnp.zeros(*spec)
        for slot, spec in zip(program.outputs, program.specs)
    ]
    return [*results, jnp.stack([verdict for _, verdict in found])] if found else results
