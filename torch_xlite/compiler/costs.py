"""Estimates, in seconds on two cores of a current server, of what compiling costs and saves."""

from torch_xlite.compiler import blocks
from torch_xlite.ir.graph import Graph

PRICE_OF_PROGRAM, PRICE_OF_TENSOR = 0.05, 4e-3
"""Of compiling a program, and each tensor that its ops write."""
SAVED_BY_TENSOR, SAVED_BY_BYTE = 1.5e-6, 1.5e-10
"""What a program saves on each tensor that an op writes, and on each of its bytes."""
FLUSH, MOVE = 6e-5, 2e-5
"""What a flush adds, and each tensor that changes its tier."""
LOST_IN_BLOCKS = 0.3
"""The share of its saving that a program loses by running in blocks."""
MISS, REPLAY = 2e-4, 1e-5
"""What a tape adds that runs op by op after all, and each of its ops."""
PADDING = 2e-6
"""What each op of a padded tape adds on the host."""


def written(graph: Graph) -> tuple[int, int]:
    """The number of tensors that its ops write, and their bytes."""
    sizes = [o.layout.spec.nbytes for signature in graph.signatures for o in signature.written]
    return len(sizes), sum(sizes)


def saving(tensors: int, nbytes: int) -> float:
    return SAVED_BY_TENSOR * tensors + SAVED_BY_BYTE * nbytes


def price(tensors: float, programs: int = 1) -> float:
    return PRICE_OF_PROGRAM * programs + PRICE_OF_TENSOR * tensors


def price_of_graph(graph: Graph) -> float:
    return price(written(graph)[0])


def price_of_keys(tapes: list[list[int]], tensors: int) -> float:
    """Of tapes with these keys, which write that many tensors in all."""
    distinct = set(map(tuple, tapes))
    lengths = [(blocks.compiled_length(keys), len(keys)) for keys in distinct]
    programs = sum(1 if compiled == whole else 3 for compiled, whole in lengths)
    share = sum(compiled for compiled, _ in lengths) / sum(map(len, tapes))
    return price(tensors * share, programs)


def duration(graph: Graph) -> float:
    """Of a run op by op, of which a program saves about a third."""
    return 3 * saving(*written(graph)) + of_replay(graph) + MOVE * len(graph.stored)


def of_padding(graph: Graph) -> float:
    """What a padded program adds to a run: the larger arrays, and finding its words."""
    return SAVED_BY_BYTE * written(graph)[1] + MISS + PADDING * len(graph.signatures)


def of_replay(graph: Graph) -> float:
    return MISS + REPLAY * len(graph.signatures)
