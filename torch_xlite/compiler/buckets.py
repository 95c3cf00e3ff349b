"""Lets graphs that differ only in lengths share a few programs, by padding those to powers of two.

A *family* is the graphs that have the same ops on the same slots. It learns which sizes vary from
the members that it has seen, so a model's own widths are never padded.
"""

import dataclasses
import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from torch_xlite.compiler import costs
from torch_xlite.ir import padded
from torch_xlite.ir.graph import Graph, Stored
from torch_xlite.ir.layout import stored_spec
from torch_xlite.runtime.dtypes import Spec

MAX_FAMILIES = 256
NEIGHBOURS = 2
"""How many members must have been about as large as the one before, for padding to begin."""


@dataclasses.dataclass
class Family:
    sizes: Sequence[padded.Sizes] = ()
    """For each entry."""
    latest: Graph | None = None
    neighbours: int = 0
    declined: bool = False
    """Whether one of its ops has declined to be padded, as it was traced."""


class Bucket(NamedTuple):
    """What stands for a graph."""

    graph: Graph
    entries: Sequence[padded.Padded]
    family: Family


class Families:
    """One device's."""

    def __init__(self) -> None:
        self._of = functools.lru_cache(MAX_FAMILIES)(lambda _: Family())

    def clear(self) -> None:
        self._of.cache_clear()

    def bucket(self, graph: Graph, exact: bool) -> Bucket | None:
        """For a graph that has no program. With `exact`, only if padding changes no bit."""
        key: Hashable = tuple(map(padded.kind, graph.signatures)), graph.slots, graph.dead
        if (family := self._of(key)).declined:
            return None
        latest, family.latest = family.latest, graph
        if latest is None:
            return None
        before = family.sizes or [padded.pad(signature, ())[1] for signature in latest.signatures]
        entries, family.sizes = zip(*map(padded.pad, graph.signatures, before))
        if family.neighbours < NEIGHBOURS and latest.signatures != graph.signatures:
            smaller, larger = sorted(costs.written(each)[1] for each in (latest, graph))
            family.neighbours += larger <= 2 * smaller
        if family.neighbours < NEIGHBOURS or not all(entries):
            return None
        if outgrown := frozenset().union(*(entry.outgrown for entry in entries)):
            again = map(padded.pad, graph.signatures, family.sizes, itertools.repeat(outgrown))
            entries, _ = zip(*again)
        signatures = tuple(entry.signature for entry in entries)
        if signatures == graph.signatures or (exact and not all(entry.exact for entry in entries)):
            return None
        return Bucket(
            graph._replace(signatures=signatures, stored=_stored(graph, entries)), entries, family
        )


def _stored(graph: Graph, entries: Sequence[padded.Padded]) -> tuple[Stored | None, ...]:
    """How the slots must be stored, for the graph to be the same at other lengths."""
    stored, fitted = list(graph.stored), set[int]()
    for (_, slots, _), entry in zip(graph.entries(), entries):
        for new, nbytes in entry.growing:
            slot = slots[new.position]
            if (value := graph.stored[slot]) is None or slot in fitted:
                continue
            if new.layout.whole:
                fitted.add(slot)
            if new.layout.whole and (spec := stored_spec(new.layout)).dtype == value.spec.dtype:
                stored[slot] = Stored(spec)
            elif value.spec.nbytes <= nbytes:  # Or a padded program has made it.
                size = padded.capacity(-(-nbytes // value.spec.dtype.itemsize))
                stored[slot] = Stored(Spec((size,), value.spec.dtype))
    return tuple(stored)
