"""Turns a row of foreach ops into one chain of ops for each element, which then repeats.

An optimizer's step is a few ops, each over all parameters. As chains, it is the same few ops over
and over, with the period of the model's layers.
"""

import functools
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch_xlite.ir import trees
from torch_xlite.ir.signature import Number, Operand, Signature, Unread

_signatures: weakref.WeakValueDictionary[str, Signature] = weakref.WeakValueDictionary()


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
    return [_element(whole, place) for place in range(width(whole))]


def _element(whole: Signature, place: int) -> tuple[Signature, list[int], list[int]]:
    positions: dict[int, int] = {}
    words: dict[int, int] = {}

    def word(first: int, count: int = 1) -> int:
        return min(words.setdefault(first + i, len(words)) for i in range(count))

    def renumbered(leaf: Any) -> Any:
        if isinstance(leaf, Unread):
            return Unread(renumbered(leaf.operand))
        if isinstance(leaf, Number):
            return leaf._replace(word=word(leaf.word, 1 + leaf.encoding.is_complex))
        position = positions.setdefault(leaf.position, len(positions))
        return Operand(position, leaf.layout, None if leaf.word is None else word(leaf.word))

    def own(values: tuple[Any, ...]) -> tuple[Any, ...]:
        picked = tuple(x[place : place + 1] if type(x) is tuple else x for x in values)
        return trees.map_only(Operand | Unread | Number, renumbered, picked)

    assert whole.rule_of_element is not None
    call, arguments, destinations = map(own, (whole.call, whole.arguments, whole.destinations))
    context, rule = whole.rule_of_element(place)
    description = repr((str(whole.op), "element", arguments, destinations, whole.flags, context))
    parts = whole.op, arguments, destinations, rule, len(positions), len(words)
    if (signature := _signatures.get(description)) is None:
        signature = Signature(description, *parts, call=call, flags=whole.flags)
    return _signatures.setdefault(description, signature), list(positions), list(words)
