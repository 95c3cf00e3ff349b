"""Turns a row of foreach ops into one chain of ops for each element, which then repeats.

An optimizer's step is a few ops, each over all parameters. As chains, it is the same few ops over
and over, with the period of the model's layers.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from torch_xlite.ir.signature import Number, Operand, Signature, Unread, interned


class Step(NamedTuple):
    """An entry of a graph, or one element of it."""

    signature: Signature
    slots: tuple[int, ...]
    words: Sequence[int]
    """Their places among the graph's."""
    entry: int


def width(signature: Signature) -> int:
    """The number of its elements, or 0 if it cannot be taken apart."""
    return len(signature.arguments[0]) if signature.rule_of_element else 0


def chains(row: Sequence[Step]) -> list[Step] | None:
    """For steps of one width. None if an element uses what another writes."""
    columns = zip(*(_elements(step.signature) for step in row))
    steps, users, written = [], dict[int, set[int]](), set[int]()
    for place, column in enumerate(columns):
        for (_, slots, words, entry), (part, positions, offsets) in zip(row, column):
            own = tuple(slots[position] for position in positions)
            steps.append(Step(part, own, [words[offset] for offset in offsets], entry))
            written.update(own[operand.position] for operand in part.written)
            for slot in own:
                users.setdefault(slot, set()).add(place)
    return steps if all(len(users[slot]) == 1 for slot in written) else None


@functools.lru_cache(maxsize=64)
def _elements(whole: Signature) -> list[tuple[Signature, list[int], list[int]]]:
    """Each element's signature, with the positions of its slots and words among the whole's."""
    assert whole.rule_of_element is not None
    trees_of = whole.call, whole.arguments, whole.destinations
    known: dict[Hashable, Signature] = {}
    found = []
    for place in range(width(whole)):
        numbering = _Numbering()
        own = tuple(tuple(numbering.pick(x, place) for x in values) for values in trees_of)
        context, rule = whole.rule_of_element(place)
        if (key := (own, context)) not in known:
            call, arguments, destinations = own
            description = repr((str(whole.op), "element", *own[1:], whole.flags, context))
            counts = len(numbering.positions), len(numbering.words)
            parts = description, whole.op, arguments, destinations, rule, *counts
            known[key] = interned(Signature(*parts, call=call, flags=whole.flags))
        found.append((known[key], list(numbering.positions), list(numbering.words)))
    return found


class _Numbering:
    """Gives one element's slots and words numbers of their own."""

    def __init__(self) -> None:
        self.positions: dict[int, int] = {}
        self.words: dict[int, int] = {}

    def pick(self, argument: Any, place: int) -> Any:
        """The element's part of an argument."""
        if type(argument) is tuple:
            return tuple(map(self._renumbered, argument[place : place + 1]))
        return self._renumbered(argument)

    def _renumbered(self, leaf: Any) -> Any:
        if isinstance(leaf, Operand):
            position = self.positions.setdefault(leaf.position, len(self.positions))
            return Operand(
                position, leaf.layout, None if leaf.word is None else self._word(leaf.word)
            )
        if isinstance(leaf, Number):
            return leaf._replace(word=self._word(leaf.word, 1 + leaf.encoding.is_complex))
        return Unread(self._renumbered(leaf.operand)) if isinstance(leaf, Unread) else leaf

    def _word(self, first: int, count: int = 1) -> int:
        return min(self.words.setdefault(first + i, len(self.words)) for i in range(count))
