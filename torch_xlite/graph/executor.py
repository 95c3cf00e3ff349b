"""Runs a detached tape as one program, and later learns whether it failed."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Collection, Sequence

import jax
import numpy as np
import torch
from torch.autograd import profiler

from torch_xlite.compiler import tiers
from torch_xlite.compiler.graph import Graph
from torch_xlite.compiler.layout import stored_spec
from torch_xlite.compiler.program import Program
from torch_xlite.compiler.signature import Entry
from torch_xlite.graph import modes
from torch_xlite.graph.store import Failure, Store, stored_as
from torch_xlite.lowering.checks import PASSED
from torch_xlite.runtime import observers
from torch_xlite.runtime.metrics import counts
from torch_xlite.runtime.observers import Way


@dataclasses.dataclass
class Run:
    """One execution of a program."""

    program: Program
    graph: Graph
    slots: list[int]
    """The slot that each of the graph's numbers stands for."""
    way: Way = Way.CACHED
    seconds: float = 0.0
    """Spent on getting the program."""
    results: list[list[jax.Array]] = dataclasses.field(default_factory=list)
    """Empty until the program is dispatched, and then its arrays."""
    failed_inputs: dict[int, Failure] | None = None

    @property
    def outputs(self) -> list[int]:
        return [self.slots[number] for number in self.program.outputs]


class Executor:
    """Keeps at most one program in flight. The tape's lock guards it."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.in_flight: Run | None = None

    def prepare(self, entries: Sequence[Entry], dead: Collection[int]) -> Run:
        """Find or compile the program. This changes no value, so it can be interrupted."""
        graph, slots = self.graph_of(entries, dead)
        device = self.store.device
        program = tiers.loaded(graph, device)
        if program is not None:
            return Run(program, graph, slots)
        if self._restore_dtypes(graph, slots):
            return self.prepare(entries, dead)
        start, disk_cache_hits = time.perf_counter(), counts.disk_cache_hits
        program = tiers.obtain(graph, device, must_compile=bool(modes.strict))
        way = Way.LOADED if counts.disk_cache_hits > disk_cache_hits else Way.COMPILED
        way = Way.INTERPRETED if program.interpreted else way
        return Run(program, graph, slots, way, time.perf_counter() - start)

    def graph_of(self, entries: Sequence[Entry], dead: Collection[int]) -> tuple[Graph, list[int]]:
        # This runs at every flush, so every loop in it is one of Python's built-in ones.
        signatures, slots, _ = zip(*entries)
        used = list(itertools.chain.from_iterable(slots))
        numbers = dict(zip(dict.fromkeys(used), itertools.count()))
        graph = Graph(
            signatures,
            tuple(map(numbers.__getitem__, used)),
            tuple(map(self.store.stored.get, numbers)),
            tuple(map(dead.__contains__, numbers)),
        )
        return graph, list(numbers)

    def dispatch(self, run: Run, entries: Sequence[Entry]) -> None:
        """Start the program. Donated inputs are gone after this, so `commit` must follow."""
        if not profiler._is_profiler_enabled:
            self._start(run, entries)
            return
        with observers.span("interpret" if run.program.interpreted else "run"):
            self._start(run, entries)
            with contextlib.suppress(jax.errors.JaxRuntimeError):  # `settle` raises it.
                jax.block_until_ready(run.results[0][-1:])

    def announce(self, run: Run, cause: str) -> None:
        """Tell observers of a committed run. This raises if warnings are errors."""
        for listener in observers.listeners:
            listener.on_flush(cause, run.graph, self.store.device, run.way, run.seconds)
        if not modes.strict:
            observers.repeats.count(run.way, "a new program")

    def _start(self, run: Run, entries: Sequence[Entry]) -> None:
        program, store = run.program, self.store
        if program.executable is None:
            run.results.append([])
            return
        arguments = [store.arrays[run.slots[number]] for number in program.inputs]
        if words := b"".join([entry[2] for entry in entries]):
            arguments.append(store.device.put(np.frombuffer(words, np.int64)))
        # No bytecode runs between the call and the keeping of its results, so no Ctrl-C can.
        run.results.extend(map(program.executable.execute, [arguments]))
        counts.executions += not program.interpreted

    def commit(self, run: Run) -> None:
        """Put the results in their slots. Doing so twice is harmless."""
        store, outputs = self.store, run.outputs
        store.arrays.update(zip(outputs, run.results[0]))
        store.stored.update(zip(outputs, map(stored_as, run.program.specs)))
        if store.failures:
            self._spread(run, {})
        self.in_flight = run if run.results[0] else None

    def settle(self) -> None:
        """Wait for the program in flight, and raise its first error."""
        run = self.in_flight
        if run is None:
            return
        last = run.results[0][-1]
        try:
            last.block_until_ready()
        except jax.errors.JaxRuntimeError as error:
            self.in_flight = None
            raise self.fail(run.outputs, error) from error
        failures: dict[int, Failure] = {}
        if run.program.checks:
            verdicts = zip(run.program.checks, np.asarray(last).tolist())
            for check, verdict in verdicts:
                if verdict != PASSED:
                    failures.setdefault(check.entry, check.failure(verdict))
            if failures:
                self._spread(run, failures)
        self.in_flight = None
        for failure in failures.values():
            raise failure()

    def fail(self, slots: Collection[int], cause: Exception) -> Exception:
        """Lose the slots to an error of XLA's, and give the exception that the user is to see."""
        text = f"xlite could not run the pending ops, so their results are lost: {cause}"
        exhausted = isinstance(cause, MemoryError) or "RESOURCE_EXHAUSTED" in text
        error = torch.OutOfMemoryError if exhausted else RuntimeError
        self.store.fail(slots, lambda: error(text))
        return error(text)

    def _spread(self, run: Run, failed_entries: dict[int, Failure]) -> None:
        """Mark each output that depends on a failed input or entry, and only those."""
        failures = self.store.failures
        if run.failed_inputs is None:
            run.failed_inputs = {n: failures[s] for n, s in enumerate(run.slots) if s in failures}
        failed = run.graph.spread(run.failed_inputs, failed_entries)
        for number in run.program.outputs:
            if number in failed:
                failures[run.slots[number]] = failed[number]
            else:
                failures.pop(run.slots[number], None)

    def _restore_dtypes(self, graph: Graph, slots: list[int]) -> bool:
        """Give slots that hold raw bytes, as loaded ones do, the dtype that the graph reads.

        On the host that costs nothing, and in the program it would cost a pass at every run.
        """
        raw = {n for n, stored in enumerate(graph.stored) if stored and stored.spec.dtype == "u1"}
        changed = False
        for signature, numbers, _ in graph.entries() if raw else ():
            for operand in (*signature.read, *signature.written):
                number, spec = numbers[operand.position], stored_spec(operand.layout)
                if number in raw and not operand.layout.empty and not signature.copies_storage:
                    raw.remove(number)
                    host = np.asarray(self.store.arrays[slots[number]]).reshape(-1)
                    if spec.dtype.itemsize > 1 and host.size == spec.nbytes:
                        typed = host.view(spec.dtype).reshape(spec.shape)
                        self.store.put(slots[number], self.store.device.put(typed))
                        changed = True
        return changed
