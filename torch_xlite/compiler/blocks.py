"""Cuts a graph into blocks, so that a stretch which it repeats is compiled once.

A deep model, its backward pass and a Python loop are each one short stretch of signatures, repeated
with other slots and words. The cuts depend on the graph alone.
"""

import itertools
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from torch_xlite.compiler import elements
from torch_xlite.compiler.elements import Step
from torch_xlite.ir.graph import Graph, Stored

MIN_REPEATS = 8
"""Fewer blocks would not save much, since the first and the last are often programs apart."""
MIN_LAYERS = 20
"""The same for blocks that pass large tensors on. Those slow a training step by up to a third."""
MIN_LENGTH = 200
"""A shorter stretch compiles in about a second, and runs faster as one program."""
MIN_OPS, MIN_BYTES = 96, 1 << 18
"""A block has this many ops or writes this much, which makes up for launching it."""
MAX_OPS = 2048
"""The compiler's time and memory grow faster than a program."""

_CANDIDATES = 8


class Repeat(NamedTuple):
    start: int
    period: int
    length: int
    """It need not end with a whole period."""


class Block(NamedTuple):
    graph: Graph
    slots: tuple[int, ...]
    """The whole graph's number for each of its own."""
    entries: tuple[int, ...]
    words: np.ndarray
    """The same for its entries and its words."""
    done: int | None
    """How many entries have run before it, unless some have run in part."""


def repeats(tokens: Sequence[Hashable], shortest: int = MIN_LENGTH) -> list[Repeat]:
    """The stretches that repeat often enough, in order."""
    numbers = dict(zip(dict.fromkeys(tokens), itertools.count()))
    return list(_repeats(np.fromiter(map(numbers.__getitem__, tokens), np.int64), 0, shortest))


def _repeats(tokens: np.ndarray, first: int, shortest: int) -> Iterator[Repeat]:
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
        if length >= max(MIN_REPEATS * period, shortest) and length > best.length:
            best = Repeat(int(breaks[longest]), period, length)
    if best.length:
        end = best.start + best.length
        yield from _repeats(tokens[: best.start], first, shortest)
        yield best._replace(start=first + best.start)
        yield from _repeats(tokens[end:], first + end, shortest)


def compiled_length(tokens: Sequence[Hashable]) -> int:
    """About how many of these ops the compiler would see."""
    found = [r for r in repeats(tokens) if r.length >= MIN_LAYERS * r.period]
    return len(tokens) - sum(max(0, r.length - 3 * max(r.period, MIN_OPS)) for r in found)


def split(graph: Graph, folded: bool = True) -> list[Block]:
    """The graph's blocks, which may be just one. Unless `folded`, they are as long as can be."""
    return _blocks(graph, *_plan(graph, folded))


def single_ops(graph: Graph) -> list[Block]:
    steps, _ = _plan(graph, folded=False)
    return _blocks(graph, steps, range(len(steps) + 1))


def _blocks(graph: Graph, steps: list[Step], ends: Sequence[int]) -> list[Block]:
    last_use = _last_uses(steps)
    stored, blocks = list(graph.stored), list[Block]()
    for start, end in itertools.pairwise(ends):
        signatures, slots, words, entries = zip(*steps[start:end])
        ended = {s for each in slots for s in each if graph.dead[s] and last_use[s] < end}
        part, numbers = Graph.of(signatures, slots, stored.__getitem__, ended.__contains__)
        own = tuple(numbers)
        for number, spec in part.results().items() if len(ends) > 2 else ():
            stored[own[number]] = Stored(spec)
        places = np.fromiter(itertools.chain.from_iterable(words), np.int64)
        follows = blocks and entries[0] <= max(blocks[-1].entries)
        blocks.append(Block(part, own, entries, places, None if follows else entries[0]))
    return blocks


def _plan(graph: Graph, folded: bool) -> tuple[list[Step], list[int]]:
    """The steps in the order in which they are to run, and the ends of the blocks among them."""
    plain = [
        Step(signature, slots, range(word, word + signature.words), entry)
        for entry, (signature, slots, word) in enumerate(graph.entries())
    ]
    steps: list[Step] = []
    bounds, cuts, chained = {0}, {0}, set()
    for width, group in itertools.groupby(plain, lambda step: elements.width(step.signature)):
        row = list(group)
        chains = elements.chains(row) if folded and width >= MIN_REPEATS else None
        if chains and (inner := _cuts(chains, graph.dead, MIN_REPEATS)):
            cuts |= {len(steps) + cut for cut in (0, *inner, len(chains))}
            chained.add(len(steps))
            bounds |= {len(steps), len(steps) + len(chains)}
            row = chains
        steps += row
    for start, end in itertools.pairwise(sorted({*bounds, len(steps)})):
        if folded and start not in chained:
            cuts |= {start + cut for cut in _cuts(steps[start:end], graph.dead, MIN_LAYERS)}
    spans = itertools.pairwise(sorted({*cuts, len(steps)}))
    return steps, [*(cut for start, end in spans for cut in range(start, end, MAX_OPS)), len(steps)]


def _last_uses(steps: list[Step]) -> dict[int, int]:
    return {slot: place for place, step in enumerate(steps) for slot in step.slots}


def _cuts(steps: list[Step], dead: Sequence[bool], fewest: int) -> list[int]:
    # An op that writes several tensors takes as long to compile as several ops.
    shortest = (
        MIN_LENGTH * len(steps) // max(len(steps), sum(len(s.signature.written) for s in steps), 1)
    )
    found = repeats([step.signature for step in steps], shortest) if len(steps) > shortest else []
    last_use, cuts = _last_uses(steps) if found else {}, list[int]()
    for start, period, length in found:
        written = (o for step in steps[start:][:period] for o in step.signature.written)
        light = sum(operand.layout.spec.nbytes for operand in written) < MIN_BYTES
        size = period * -(-MIN_OPS // period) if light else period
        if length < (MIN_REPEATS if light else fewest) * size:
            continue
        # Cut where the least is alive that would otherwise never be stored.
        alive = np.zeros(3 * period + 1, np.int64)
        for place, (signature, slots, _, _) in enumerate(steps[start:][: 2 * period]):
            for operand in signature.written:
                end = last_use[slots[operand.position]] - start
                if dead[slots[operand.position]] and end - place < period:
                    alive[place + 1 : end + 1] += operand.layout.spec.nbytes + 1
        cuts += range(start + int(alive[period : 2 * period].argmin()), start + length + 1, size)
    return cuts
