"""What failed ops have left behind, and which threads have yet to hear of them.

An op fails by itself, or because it reads what a failed op wrote. It then changes nothing: a tensor
that it would have made is *lost*, and one that it would have overwritten is *refused* and keeps its
value. On the CPU, its thread would have had an exception by then. So until that thread has had it
here, the thread's ops that read a refused tensor fail too.
"""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch

from torch_xlite.ir.signature import Entry
from torch_xlite.lowering.checks import Failure
from torch_xlite.runtime.process import is_out_of_memory


def lost_to(cause: Exception, task: str) -> Failure:
    """The failure of results that an error of XLA's has cost. It does not keep that error alive."""
    text = f"xlite could not {task}, so its results are lost: {type(cause).__name__}: {cause}"
    error = torch.OutOfMemoryError if is_out_of_memory(cause) else RuntimeError
    return lambda: error(text)


@dataclasses.dataclass
class _Debt:
    """What one thread has not been told."""

    failures: list[Failure] = dataclasses.field(default_factory=list)
    refused: dict[int, Failure] = dataclasses.field(default_factory=dict)

    def add(self, failure: Failure) -> None:
        if failure not in self.failures:
            self.failures.append(failure)

    def error(self) -> Exception:
        first, *others = self.failures
        error = first()
        if others:
            error.add_note(f"{len(others)} later ops failed too. The next had: {others[0]()!r}")
        return error


@dataclasses.dataclass
class Failures:
    lost: dict[int, Failure] = dataclasses.field(default_factory=dict)
    debts: dict[int, _Debt] = dataclasses.field(default_factory=dict)
    """By the caller of `_C.caller`."""

    def __bool__(self) -> bool:
        return bool(self.lost or self.debts)

    def copy(self) -> "Failures":
        debts = {c: _Debt(d.failures[:], dict(d.refused)) for c, d in self.debts.items()}
        return Failures(dict(self.lost), debts)

    def concern(self, slots: Iterable[int]) -> bool:
        refused = (debt.refused for debt in self.debts.values())
        return not set(self.lost).union(*refused).isdisjoint(slots)

    def follow(self, entries: Sequence[Entry], failed: Mapping[int, Failure]) -> list[int]:
        """Note what the entries do, given those that fail by themselves. Gives the sound ones."""
        return [i for i, entry in enumerate(entries) if self._follow(entry, failed.get(i))]

    def lose(self, slots: Iterable[int], failure: Failure) -> None:
        self.lost |= dict.fromkeys(slots, failure)

    def forget(self, slots: Iterable[int]) -> None:
        """These slots have new values, or are gone."""
        for slot in slots:
            self.lost.pop(slot, None)
            for debt in self.debts.values():
                debt.refused.pop(slot, None)

    def tell(self, caller: int) -> Exception:
        """The first error that the caller has not had. It stands for the later ones too."""
        return self.debts.pop(caller).error()

    def meet(self, slot: int) -> Exception:
        """The error of a lost slot. A thread is then told of it only if it had a write refused."""
        failure = self.lost[slot]
        for caller, debt in list(self.debts.items()):
            if failure in debt.failures and failure not in debt.refused.values():
                debt.failures.remove(failure)
            if not debt.failures:
                del self.debts[caller]
        return failure()

    def _follow(self, entry: Entry, own: Failure | None) -> bool:
        signature, slots, _, caller = entry
        refused: Any = self.debts[caller].refused if caller in self.debts else {}
        read = [slots[operand.position] for operand in signature.read]
        inherited = next(filter(None, (self.lost.get(s) or refused.get(s) for s in read)), None)
        failure = inherited or own
        if failure is None:
            self.forget(slots[o.position] for o in signature.written if o.layout.whole)
            return True
        mutated = {slots[operand.position] for operand in signature.mutated}
        self.lose({slots[operand.position] for operand in signature.written} - mutated, failure)
        if mutated or not inherited:
            debt = self.debts.setdefault(caller, _Debt())
            debt.add(failure)
            debt.refused |= dict.fromkeys(mutated, failure)
        return False
