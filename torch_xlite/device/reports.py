"""`explain()`: where a program flushes, compiles and falls back, and why."""

import contextlib
import dataclasses
import linecache
import threading
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator

from torch_xlite.backends.portable import Backend
from torch_xlite.compiler.build import lower, op_graph
from torch_xlite.compiler.cache import programs
from torch_xlite.graph.tape import tapes
from torch_xlite.ir.changes import first_change
from torch_xlite.ir.dump import dump
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.signature import Signature
from torch_xlite.runtime import observers
from torch_xlite.runtime.metrics import Metrics, counts
from torch_xlite.runtime.observers import Line, Way

_MAX_SHOWN = 5


@dataclasses.dataclass(frozen=True)
class Record:
    """One flush or fallback. Ops that have run at once count as a flush with no program."""

    line: Line
    way: Way
    cause: str
    program: int | None = None
    """The number of the flush's program in the report."""
    seconds: float = 0.0
    """Spent on compiling or loading the program."""
    change: str | None = None
    """How a new program differs from the nearest earlier one, or why there is no program."""


class Report:
    """What happened within `explain()`. Print it, or read `records`."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        self._lock = threading.RLock()
        self._numbers: dict[tuple[Graph, Backend], int] = {}
        # By their ops, and by the line that flushed them, the latest graphs.
        self._by_ops = {_ops(graph): graph for graph in programs.graphs()}
        self._by_line: dict[tuple[Line, str], Graph] = {}
        self._origins: weakref.WeakKeyDictionary[Signature, Line] = weakref.WeakKeyDictionary()

    def graph(self, program: int) -> str:
        """The program's op graph, as text that reads like Python."""
        graph, backend = list(self._numbers)[program]
        return dump(op_graph(graph, backend), graph)

    def stablehlo(self, program: int) -> str:
        """What XLA is given to compile for the program."""
        return lower(*list(self._numbers)[program])[1].module.as_text()

    def __str__(self) -> str:
        by_line: dict[Line, dict[str, list[Record]]] = defaultdict(lambda: defaultdict(list))
        for record in self.records:
            by_line[record.line][record.cause].append(record)
        text = []
        for line, by_cause in by_line.items():
            text.append(f"{line}  {linecache.getline(*line).strip()}".rstrip())
            for cause, records in by_cause.items():
                kind = "fallback" if records[0].way is Way.FALLBACK else "flush"
                text.append(f"  {len(records)} x {kind}: {cause}")
                text += [f"    {detail}" for detail in self._details(records)]
        return "\n".join(text) or "No flush and no fallback."

    def _details(self, records: list[Record]) -> Iterator[str]:
        at_once = Counter(r.change for r in records if r.program is None and r.change)
        for text, count in list(at_once.items())[-_MAX_SHOWN:]:
            yield f"{text} ({count} times)" if count > 1 else text
        graphs = [graph for graph, _ in self._numbers]
        groups = defaultdict(list)
        for record in records:
            if record.program is not None:
                groups[record.program, record.way].append(record)
        for (program, way), (first, *rest) in list(groups.items())[:_MAX_SHOWN]:
            took = f" in {first.seconds:.2f} s" if way in (Way.COMPILED, Way.LOADED) else ""
            times = f" {1 + len(rest)} times" if rest else ""
            because = f": {first.change}" if first.change else ""
            ops = len(graphs[program].signatures)
            yield f"program {program} ({ops} op{'s' * (ops > 1)}) {way}{took}{times}{because}"
        if len(groups) > _MAX_SHOWN:
            yield f"and {len(groups) - _MAX_SHOWN} more, which are in `records`"

    def on_signature(self, signature: Signature) -> None:
        self._origins[signature] = observers.users_line()

    def on_fallback(self, op: str, reason: str) -> None:
        self.records.append(Record(observers.users_line(), Way.FALLBACK, f"{op}, as {reason}"))

    def on_stretch(self, cause: str, stretch: observers.Stretch) -> None:
        if stretch.new:
            why = f"{stretch.new} had new shapes or constants"
        elif stretch.earned:
            why = f"they have earned {min(stretch.earned, 1):.0%} of their compile"
        else:
            why = "a program would save nothing"
        change = f"{stretch.ops} op{'s' * (stretch.ops > 1)} {Way.INTERPRETED}: {why}"
        self.records.append(Record(observers.users_line(), Way.INTERPRETED, cause, change=change))

    def on_flush(
        self, cause: str, graph: Graph, backend: Backend, way: Way, seconds: float
    ) -> None:
        line, ops = observers.users_line(), _ops(graph)
        with self._lock:
            is_new = way is not Way.CACHED and (graph, backend) not in self._numbers
            nearest = self._by_ops.get(ops) or self._by_line.get((line, cause))
            change = first_change(nearest, graph, self._name) if is_new and nearest else None
            self._by_ops[ops] = self._by_line[line, cause] = graph
            number = self._numbers.setdefault((graph, backend), len(self._numbers))
            self.records.append(Record(line, way, cause, number, seconds, change))

    def _name(self, signature: Signature) -> str:
        origin = self._origins.get(signature)
        return f"{signature.op} at {origin}" if origin else str(signature.op)


def _ops(graph: Graph) -> tuple[object, ...]:
    return tuple(signature.op for signature in graph.signatures)


def reset_metrics() -> None:
    """Set every count to zero."""
    for tape in list(tapes.values()):
        tape.ledger.cut("the counts are reset")  # So that the next op is counted.
    vars(counts).update(vars(Metrics()))


@contextlib.contextmanager
def explain() -> Iterator[Report]:
    """Collect a report of every flush, compile and fallback, on all threads. It changes none."""
    report = Report()
    observers.listeners.append(report)
    try:
        yield report
    finally:
        observers.listeners.remove(report)
