"""Some entries from the front of a tape, on their way to being run as one program."""

from collections.abc import Sequence
from typing import Any

from torch_xlite.backends.program import Program
from torch_xlite.compiler.buckets import Bucket, Family
from torch_xlite.graph.failures import Failures
from torch_xlite.graph.pending import slots_of
from torch_xlite.graph.store import Store
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.padded import Padded
from torch_xlite.ir.signature import Entry
from torch_xlite.lowering.checks import Failure
from torch_xlite.runtime.observers import Way
from torch_xlite.runtime.workers import Job


class Run:
    program: Program
    job: Job[Any]
    """It gives the program, and after the launch an `Outcome`."""
    way = Way.CACHED
    seconds = 0.0
    """Spent on getting the program."""
    family: Family | None = None
    """That of its graph, if it is padded."""

    def __init__(
        self,
        entries: list[Entry],
        first: int,
        dead: set[int],
        store: Store,
        failures: Failures,
        failed: dict[int, Failure],
    ) -> None:
        """`failed` has the entries that are known to fail. Those are left out, with dependents."""
        self.entries, self.first, self.dead, self.failed = entries, first, dead, failed
        self.troubled = bool(failed or (failures and failures.concern(slots_of(entries))))
        self.places: Sequence[int] = range(len(entries))
        """Where each of the graph's entries is among ours."""
        if self.troubled:
            self.places = failures.copy().follow(entries, failed)
            entries = [entries[place] for place in self.places]
        signatures, slots, words, _ = zip(*entries) if entries else [()] * 4
        self.graph, self.numbers = Graph.of(signatures, slots, store.stored.get, dead.__contains__)
        self.slots, self.words = list(self.numbers), b"".join(words)
        self.outputs: list[int] = []
        """The slots that it writes, once it is launched."""

    def pad(self, bucket: Bucket) -> None:
        own = (self.entries[place][2] for place in self.places)
        self.words = b"".join(map(Padded.words, bucket.entries, own))
        self.graph, self.family = bucket.graph, bucket.family

    def stop_after(self, count: int, program: Program) -> list[Entry]:
        """Become the run of that many of the graph's entries, and give the rest."""
        end = self.places[count] if count < len(self.places) else len(self.entries)
        self.entries, rest = self.entries[:end], self.entries[end:]
        self.failed = {place: failure for place, failure in self.failed.items() if place < end}
        self.dead = self.dead.difference(slots_of(rest))
        self.program, self.outputs = program, [self.slots[number] for number in program.outputs]
        return rest

    def may_fail(self, caller: int) -> bool:
        """Whether it could have an error for this thread."""
        risky = self.troubled or bool(self.program.checks)
        return risky and any(entry[3] == caller for entry in self.entries)
