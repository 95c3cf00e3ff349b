"""A tape with its slots renumbered, which is all that a program depends on."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple, TypeVar

from torch_xlite.compiler.layout import stored_spec
from torch_xlite.compiler.signature import Signature
from torch_xlite.runtime.dtypes import Spec

T = TypeVar("T")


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

    def entries(self) -> Iterator[tuple[Signature, tuple[int, ...], int]]:
        """Each signature, with its slots and the index of its first word."""
        slots, word = iter(self.slots), 0
        for signature in self.signatures:
            yield signature, tuple(itertools.islice(slots, signature.slots)), word
            word += signature.words

    def spread(
        self, failed_slots: dict[int, T], failed_entries: dict[int, T]
    ) -> tuple[dict[int, T], T | None]:
        """The slots that end up depending on a failure, given those of inputs and of entries.

        Also the failure of the first entry that failed on sound values, if one did.
        """
        failed, first = dict(failed_slots), None
        for index, (signature, slots, _) in enumerate(self.entries()):
            read = (failed.get(slots[operand.position]) for operand in signature.read)
            failure = next(filter(None, read), None)
            if failure is None:
                failure = failed_entries.get(index)
                first = first or failure
            for operand in signature.written:
                if failure is not None:
                    failed[slots[operand.position]] = failure
                elif operand.layout.whole:
                    failed.pop(slots[operand.position], None)
        return failed, first

    def results(self) -> dict[int, Spec]:
        """The slots that are written and stay alive, and how each is stored afterwards."""
        specs = {slot: stored.spec for slot, stored in enumerate(self.stored) if stored}
        written: dict[int, Spec] = {}
        for signature, slots, _ in self.entries():
            for operand in signature.written:
                slot = slots[operand.position]
                if signature.copies_storage and slots[1] in specs:
                    specs[slot] = specs[slots[1]]
                else:
                    specs[slot] = stored_spec(operand.layout, specs.get(slot))
                written[slot] = specs[slot]
        return {slot: spec for slot, spec in written.items() if not self.dead[slot]}
