"""Turns a tape's entries into runs, keeps at most one in flight, and takes in what each gives.

Its methods are called with the tape's lock held and interruptions held back, and never wait. Those
that would have to are generators, which yield a function that waits. Anything may have happened
to the device by the time that they go on.
"""

import functools
import gc
import operator
import time
from collections.abc import Callable, Generator
from typing import Any, NamedTuple, TypeVar

import torch
from torch.autograd import profiler

from torch_xlite import _C
from torch_xlite.backends.portable import Backend, Compile, Outcome
from torch_xlite.backends.program import Program
from torch_xlite.compiler import stages, tiers
from torch_xlite.compiler.background import Background
from torch_xlite.compiler.buckets import Families
from torch_xlite.compiler.cache import programs
from torch_xlite.compiler.ledger import Ledger
from torch_xlite.graph.failures import Failures, lost_to
from torch_xlite.graph.pending import Pending, independent, slots_of
from torch_xlite.graph.run import Run
from torch_xlite.graph.store import Store
from torch_xlite.ir.graph import Graph
from torch_xlite.lowering.checks import Failure, OpFailed
from torch_xlite.runtime import interruptions, modes, observers
from torch_xlite.runtime.metrics import counts
from torch_xlite.runtime.observers import Way
from torch_xlite.runtime.workers import Job, Worker

T = TypeVar("T")
Steps = Generator[Callable[[], Any], None, T]

QUICK = 3e-4
"""The seconds within which a program runs on the calling thread, which saves waking another."""
BRIEF = 0.5
"""The same for a program that the caller would wait for. Ctrl-C waits for it too."""
PATIENCE = 3
"""A step's old gradients wait for the next backward pass through this many other programs."""

_CALLER = operator.itemgetter(3)


class Part(NamedTuple):
    """Some consecutive entries."""

    length: int
    op_by_op: bool = False


class Executor:
    def __init__(self, backend: Backend, ledger: Ledger) -> None:
        self.store, self.pending, self.failures = Store(backend), Pending(), Failures()
        self.ledger, self.families = ledger, Families()
        self.worker = Worker(f"xlite:{backend.index}")
        self.background = Background(f"xlite:{backend.index} compiler")
        self.in_flight: Run | None = None
        self.compiles = True
        """False once a compile could no longer pay."""
        self.strict_until = 0
        """The entries before this position were recorded under `strict()`, or before that."""
        self.withholds = False
        """Whether a flush has left deleted tensors to a later one."""
        self._compiling: Run | None = None
        self._parts: list[Part] = []  # How to cut the first entries.
        self._failed: dict[int, Failure] = {}  # By position, pending entries that cannot run.
        self._dead: set[int] = set()
        self._patience = 0

    def flush(self, cause: str, awaited: bool) -> Steps[None]:
        """Launch the ops that are pending now. If `awaited`, also see them and all before end."""
        pending = self.pending
        end, idle = pending.end, not pending.entries
        while True:
            run, unstarted = self.in_flight, pending.taken < end
            if run is not None and (unstarted or (awaited and run.first < end)):
                yield from self.settle(run)
            elif not unstarted:
                break
            elif (run := self._compiling) is None:
                self._prepare(cause, awaited)
                if interruptions.are_waiting():
                    yield lambda: None
            elif not run.job.done:
                yield functools.partial(observers.await_compile, run.job, len(run.entries))
            elif programs.take_garbage():
                yield gc.collect
            else:
                self._compiled(run, cause, awaited)
        if idle:
            self.collect()

    def collect(self) -> None:
        """Free the slots of deleted tensors, if nothing is running."""
        if self.in_flight is self._compiling is None:
            self._bury(self._unneeded(0))
            self.withholds = False

    def settle(self, run: Run) -> Steps[None]:
        """See a run end, and put its results in their slots."""
        if not run.job.done:
            yield run.job.wait
        if self.in_flight is not run:
            return
        self.in_flight = None
        if run.job.error is not None:
            self._recover(run, run.job.error)
            return
        outputs, failed, stopped = run.job.value
        if stopped:
            self.pending.put_back(run.stop_after(*stopped))
        self.store.update(run.outputs, outputs, run.program.specs)
        if failed or run.troubled:
            self._follow(run, {run.places[entry]: failure for entry, failure in failed.items()})
        self._bury(run.dead)

    def _prepare(self, cause: str, awaited: bool) -> None:
        """Launch the first part of the tape, or start its compile, or cut it further."""
        store, pending = self.store, self.pending
        if (backend := store.backend.successor()) is not store.backend:
            store.move_to(backend)
        length, op_by_op = self._parts.pop(0) if self._parts else (None, False)
        entries, failed = pending.entries[:length], {}
        if len(set(map(_CALLER, entries))) > 1:
            del entries[independent(entries) :]
        if self._failed:
            places = range(pending.taken, pending.taken + len(entries))
            failed = {p - places[0]: f for p, f in self._failed.items() if p in places}
        if store.hosts:
            moved = store.to_arrays(slots_of(entries))
            self.ledger.note_moves(0 if self.background.orders else moved)
        parts = entries, pending.taken, self._unneeded(len(entries)), store, self.failures, failed
        run = Run(*parts)
        program = programs.get(backend, run.graph) if run.places else Program((), (), ())
        if program is None and store.restore_dtypes(run.graph, run.slots):
            run = Run(*parts)
            program = programs.get(backend, run.graph)
        forced = modes.strict or pending.taken < self.strict_until
        if program is None and (forced or not backend.interprets) and self._pad(run):
            program = programs.get(backend, run.graph)
        free = self.compiles and not (forced or op_by_op)
        if program is not None:
            if not forced:
                self.ledger.note_hit(run.graph, program)
            better = None if forced else program.better
            improves = free and program.has_layers and not better
            if improves and self.ledger.pays_whole(run.graph, program):
                self._compile(run, tiers.unfolded)
            else:
                self._launch(run, better or program, cause, awaited)
        elif get := tiers.compiled if forced else self._buy(run.graph, free):
            self._compile(run, get)
        else:
            with observers.span("interpret"):
                _C.call_cleanly(functools.partial(self._replay, run))
            counts.interpreted += 1
            for listener in observers.listeners:
                listener.on_flush(cause, run.graph, backend, Way.INTERPRETED, 0.0)

    def _buy(self, graph: Graph, free: bool) -> Compile | None:
        """How to get a program for a graph that has none, unless it is to run op by op."""
        backend = self.store.backend
        if not backend.interprets:
            whole = self.ledger.pays_more_than_ops(graph, backend)
            return tiers.compiled if whole else tiers.op_by_op
        if not free:
            return None
        if (graph, backend) not in self.background.orders:
            if not self.ledger.pays(graph, backend):
                return None
            if not backend.has_spare_core():
                return tiers.compiled
            self.background.start(graph, backend)
        return self.background.count_run(graph, backend)

    def _pad(self, run: Run) -> bool:
        """Give the run a graph that other lengths share, if there is one and it is worth it.

        Padding follows earlier lengths, so where a resumed process is promised the same bits, it
        must change none.
        """
        exact = not self.store.backend.pads or torch.are_deterministic_algorithms_enabled()
        bucket = self.families.bucket(run.graph, exact)
        if bucket is None or self.ledger.pays_unpadded(run.graph):
            return False
        for slot, old, new in zip(run.slots, run.graph.stored, bucket.graph.stored):
            if new is not None and new != old:
                self.store.resize(slot, new.spec)
        run.pad(bucket)
        return True

    def _compile(self, run: Run, get: Compile) -> None:
        def job() -> Program:
            before = counts.compiles, counts.disk_cache_hits
            program = get(run.graph, backend)
            loaded = counts.compiles == before[0] and counts.disk_cache_hits > before[1]
            run.way = Way.LOADED if loaded else Way.COMPILED
            if get is tiers.op_by_op:
                run.way, counts.interpreted = Way.INTERPRETED, counts.interpreted + 1
            return program

        backend, self._compiling = self.store.backend, run
        run.seconds, run.job = -time.perf_counter(), Job(job)
        self.worker.submit(run.job)

    def _replay(self, run: Run) -> None:
        """Run the entries one by one, in place, until a signal's handler is due."""
        store, failures = self.store, self.failures
        store.to_hosts(run.slots)
        last_use = {slot: place for place, entry in enumerate(run.entries) for slot in entry[1]}
        for place, entry in enumerate(run.entries):
            failure = self._failed.pop(run.first + place, None)
            if not (failure or (failures and not failures.copy().follow([entry], {}))):
                try:
                    store.backend.interpret(entry, store.hosts, tiers.compiled)
                except OpFailed as error:
                    failure = error.failure
            if failure or failures:
                failures.follow([entry], {0: failure} if failure else {})
            for slot in entry[1]:
                if last_use[slot] == place and slot in run.dead:
                    store.hosts.pop(slot, None)
            if interruptions.are_waiting() and place + 1 < len(run.entries):
                self.pending.take(place + 1)
                self._parts.insert(0, Part(len(run.entries) - place - 1, op_by_op=True))
                return
        self.pending.take(len(run.entries))
        self._bury(run.dead)

    def _compiled(self, run: Run, cause: str, awaited: bool) -> None:
        self._compiling = None
        if run.job.error is not None and run.family is not None:
            run.family.declined = True
            self._parts.insert(0, Part(len(run.entries)))
        elif run.job.error is not None:
            self._blame(run, run.job.error)
        else:
            run.seconds += time.perf_counter()
            self._launch(run, run.job.value, cause, awaited)

    def _launch(self, run: Run, program: Program, cause: str, awaited: bool) -> None:
        store, backend = self.store, self.store.backend
        run.program, run.outputs = program, list(map(run.slots.__getitem__, program.outputs))
        arrays = list(map(store.arrays.__getitem__, map(run.slots.__getitem__, program.inputs)))
        dead = self._dead_arrays(run, program)
        run.job = Job(functools.partial(_execute, backend, run, arrays, dead))
        if profiler._is_profiler_enabled:
            with observers.span("run"):
                run.job.run()
        elif not program.executables or program.seconds < (BRIEF if awaited else QUICK):
            run.job.run()
        else:
            self.worker.submit(run.job)
        self.pending.take(len(run.entries))
        self.in_flight = run
        for slot in store.indices.keys() & run.outputs if store.indices else ():
            del store.indices[slot]
        counts.executions += len(program.executables)
        if program.library_calls:
            counts.library_calls.update(program.library_calls)
        for listener in observers.listeners if run.places else ():
            listener.on_flush(cause, run.graph, backend, run.way, run.seconds)
        if run.seconds and not modes.strict:  # This raises if warnings are errors.
            observers.repeats.count(run.way, "a new program")

    def _dead_arrays(self, run: Run, program: Program) -> list[Any]:
        """Those that it is given. A few small programs may leave them for the next large one."""
        if program.wants_dead_arrays:
            self._patience, self.withholds = PATIENCE if program.recycles else 0, False
            return self.store.take(run.dead - run.numbers.keys())
        if self._patience:
            self._patience, self.withholds = self._patience - 1, True
            run.dead = run.dead & run.numbers.keys()
        return []

    def _follow(self, run: Run, failed: dict[int, Failure]) -> None:
        self.failures.follow(run.entries, failed | run.failed)
        for place in run.failed:
            del self._failed[run.first + place]

    def _recover(self, run: Run, error: Exception) -> None:
        """Try a run that broke off again, unless it had already taken over its inputs."""
        inputs = [run.slots[number] for number in run.program.inputs]
        if gone := {slot for slot in inputs if self.store.arrays[slot].is_deleted()}:
            failure = lost_to(error, "finish a program")
            self.store.drop(gone)
            self._follow(run, dict.fromkeys(run.places, failure))
            self._bury(run.dead)
            self.failures.lose(gone - run.dead, failure)
        else:
            self.pending.put_back(run.entries)
            self._blame(run, error)

    def _blame(self, run: Run, error: Exception) -> None:
        """Note the op at fault, or have the ops run in halves until it is found."""
        length = len(run.entries)
        if isinstance(error, OpFailed) or len(run.places) == 1:
            entry = error.entry if isinstance(error, OpFailed) else 0
            failure = getattr(error, "failure", None)
            failure = failure or lost_to(error, f"run {run.graph.signatures[0].op}")
            self._failed[run.first + run.places[entry]] = failure
            self._parts.insert(0, Part(length))
        else:
            half = run.places[len(run.places) // 2]
            self._parts[:0] = Part(half), Part(length - half)

    def _unneeded(self, after: int) -> set[int]:
        """The dead slots that no op needs, from this place on the tape."""
        self._dead.update(_C.drain_dead_slots(self.store.backend.index))
        later = self.pending.entries[after:]
        return self._dead.difference(slots_of(later)) if later else self._dead.copy()

    def _bury(self, slots: set[int]) -> None:
        self.store.drop(slots)
        self._dead -= slots
        if self.failures:
            self.failures.forget(slots)


def _execute(backend: Backend, run: Run, arrays: list[Any], dead: list[Any]) -> Outcome:
    start = time.perf_counter()
    outcome = stages.execute(backend, run.program, arrays, run.words, dead)
    run.program.seconds = time.perf_counter() - start
    return outcome
