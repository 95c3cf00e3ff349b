"""Cuts a graph into blocks, so that a stretch which it repeats is compiled once.

A deep model, its backward pass and a Python loop are each one short stretch of signatures, repeated
with other slots and words. The cuts depend on the graph alone.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torch_xlite.ir.graph import Graph, Stored

MIN_REPEATS = 8
"""Fewer blocks would not save much, since the first and the last are often programs apart."""
MIN_OPS, MIN_BYTES = 96, 1 << 18
"""A block has this many ops or writes this much, which makes up for launching it."""
MAX_OPS = 2048
"""The compiler's time and memory grow faster than a program."""

_CANDIDATES = 8
_SHORTEST = 32


class Repeat(NamedTuple):
    start: int
    period: int
    length: int
    """It need not end with a whole period."""


class Block(NamedTuple):
    graph: Graph
    slots: tuple[int, ...]
    """The whole graph's number for each of its own."""
    entries: range
    words: range


def repeats(tokens: Sequence[Hashable]) -> list[Repeat]:
    """The stretches that repeat often enough, in order."""
    numbers = dict(zip(dict.fromkeys(tokens), itertools.count()))
    return list(_repeats(np.fromiter(map(numbers.__getitem__, tokens), np.int64), 0))


def _repeats(tokens: np.ndarray, first: int) -> Iterator[Repeat]:
    # Some token comes only once in a period, or some run of them does.
    runs = sum(np.roll(tokens, shift) * (1_000_003**shift % (1 << 31)) for shift in range(8))
    order = np.argsort(runs, kind="stable")
    gaps = Counter(np.diff(order)[np.diff(np.take(runs, order)) == 0].tolist())
    likely = [gap for gap, count in gaps.items() if count >= MIN_REPEATS - 2]
    best = Repeat(0, 1, 0)
    for period in sorted(sorted(likely, key=lambda gap: -gap * gaps[gap])[:_CANDIDATES]):
        breaks = np.flatnonzero(np.r_[True, tokens[period:] != tokens[:-period], True])
        longest = np.diff(breaks).argmax()
        length = int(breaks[longest + 1] - breaks[longest]) - 1 + period
        if length >= max(MIN_REPEATS * period, _SHORTEST) and length > best.length:
            best = Repeat(int(breaks[longest]), period, length)
    if best.length:
        end = best.start + best.length
        yield from _repeats(tokens[: best.start], first)
        yield best._replace(start=first + best.start)
        yield from _repeats(tokens[end:], first + end)


def compiled_length(tokens: Sequence[Hashable]) -> int:
    """About how many of these ops the compiler would see."""
    found = repeats(tokens)
    return len(tokens) - sum(max(0, r.length - 3 * max(r.period, MIN_OPS)) for r in found)


def split(graph: Graph) -> list[Block]:
    """The graph's blocks, which may be just one."""
    count = len(graph.signatures)
    entries = list(graph.entries())
    last_use = {slot: index for index, (_, slots, _) in enumerate(entries) for slot in slots}
    cuts = {0, count}
    for repeat in repeats(graph.signatures) if count >= MIN_REPEATS else ():
        cuts.update(_cuts(graph, entries, last_use, repeat))
    spans = itertools.pairwise(sorted(cuts))
    ends = [*(cut for start, end in spans for cut in range(start, end, MAX_OPS)), count]
    words = [*(word for _, _, word in entries), sum(s.words for s in graph.signatures)]

    stored, blocks = list(graph.stored), []
    for start, end in itertools.pairwise(ends):
        used = [slot for _, slots, _ in entries[start:end] for slot in slots]
        numbers = dict(zip(dict.fromkeys(used), itertools.count()))
        part = Graph(
            graph.signatures[start:end],
            tuple(map(numbers.__getitem__, used)),
            tuple(map(stored.__getitem__, numbers)),
            tuple(graph.dead[slot] and last_use[slot] < end for slot in numbers),
        )
        slots = tuple(numbers)
        for number, spec in part.results().items() if len(ends) > 2 else ():
            stored[slots[number]] = Stored(spec)
        blocks.append(Block(part, slots, range(start, end), range(words[start], words[end])))
    return blocks


def _cuts(graph: Graph, entries: list, last_use: dict[int, int], repeat: Repeat) -> range:
    start, period, length = repeat
    written = (o for signature in graph.signatures[start:][:period] for o in signature.written)
    light = sum(operand.layout.spec.nbytes for operand in written) < MIN_BYTES
    size = period * -(-MIN_OPS // period) if light else period
    if length < MIN_REPEATS * size:
        return range(0)
    # Cut where the least is alive that would otherwise never be stored.
    alive = np.zeros(3 * period + 1, np.int64)
    for place, (signature, slots, _) in enumerate(entries[start:][: 2 * period]):
        for operand in signature.written:
            end = last_use[slots[operand.position]] - start
            if graph.dead[slots[operand.position]] and end - place < period:
                alive[place + 1 : end + 1] += operand.layout.spec.nbytes + 1
    return range(start + int(alive[period : 2 * period].argmin()), start + length + 1, size)
