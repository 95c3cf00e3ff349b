"""A tape with its slots renumbered, which is all that a program depends on."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from torch_xlite.ir.bits import unsigned, widens
from torch_xlite.ir.layout import stored_spec
from torch_xlite.ir.signature import Operand, Signature
from torch_xlite.runtime.dtypes import Spec

MIN_PATCHED_BYTES = 1 << 20


class Stored(NamedTuple):
    """What a program must know of a slot's value."""

    spec: Spec
    shared: bool = False
    """Whether something else holds the buffer too, so that it must not be donated."""


class Graph(NamedTuple):
    """The key of a program. Slots are numbered from 0, in the order of their first use."""

    signatures: tuple[Signature, ...]
    slots: tuple[int, ...]
    """Those of all entries, end to end."""
    stored: tuple[Stored | None, ...]
    """For each slot, its value before the flush, if it has one."""
    dead: tuple[bool, ...]
    """For each slot, whether no tensor can read it after the flush."""

    @classmethod
    def of(
        cls,
        signatures: tuple[Signature, ...],
        slots: Iterable[Iterable[int]],
        stored: Callable[[int], Stored | None],
        dead: Callable[[int], bool],
    ) -> tuple["Graph", dict[int, int]]:
        """From each entry's slots, with the number that it gives each of those.

        This runs at every flush, so every loop in it is one of Python's built-in ones.
        """
        numbers: defaultdict[int, int] = defaultdict(itertools.count().__next__)
        used = tuple(map(numbers.__getitem__, itertools.chain.from_iterable(slots)))
        numbers.default_factory = None
        return cls(
            signatures, used, tuple(map(stored, numbers)), tuple(map(dead, numbers))
        ), numbers

    def entries(self) -> Iterator[tuple[Signature, tuple[int, ...], int]]:
        """Each signature, with its slots and the index of its first word."""
        slots, word = iter(self.slots), 0
        for signature in self.signatures:
            yield signature, tuple(itertools.islice(slots, signature.slots)), word
            word += signature.words

    def results(self) -> dict[int, Spec]:
        """The slots that are written and stay alive, and how each is stored afterwards."""
        specs = {slot: stored.spec for slot, stored in enumerate(self.stored) if stored}
        written: dict[int, Spec] = {}
        for signature, slots, _ in self.entries():
            for operand in signature.written:
                slot = slots[operand.position]
                if signature.copies_storage and slots[1] in specs:
                    specs[slot] = specs[slots[1]]
                elif slot in specs and _is_patched(specs[slot], signature, operand):
                    specs[slot] = Spec(specs[slot].shape, unsigned(specs[slot].dtype))
                else:
                    specs[slot] = stored_spec(operand.layout, specs.get(slot))
                written[slot] = specs[slot]
        return {slot: spec for slot, spec in written.items() if not self.dead[slot]}


def _is_patched(old: Spec, signature: Signature, operand: Operand) -> bool:
    """Whether to keep a storage as integers, in which alone XLA can write a part of it in place."""
    dtype = operand.layout.spec.dtype
    large = (
        widens(dtype) and old.nbytes >= MIN_PATCHED_BYTES and old.dtype in (dtype, unsigned(dtype))
    )
    return large and (bool(signature.bounds) or not operand.layout.whole)
