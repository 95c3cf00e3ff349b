"""Decides which ops run at once, and which wait on the tape to be compiled.

It rents, and then buys. Ops run at once, and the ledger notes their keys. A *stretch* is those
between two cuts. Each run of one adds what a program would have saved to its account, and once that
would pay for the compile, its keys are *hot*. The tape then takes ops from the stretch's first key
on, until a cut or a key that is not hot. A first key whose tapes lose time is given up again.

Only counts and sizes decide, never the clock or the disk cache, so a script takes the same course
every time.
"""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Callable

import torch

from torch_xlite import _C
from torch_xlite.backends.portable import Backend
from torch_xlite.backends.program import Program
from torch_xlite.compiler import costs, tiers
from torch_xlite.ir.graph import Graph
from torch_xlite.runtime import modes, observers
from torch_xlite.runtime.metrics import counts

ALLOWANCE, REGULAR, LASTING = 0.5, 64, 5000
"""The seconds that a process may spend ahead of its savings, on stretches that have run `REGULAR`
times and would pay for their compile within `LASTING` runs."""
TRUST = 0.1
"""The share of a stretch's price that its tapes may lose before its first key is given up."""
LOOP = 32
"""A stretch is a loop with no cut in it once it is this many times as long as its distinct keys."""
MAX_TRAIL = MAX_KNOWN = 1 << 16
MAX_ACCOUNTS = 4096

AT_ONCE = "an op runs at once"


@dataclasses.dataclass(slots=True)
class _Account:
    runs: int = 0
    rent: float = 0.0
    price: float | None = None
    barren: int = 0
    """The ledger's count of such ops at its last run."""


class Ledger:
    """One device's. Threads that race in it can change only when something is compiled."""

    def __init__(self, index: int, flush: Callable[[str], None]) -> None:
        self.index, self._flush = index, flush
        self.reset()

    def reset(self) -> None:
        self._known: set[int] = set()
        self._hot: set[int] = set()
        self._heads: dict[int | None, float] = {}  # With what each may still lose.
        self._head: int | None = None  # Of the stretch that the tape took last,
        self._taking = False  # and whether it still does.
        self._open: observers.Stretch | None = None
        self._trail: list[int] = []
        self._starts: list[int] = []  # Where in the trail a backward pass has ended.
        self._limit, self._work, self._moved = LOOP, (0, 0), 0.0
        self._barren = 0  # Counts the ops of stretches that earn nothing.
        self._account = functools.lru_cache(MAX_ACCOUNTS)(lambda _: _Account())
        self._credit, self._allowance = 0.0, ALLOWANCE

    def runs_now(self, key: int | None) -> bool:
        """For a call with this key, or with None one that reads values. Every op pays for this."""
        if modes.strict:
            return False
        if key in self._hot and (self._taking or key in self._heads):
            if not self._taking:
                self.cut("compiled ops follow")
                self._head, self._taking = key, True
            return False
        if not (stretch := self._open):
            self._taking = False
            self._flush(AT_ONCE)
            stretch = self._open = observers.Stretch()
            counts.interpreted += 1
        stretch.ops += 1
        if key in self._known:
            self._trail.append(key)
            if len(self._trail) >= self._limit:
                self._look_for_loop()
        else:
            self._meet(key)
        return True

    def cut(self, cause: str, joined: bool = False) -> None:
        """Here a tape is flushed, or would have been.

        With `joined`, what follows is bought together with what came before. A backward pass and
        its update share every weight, and would lose much in different tiers.
        """
        stretch, self._open, self._taking = self._open, None, False
        if joined:
            self._starts += [len(self._trail)] * bool(stretch)
        elif stretch or self._trail:
            self._close(stretch)
        else:
            self._moved = 0.0
        for listener in observers.listeners if stretch else ():
            listener.on_stretch(cause, stretch)

    def pays(self, graph: Graph, backend: Backend) -> bool:
        """Whether to compile a graph that has no program. If not, it is taken to run op by op."""
        account, loss = self._account(hash(graph)), costs.of_replay(graph)
        account.runs += 1
        account.rent += costs.saving(*costs.written(graph)) + loss
        missing = tiers.missing(graph, backend)
        price = sum(map(costs.price_of_graph, missing))
        # Credit is staked only on what has come back, or repeats itself.
        credit = self._credit if account.runs > 1 or graph not in missing else 0
        if price <= account.rent + credit and not _is_tier_fixed():
            self._credit -= max(0, price - account.rent)
            account.rent = 0
            return True
        self._settle(-loss)
        return False

    def pays_more_than_ops(self, graph: Graph, backend: Backend) -> bool:
        """On a backend with no first tier, whether to compile a graph, or else each of its ops.

        Each compile of a graph counts towards the programs of its ops. So ops that keep coming in
        other company end up with their own.
        """
        if _is_tier_fixed() or len(graph.signatures) == 1:
            return True
        own, uses = self._account(hash(graph)), Counter(graph.signatures)
        own.rent += costs.FLUSH * len(graph.signatures) + costs.saving(*costs.written(graph))
        price = sum(map(costs.price_of_graph, tiers.missing(graph, backend)))
        accounts = [self._account(signature.digest) for signature in uses]
        if price > own.rent + sum(max(0, costs.price(1) - each.rent) for each in accounts):
            for account in accounts:
                account.rent = costs.price(1)
            return False
        for account, count in zip(accounts, uses.values()):
            account.rent += price * count / len(graph.signatures)
        return True

    def note_hit(self, graph: Graph, program: Program) -> None:
        """A tape has found its program."""
        if program.saving is None:
            program.saving = max(0, costs.saving(*costs.written(graph)) - costs.FLUSH)
        self._settle(program.saving)

    def pays_whole(self, graph: Graph, program: Program) -> bool:
        """Whether a program in blocks has lost what its compile as a whole would cost."""
        loss = costs.LOST_IN_BLOCKS * (program.saving or 0)
        return not _is_tier_fixed() and self._has_lost(hash(program), graph, loss)

    def pays_unpadded(self, graph: Graph) -> bool:
        """Whether a graph has lost, in padded runs, what a program of its own would cost."""
        return self._has_lost(hash(graph), graph, costs.of_padding(graph))

    def _has_lost(self, key: int, graph: Graph, loss: float) -> bool:
        account = self._account((key,))
        account.price = account.price or costs.price_of_graph(graph)
        account.runs, account.rent = account.runs + 1, account.rent + loss
        if due := account.rent >= account.price and account.runs > 1:
            account.runs, account.rent = 0, 0
        return due

    def note_moves(self, tensors: int) -> None:
        """Tensors change their tier. Compiling both sides would save that, and so would neither."""
        self._moved += costs.MOVE * tensors
        self._settle(-costs.MOVE * tensors)

    def _settle(self, gain: float) -> None:
        if (left := self._heads.pop(self._head, None)) is not None and left + gain > 0:
            self._heads[self._head] = left + gain
        else:
            self._taking = False

    def _meet(self, key: int | None) -> None:
        """An op with new shapes or constants may never return, so it ends the stretch before it."""
        self._close(stretch := self._open)
        self._barren += 1
        if key is not None:
            if stretch:
                stretch.new += 1
            if len(self._known) >= MAX_KNOWN:
                self._known = set(self._hot) if len(self._hot) < MAX_KNOWN // 2 else set()
            self._known.add(key)

    def _look_for_loop(self) -> None:
        self._limit *= 2
        keys, (tensors, nbytes) = frozenset(self._trail), self._tally()
        if self._limit > MAX_TRAIL:
            self._close(self._open)
        elif len(self._trail) >= LOOP * len(keys) > 0:
            saved = self._account(keys).rent + costs.saving(tensors, nbytes)
            parts = _parts(self._trail, self._starts)
            if saved >= costs.price(len(keys)) and saved >= costs.price_of_keys(parts, tensors):
                self._close(self._open)

    def _tally(self) -> tuple[int, int]:
        tensors, nbytes = _C.drain_work(self.index)
        self._work = self._work[0] + tensors, self._work[1] + nbytes
        return self._work

    def _close(self, stretch: observers.Stretch | None) -> None:
        trail, starts, (tensors, nbytes) = self._trail, self._starts, self._tally()
        saving = costs.saving(tensors, nbytes) - costs.FLUSH * (1 + len(starts)) + self._moved
        self._trail, self._starts, self._limit, self._work, self._moved = [], [], LOOP, (0, 0), 0.0
        if saving > 0 and trail and not _is_tier_fixed():
            account = self._account(keys := frozenset(trail))
            # Ops that stay in this tier would take some of its tensors, and give them back.
            saving -= costs.MOVE * min(tensors / 4, self._barren - account.barren)
            account.runs, account.barren = account.runs + 1, self._barren
            if saving > 0:
                account.rent += saving
                self._consider(account, saving, keys, _parts(trail, starts), tensors, stretch)
                return
        self._barren += len(trail)

    def _consider(
        self,
        account: _Account,
        saving: float,
        keys: frozenset[int],
        parts: list[list[int]],
        tensors: int,
        stretch: observers.Stretch | None,
    ) -> None:
        ahead = min(self._allowance, saving * LASTING) if account.runs >= REGULAR else 0
        funds = account.rent + ahead
        if stretch and observers.listeners:
            stretch.earned = max(stretch.earned, funds / costs.price_of_keys(parts, tensors))
        if funds < costs.price(len(keys)):
            return
        price = account.price = account.price or costs.price_of_keys(parts, tensors)
        if funds >= price and (account.runs > 1 or sum(map(len, parts)) >= LOOP * len(keys)):
            self._allowance -= min(ahead, max(0, price - account.rent))
            self._credit += max(price, account.rent)
            account.runs, account.rent = 0, 0
            self._hot |= keys
            for head in {part[0] for part in parts}:
                self._heads[head] = self._heads.get(head, 0) + TRUST * price


def _parts(trail: list[int], starts: list[int]) -> list[list[int]]:
    """The keys of each tape that the trail would make."""
    return [trail[a:b] for a, b in itertools.pairwise([0, *starts, len(trail)]) if trail[a:b]]


def _is_tier_fixed() -> bool:
    """In deterministic mode a resumed process must give the same bits, so nothing is bought."""
    return torch.are_deterministic_algorithms_enabled()
