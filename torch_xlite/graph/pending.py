"""The ops that wait on a tape, and the slots that they use."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence

from torch_xlite.ir.signature import Entry


class _Scan:
    """The slots of a tape's first entries. It only grows, so it may be interrupted and repeated."""

    def __init__(self) -> None:
        self.touched: set[int] = set()
        self.mutated: set[int] = set()
        self.count = 0


class Pending:
    """Recording only appends to `entries`. All else is worked out when someone asks."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self.taken = 0
        """How many entries came before these."""
        self._scan: _Scan | None = None

    @property
    def end(self) -> int:
        return self.taken + len(self.entries)

    def touches(self, slot: int) -> bool:
        return slot in self._scanned().touched

    def mutates(self, slot: int) -> bool:
        return slot in self._scanned().mutated

    def take(self, count: int) -> None:
        del self.entries[:count]
        self.taken, self._scan = self.taken + count, None

    def put_back(self, entries: Sequence[Entry]) -> None:
        self.entries[:0] = entries
        self.taken, self._scan = self.taken - len(entries), None

    def _scanned(self) -> _Scan:
        scan = self._scan = self._scan or _Scan()
        count = scan.count
        if new := self.entries[count:]:
            scan.touched.update(slots_of(new))
            scan.mutated.update([e[1][o.position] for e in new for o in e[0].mutated])
            scan.count = count + len(new)
        return scan


def slots_of(entries: Iterable[Entry]) -> Iterator[int]:
    return itertools.chain.from_iterable(map(operator.itemgetter(1), entries))


def independent(entries: Sequence[Entry]) -> int:
    """How many of the first entries come before one that uses what another thread has mutated.

    A program cannot tell threads apart, and one thread's refused write must not fail another's op.
    """
    writers: dict[int, int] = {}
    for index, (signature, slots, _, caller) in enumerate(entries):
        if any(writers.get(slot, caller) != caller for slot in slots):
            return index
        writers |= {slots[operand.position]: caller for operand in signature.mutated}
    return len(entries)
