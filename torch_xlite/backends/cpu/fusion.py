"""Chooses the values to keep in memory.

XLA copies any cheap operation into every kernel that needs its result, however many arrays it must
then read again. In a residual network, each layer's kernels add up all the layers before them.
"""

from collections import defaultdict
from typing import NamedTuple

from torch_xlite.backends.cpu import library, reductions
from torch_xlite.ir.primitives import VIEWS, Node, Value

MIN_SIZE = 1024
"""Fewer elements than this cost less to compute again than a kernel costs to start."""
MIN_SHARED = 1 << 15
"""About the length from which XLA shares a loop among threads."""
MAX_REPEATED = 8
"""The operations on each element that may be done again in each kernel."""

ELEMENTWISE = frozenset(
    """abs add add_any and atan2 bitcast_convert_type ceil clamp complex conj convert_element_type
    copy cos div eq erf erf_inv erfc exp expm1 floor ge gt imag integer_pow is_finite le log log1p
    logistic lt max min mul ne neg not or pow real reduce_precision rem round rsqrt select_n
    shift_left shift_right_arithmetic shift_right_logical sign sin sqrt square sub tanh
    xor""".split()  # noqa: SIM905
)
FUSED = ELEMENTWISE | VIEWS | {"iota", "pad", "rev"}


class _Cost(NamedTuple):
    """What it takes to compute a value again."""

    arrays: frozenset[Value]
    operations: int


def values_to_keep(nodes: list[Node], results: list[Value]) -> set[Value]:
    shared = _shared(nodes, results)
    costs: dict[Value, _Cost] = {}
    kept = set()
    for node in nodes:
        if node.name in ("reduce_max", "reduce_min") and _is_masked(node.inputs[0]):
            kept.add(node.inputs[0])
        if node.name == "dynamic_update_slice" or node.name.startswith("scatter"):
            # These work in place. Fused into one, what computes the update or its indices could
            # read places that are already overwritten.
            kept.update(value for value in node.inputs[1:] if value.size > 1)
        if node.name == "dynamic_update_slice" and node.outputs[0].size >= MIN_SIZE:
            kept.add(node.outputs[0])  # Fused into a reader, it would need a copy to work on.
        if node.name not in FUSED:
            continue
        (value,) = node.outputs
        parts = [costs.get(x) or _Cost(frozenset([x]), 0) for x in node.inputs]
        arrays = frozenset(x for part in parts for x in part.arrays if 4 * x.size > value.size)
        operations = max((part.operations for part in parts), default=0) + (node.name not in VIEWS)
        if value in shared and (len(arrays) > 1 or operations > MAX_REPEATED):
            kept.add(value)
        else:
            costs[value] = _Cost(arrays, operations)
    return {value for value in kept if value.producer}


def is_uneven(nodes: list[Node]) -> bool:
    """Whether much of the work is on long vectors that the threads cannot share evenly.

    XLA's newer code generator then tests the bound at each element, and does not vectorize. Its
    older one does, but is slower on other shapes.
    """
    values = [node.outputs[0] for node in nodes if node.name in ELEMENTWISE]
    vectors = (x.size for x in values if x.size >= MIN_SHARED and x.size in x.aval.shape)
    uneven = sum(size for size in vectors if size % library.threads())
    return 4 * uneven > sum(x.size for x in values)


def is_picked(value: Value, depth: int = 6) -> bool:
    """Whether a kernel that reads the value would fetch it element by element, with no vectors."""
    node = value.producer
    if node is None or depth == 0:
        return False
    if node.name in ("gather", "pad"):
        return True
    sources = (x for x in node.inputs if x.size >= value.size) if node.name in FUSED else ()
    return any(is_picked(x, depth - 1) for x in sources)


def _is_masked(value: Value) -> bool:
    """Whether LLVM would turn a selection into a branch of a reduction, and not vectorize that."""
    selected = value.producer is not None and value.producer.name == "select_n"
    return selected and value.size >= MIN_SIZE and value.aval.dtype.kind == "f"


def _shared(nodes: list[Node], results: list[Value]) -> set[Value]:
    """The computed values that more than one kernel needs."""
    kernels: dict[Value, set[object]] = defaultdict(set, {value: {value} for value in results})
    shared = set()
    for node in reversed(nodes):
        value = node.outputs[0] if node.outputs else None
        if value and node.name in FUSED:
            if len(kernels[value]) > 1 and node.name not in VIEWS and value.size >= MIN_SIZE:
                shared.add(value)
                kernels[value] = {value}
            for operand in node.inputs:
                if len(kernels[operand]) < 2:  # Only whether there are several matters.
                    kernels[operand] |= kernels[value]
        else:
            for operand in node.inputs:
                # A reduction is the end of a kernel. Anything else needs its operands in memory.
                kernels[operand].add(node if node.name in reductions.NAMES else operand)
    return shared
