"""Signatures that serve many lengths: the sizes that vary are capacities, and words give the truth.

A storage keeps its true bytes in front, and has spare capacity after them. So a view of it may have
any sizes and strides, and the host reads it like any other. A padded signature's description holds
all that its program depends on, so it is right whichever sizes were taken to vary.
"""

import dataclasses
import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_xlite.ir import trees
from torch_xlite.ir.layout import Layout, dense_like
from torch_xlite.ir.signature import Expansion, Number, Operand, Place, Signature, Unread, interned
from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.padding import Declined, Extent
from torch_xlite.lowering.registry import Applied

MIN_CAPACITY = 16
NEAR = 2
"""Sizes this close, as a cache's before and after a step, move to the next capacity together."""

Sizes = tuple[int | None, ...]
"""All that a signature has of sizes, with None for each that has differed between calls."""


class Padded(NamedTuple):
    signature: Signature
    more: bytes
    """The words that it takes after an entry's own."""
    exact: bool
    """Whether its results have the bits of the signature that it stands for."""
    growing: tuple[tuple[Operand, int], ...] = ()
    """Its operands whose storages vary in size, each with the true bytes."""
    outgrown: frozenset[int] = frozenset()
    """The capacities that one of its sizes has just passed."""

    def words(self, own: bytes) -> bytes:
        """From those of the entry. A random op's two stay last."""
        words = own + self.more
        return words + own[-16:] * (len(words) < 8 * self.signature.words)


def capacity(size: int) -> int:
    return max(MIN_CAPACITY, 1 << (size - 1).bit_length())


@functools.lru_cache(maxsize=4096)
def kind(signature: Signature) -> int:
    """Equal for calls that differ only in sizes."""
    operands = *signature.read, *signature.written
    parts = signature.rule.entries if isinstance(signature.rule, Expansion) else ()
    inner = tuple(kind(entry[0]) for entry in parts)
    return hash(
        (signature.op, tuple((o.dtype, o.ndim) for o in operands), inner, signature.verified)
    )


@functools.lru_cache(maxsize=4096)
def pad(
    signature: Signature, before: Sizes, outgrown: frozenset[int] = frozenset()
) -> tuple[Padded | None, Sizes]:
    """The signature padded where it differs from earlier ones, if its op allows, and its sizes."""
    padder = _Padder(before, outgrown)
    try:
        return padder.signature(signature), tuple(padder.sizes)
    except Declined:
        return None, before


class _Words:
    """The words of one padded signature."""

    def __init__(self, own: int) -> None:
        self.own, self.more = own, list[int]()

    def add(self, *values: int) -> int:
        """Gives the index of the first."""
        self.more += values
        return self.own + len(self.more) - len(values)


class _Padder:
    def __init__(self, before: Sizes, outgrown: frozenset[int]) -> None:
        self.before, self.sizes = before, list[int | None]()
        self.skipped, self.outgrown = outgrown, set[int]()

    def signature(self, signature: Signature) -> Padded:
        words, written = _Words(signature.words), {o.position for o in signature.written}
        every = {o.position: o for o in trees.leaves((signature.call, signature.written), Operand)}
        growing = []
        for position, operand in every.items():
            layout, first = self._layout(operand.layout, position in written, words)
            every[position] = operand._replace(layout=layout, sizes=first)
            if first is not None and self.sizes[-1] is None:
                growing.append((every[position], operand.layout.nbytes))
        bounds = [self._bounds(each, words) for each in signature.checks]
        if all(operand.sizes is None for operand in every.values()):
            if isinstance(signature.rule, Expansion):
                self._expansion(signature.rule, words)  # For the count of its sizes.
            return Padded(signature, b"", True)

        def padded(tree: Any) -> Any:
            tree = trees.map_only(Operand, lambda o: every.get(o.position, o), tree)
            return trees.map_only(Unread, lambda each: Unread(padded(each.operand)), tree)

        arguments, destinations = padded(signature.arguments), padded(signature.destinations)
        rule: Any = signature.rule
        if isinstance(rule, Expansion):
            arguments = trees.map_only(
                int | float, lambda _: None, arguments
            )  # Its parts have them.
            rule, context, exact = self._expansion(rule, words)
        elif isinstance(rule, Applied) and (padding := rule.rule.padding_of(signature.op)):
            pairs = zip(rule.parameters, arguments)
            arguments = tuple(None if p.name in padding.implied else x for p, x in pairs)
            bounds = [each._replace(indices=padded(each.indices)) for each in bounds]
            numbers = tuple(map(_number, _sizes_among(every.values())))
            outs = trees.map_only(Operand, lambda operand: operand.layout.spec, destinations)
            exact = padding.exact or not any(_rounds(o.dtype) for o in every.values())
            context = str(rule.common)
            rule = _PaddedRule(
                dataclasses.replace(rule, outs=outs), padding, arguments, destinations, bounds
            )
            arguments += ((numbers, tuple(each[:3] for each in bounds)),)
            context += repr([each[3:] for each in bounds])
        else:
            raise Declined(f"{signature.op} cannot be padded")

        count = words.own + len(words.more) + 2 * signature.random
        parts = signature.op, arguments, destinations
        description = repr((str(signature.op), "padded", *parts[1:], signature.flags, context))
        options = {"random": signature.random, "call": padded(signature.call)}
        made = Signature(
            description, *parts, rule, signature.slots, count, flags=signature.flags, **options
        )
        more = np.array(words.more, np.int64).tobytes()
        return Padded(interned(made), more, exact, tuple(growing), frozenset(self.outgrown))

    def _varies(self, size: int) -> bool:
        place = len(self.sizes)
        varies = place < len(self.before) and self.before[place] != size
        self.sizes.append(None if varies else size)
        return varies

    def _capacity(self, size: int) -> int:
        if (least := capacity(size)) > capacity(size - NEAR):
            self.outgrown.add(least // 2)
        return capacity(size + NEAR) if least in self.skipped else least

    def _layout(self, layout: Layout, written: bool, words: _Words) -> tuple[Layout, int | None]:
        """With the index of its first word, if it is padded."""
        varies = [self._varies(size) and size > 1 for size in layout.shape]  # 1 may broadcast.
        strides = [stride * (size > 1) for size, stride in zip(layout.shape, layout.strides)]
        *moves, grows = map(self._varies, (*strides, layout.nbytes))
        if layout.empty or not (any(varies) or any(moves) or grows):
            return layout, None
        if layout.dtype == torch.complex32:
            raise Declined("complex32 cannot be padded")
        true = [size for size, each in zip(layout.shape, varies) if each]
        shape = tuple(self._capacity(n) if each else n for n, each in zip(layout.shape, varies))
        varying = tuple(true.index(n) + 1 if each else 0 for n, each in zip(layout.shape, varies))
        new = dense_like(layout, shape)._replace(varying=varying)
        if layout.whole:
            return new, words.add(*true)
        # Only a storage that was never written takes its size from this.
        nbytes = (capacity(layout.nbytes) if grows else layout.nbytes) * written
        return new._replace(nbytes=nbytes, wraps=True), words.add(*true, *strides)

    def _bounds(self, bounds: Bounds, words: _Words) -> Bounds:
        if not self._varies(bounds.high):
            return bounds
        message = re.sub(rf"(.*)\b{bounds.high}\b", r"\1{size}", bounds.message)
        low, high = (_number(words.add(limit)) for limit in (bounds.low, bounds.high))
        return bounds._replace(low=low, high=high, message=message)

    def _expansion(self, expansion: Expansion, words: _Words) -> tuple[Expansion, str, bool]:
        """With a description, and whether it is exact."""
        names = {slot: number for number, slot in enumerate(expansion.constants)}

        def name(slot: int) -> int:
            return names.setdefault(slot, len(names))

        def place(old: Place) -> Place:
            return Place(name(old.slot), *self._layout(old.layout, False, words))

        inputs, outputs = trees.map_only(Place, place, (expansion.inputs, expansion.outputs))
        entries, exact = list[Any](), True
        for signature, slots, own, _ in expansion.entries:
            part = self.signature(signature)
            first = words.add(*memoryview(part.words(own)).cast("q"))
            places = range(first, first + part.signature.words)
            entries.append((part.signature, tuple(map(name, slots)), places, 0))
            exact &= part.exact
        constants = {names[slot]: array for slot, array in expansion.constants.items()}
        described = (
            [(signature.description, slots) for signature, slots, *_ in entries],
            [(array.shape, str(array.dtype), array.tobytes()) for array in constants.values()],
            trees.leaves((inputs, outputs), Place),
        )
        return Expansion(entries, constants, inputs, outputs), repr(described), exact


class _PaddedRule(NamedTuple):
    """Takes one more argument: the true sizes, and the indices and limits of each of `bounds`."""

    applied: Applied
    padding: Any
    arguments: tuple[Any, ...]
    destinations: tuple[Any, ...]
    bounds: Sequence[Bounds]

    def __call__(self, arguments: Sequence[Any], stream: Any) -> tuple[Any, ...]:
        *given, (numbers, limits) = arguments
        tree = self.arguments, self.destinations, tuple(each.indices for each in self.bounds)
        tree = trees.map_only(Unread, lambda each: each.operand, tree)
        words = dict(zip(_sizes_among(trees.leaves(tree, Operand)), numbers, strict=True))

        def extent(leaf: Any) -> Extent | None:
            if not isinstance(leaf, Operand):
                return None
            return leaf.layout.extent([words[word] for word in _sizes_among([leaf])])

        extents, outs, of_indices = trees.map_only(object, extent, tree)
        for bounds, (indices, low, high), true in zip(self.bounds, limits, of_indices):
            inside = true.inside(indices.shape) if true else True
            bounds._replace(low=low, high=high).require(indices, inside)
        return self.applied(given, stream, (self.padding, extents, outs[0]))


def _sizes_among(operands: Any) -> list[int]:
    """The words that hold these operands' true sizes."""
    padded = (o for o in operands if o.sizes is not None)
    return sorted({o.sizes + i for o in padded for i in range(sum(map(bool, o.layout.varying)))})


def _number(word: int) -> Any:
    return Number(word, torch.int64, torch.int64)


def _rounds(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point or dtype.is_complex
