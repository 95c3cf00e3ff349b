"""The programs that are loaded, up to a bound."""

import itertools
import threading

from torch_xlite.backends.portable import Backend
from torch_xlite.backends.program import Program
from torch_xlite.ir.graph import Graph

# Linux allows a process 65,530 memory mappings by default, and the compiler crashes at that limit.
MAX_MAPPINGS = 24_000


class ProgramCache:
    """Drops the least recently used programs when their code takes too many memory mappings."""

    def __init__(self) -> None:
        self._lock = threading.RLock()  # A signal handler may flush within `graphs`.
        self._programs: dict[tuple[Backend, Graph], Program] = {}
        # Kept apart from the keys, because hashing a graph takes time in proportion to its length.
        self._last_used: dict[Program, int] = {}
        self._weights: dict[Program, int] = {}
        self._clock = itertools.count()
        self._has_garbage = False

    def __len__(self) -> int:
        return len(self._programs)

    def get(self, backend: Backend, graph: Graph) -> Program | None:
        with self._lock:
            program = self._programs.get((backend, graph))
            if program is not None:
                self._last_used[program] = next(self._clock)
            return program

    def add(self, backend: Backend, graph: Graph, program: Program) -> None:
        # A long graph takes memory even if little code comes of it.
        weight = max(_mappings(program), len(graph.signatures) // 32)
        with self._lock:
            self._weights[program] = weight
            self._last_used[program] = next(self._clock)
            self._programs[backend, graph] = program
            if sum(self._weights.values()) > MAX_MAPPINGS:
                self._shrink(MAX_MAPPINGS * 3 // 4)
                self._has_garbage = True

    def take_garbage(self) -> bool:
        """Whether to collect. JAX keeps a dropped program as long as its trace, which is cyclic."""
        found, self._has_garbage = self._has_garbage, False
        return found

    def graphs(self) -> list[Graph]:
        """Those of the loaded programs, the most recently used last."""
        with self._lock:
            keys = sorted(self._programs.items(), key=lambda item: self._last_used[item[1]])
            return [graph for (_, graph), _ in keys]

    def clear(self) -> None:
        with self._lock:
            self._shrink(0)

    def _shrink(self, budget: int) -> None:
        for program in self._programs.values():
            for inner in program.executables:
                self._last_used[inner] = max(
                    self._last_used.get(inner, 0), self._last_used[program]
                )
        newest_first = sorted(self._programs.items(), key=lambda item: -self._last_used[item[1]])
        totals = itertools.accumulate(self._weights[program] for _, program in newest_first)
        self._programs = dict(item for item, total in zip(newest_first, totals) if total <= budget)
        loaded = set(self._programs.values())
        self._programs = {
            key: program
            for key, program in self._programs.items()
            if loaded.issuperset(program.executables)
        }
        kept = self._programs.values()
        self._weights = {program: self._weights[program] for program in kept}
        self._last_used = {program: self._last_used[program] for program in kept}


def _mappings(program: Program) -> int:
    """A bound on the program's mappings: up to three for each kernel, and a few of its own."""
    if program.executable is None:
        better = program.better.executables if program.better else ()
        return 1 + sum(map(_mappings, better))
    return 6 + 3 * len(program.executable.hlo_modules()[0].computations())


programs = ProgramCache()
