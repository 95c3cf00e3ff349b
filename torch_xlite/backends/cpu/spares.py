"""Estimates the spare buffers that would hold a program's intermediate values.

XLA decides what goes where. A value that finds no spare buffer goes to XLA's own scratch memory,
and a spare buffer that is not used is never touched, so the estimate need only be rough.
"""

from collections import Counter, defaultdict

from torch_xlite.backends.cpu.fusion import FUSED
from torch_xlite.ir.primitives import Node, Value

MIN_BYTES = 1 << 16
"""For a smaller value, passing a buffer costs more than faulting it in."""
MIN_TOTAL_BYTES = 1 << 21


def stored_values(nodes: list[Node], kept: set[Value]) -> set[Value]:
    """The computed values that will not be fused away."""
    stored = set(kept)
    for node in nodes:
        if node.name not in FUSED:
            stored.update(node.outputs)
            if not node.name.startswith("reduce_"):
                stored.update(map(_behind_reshapes, node.inputs))
    return {value for value in stored if value.producer}


def sizes(nodes: list[Node], results: list[Value], stored: set[Value]) -> tuple[int, ...]:
    """Powers of two: as many of each as there are values of that size alive at once."""
    ends: dict[Value, int] = defaultdict(int)
    for index, node in reversed(list(enumerate(nodes))):
        fused = node.outputs and stored.isdisjoint(node.outputs)
        for value in node.inputs:
            ends[value] = max(ends[value], ends[node.outputs[0]] if fused else 0, index)

    stored = stored - set(map(_behind_reshapes, results))
    alive: Counter[int] = Counter()
    most: Counter[int] = Counter()
    freed: dict[int, list[int]] = defaultdict(list)
    for index, node in enumerate(nodes):
        for value in stored.intersection(node.outputs):
            if value.nbytes >= MIN_BYTES:
                size = 1 << (value.nbytes - 1).bit_length()
                alive[size] += 1
                most[size] = max(most[size], alive[size])
                freed[max(ends[value], index)].append(size)
        alive.subtract(freed.pop(index, ()))
    # XLA's own order of work keeps more alive, and it makes copies that are not seen here.
    found = tuple(size for size, count in sorted(most.items()) for _ in range(count * 3 // 2))
    return found if sum(found) >= MIN_TOTAL_BYTES else ()


def _behind_reshapes(value: Value) -> Value:
    while value.producer and value.producer.name in ("reshape", "squeeze"):
        value = value.producer.inputs[0]
    return value
