"""Restates a traced program in the forms that XLA's CPU backend makes fast kernels of.

No pass changes what is computed, apart from the order of the terms of a sum.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jax import Array, lax
from jax.extend import core

from torch_xlite import _compat
from torch_xlite.backends.cpu import (
    bfloat16,
    denormals,
    dots,
    elementwise,
    fusion,
    reductions,
    scans,
    spares,
    top_k,
    transposes,
    updates,
    vectors,
)
from torch_xlite.backends.portable import DROPS_BARRIERS, HOISTS_LOOPS, options_without
from torch_xlite.backends.rounding import Rounding
from torch_xlite.ir.primitives import Node, Value, emit, flatten, uses
from torch_xlite.runtime import modes

SPLITS_REDUCTIONS = "tree_reduction_rewriter"
"""`reductions` does this pass's job, in kernels that fuse and vectorize."""
MAX_BREADTH_FIRST_BYTES = 1 << 27
"""Small kernels keep the threads busy only if branches run side by side. But that starts each
operation as early as it can, the cast of every weight for one, and so takes more memory."""

LIBRARY_FORMS = {"aten_update": updates, "aten_trigonometry": elementwise, "aten_row": vectors}
"""Those that call ATen, by the names that switch them off."""

_BREADTH_FIRST = "CPU_SCHEDULER_TYPE_CONCURRENCY_OPTIMIZED"
_DEPTH_FIRST = "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"
_PRODUCTS = ("dot_general", "conv_general_dilated")


class Restated(NamedTuple):
    function: Callable[..., list[Array]]
    spares: tuple[int, ...]
    """The sizes of the spare buffers that it could use."""
    options: dict[str, Any]
    """For the compiler."""


def restate(program: core.ClosedJaxpr) -> Restated:
    if transposes.has_images(program):
        program = jax.make_jaxpr(functools.partial(transposes.run, program))(*program.in_avals)
    _, nodes, results = flat = flatten(program)
    kept = fusion.values_to_keep(nodes, results)

    def run(*arguments: Array) -> list[Array]:
        rounding = Rounding(_in_loop)

        def stored_if_kept(node: Node) -> list[Array]:
            pairs = zip(node.outputs, rounding.emit(node, _form))
            return [lax.optimization_barrier(x) if value in kept else x for value, x in pairs]

        emit(flat, arguments, stored_if_kept)
        return [_result(value) for value in results]

    bodies = (body for node in nodes for body in core.jaxprs_in_params(node.eqn.params))
    guarded = any(uses(body, ("optimization_barrier",)) for body in bodies)
    stored = spares.stored_values(nodes, kept)
    large = sum(value.nbytes for value in stored) > MAX_BREADTH_FIRST_BYTES
    options = {
        **options_without(DROPS_BARRIERS, SPLITS_REDUCTIONS, *[HOISTS_LOOPS] * guarded),
        "xla_cpu_scheduler_type": _DEPTH_FIRST if large else _BREADTH_FIRST,
        "xla_cpu_ftz": False,
        # Where the processor has it. XLA's arctangent is wrong at that width.
        "xla_cpu_prefer_vector_width": 256 if uses(program.jaxpr, ("atan", "atan2")) else 512,
        **(_compat.OLD_EMITTER if fusion.is_uneven(nodes) else {}),
    }
    return Restated(run, spares.sizes(nodes, results, stored), options)


def _result(value: Value) -> Array:
    """XLA would write a reordered result in another layout first, and once for each reader."""
    if value.producer and value.producer.name in ("transpose", "gather"):
        return lax.optimization_barrier(value.array)
    return value.array


def _in_loop(node: Node) -> Sequence[Any]:
    return denormals.emit(node) if denormals.applies(node) else node.again()


def _form(node: Node) -> Sequence[Any]:
    if node.name in _PRODUCTS and any(value.size == 0 for value in node.inputs):
        # Only the simplifier, which is off, keeps the compiler from dividing by that size.
        return [lax.full(out.aval.shape, 0, out.aval.dtype) for out in node.outputs]
    for name, by_library in LIBRARY_FORMS.items():
        if by_library.applies(node) and not modes.is_disabled(name):
            return by_library.emit(node)
    if node.name == "dot_general":
        return [dots.emit(node)]
    if node.name in reductions.NAMES:
        return [reductions.emit(node, one_by_one=fusion.is_picked(node.inputs[0]))]
    if node.name == "top_k":
        return top_k.emit(node)
    form = next((m for m in (bfloat16, denormals, scans) if m.applies(node)), None)
    return form.emit(node) if form else node.again()
