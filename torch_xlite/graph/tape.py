"""Each device's tape: the ops that were called and have not yet run.

Only a flush changes a slot that a pending op touches. One lock covers recording and flushing. The
C++ kernel puts an op's slots on the tape before it records the op, and `lend` takes them off.

Ctrl-C, a signal handler or a finalizer can come at any moment, and the last two may use the device.
Recording is one append. Every other change of state is made within `_drive`, which holds them back,
and lets them and other threads in whenever there is something to wait for.
"""

from __future__ import annotations  # Or each call would evaluate those of its inner function.

import atexit
import contextlib
import dataclasses
import functools
import operator
import os
import signal
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

import jax
import numpy as np

from torch_xlite import _C, backends
from torch_xlite.backends.portable import Backend
from torch_xlite.compiler.ledger import AT_ONCE, Ledger
from torch_xlite.graph.executor import Executor, Steps
from torch_xlite.graph.pending import slots_of
from torch_xlite.ir.layout import read_host
from torch_xlite.ir.signature import Entry, Number, Signature
from torch_xlite.lowering.checks import Bounds
from torch_xlite.runtime import interruptions, modes
from torch_xlite.runtime.process import process, trim_heap
from torch_xlite.runtime.workers import Ticker

# Past this many ops the tape is cut at the next place that repeats, and at twice as many anywhere.
MAX_OPS = 8192
# Uploads stay in memory while a pending op needs them.
MAX_UPLOADED_BYTES = 1 << 28
# After this many ops or uploads with no flush, deleted tensors no longer wait for one.
MAX_UNCOLLECTED = 8
# Nor do this many bytes of them, once the device has had nothing to do for this many seconds.
MIN_SWEPT_BYTES, IDLE = 1 << 24, 1.0

_READ = "a value is read on the host"

T = TypeVar("T")


class NeedsValues(Exception):
    """An op being captured read a value, so it cannot be expanded once for all calls."""


@dataclasses.dataclass
class Capture:
    """Ops and uploads that are set aside, to be replayed as the rule of one signature."""

    entries: list[Entry] = dataclasses.field(default_factory=list)
    constants: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


class Tape:
    def __init__(self, backend: Backend) -> None:
        self.lock: Any = threading.RLock()
        self.ledger = Ledger(backend.index, self.flush)
        self.executor = Executor(backend, self.ledger)
        self.store, self.pending = self.executor.store, self.executor.pending
        self.entries = self.pending.entries
        """Where ops are recorded: the pending ones, or those of a capture."""
        self.capture: Capture | None = None
        self._uploaded = 0, 0  # The bytes of uploads, since the flush that ended at that position.
        self._uncollected = 0, 0  # The same for the calls of `collect`.
        self._anchor: Signature | None = None
        self._idle_at: int | None = None
        self._sweeper = Ticker(f"xlite:{backend.index} sweeper", IDLE, self._sweep)

    @property
    def backend(self) -> Backend:
        return self.store.backend

    def record(self, entry: Entry) -> None:
        """Append an op. Every op pays for each line here."""
        with self.lock:
            self.entries.append(entry)
            if len(self.entries) < MAX_OPS and not modes.blocking:
                return
            cut = self.capture is None and (modes.blocking or self._is_full(entry[0]))
        if cut:
            if modes.blocking:
                self.synchronize()
            else:
                self.flush("the tape is full")

    def record_checked(self, entry: Entry) -> None:
        """Append an op that has indices. Those that the host knows are checked now."""
        signature, slots, words, _ = entry
        with self.lock:
            verified = [self._verify(bounds, slots, words) for bounds in signature.bounds]
        self.record((signature.unchecked, *entry[1:]) if all(verified) else entry)

    def _verify(self, bounds: Bounds, slots: tuple[int, ...], words: bytes) -> bool:
        """Whether the host knows the indices. Then it raises if they are out of range."""
        if isinstance(bounds.indices, Number) or self.capture is not None:
            return False
        place = bounds.indices
        slot, layout, word = slots[place.position], place.layout, place.word
        if slot in self.store.hosts:
            interruptions.held(functools.partial(self.store.to_arrays, [slot]))
        known = self.store.indices.get(slot)
        if known is None or layout.neg or self.pending.mutates(slot):
            return False
        if self.store.indices.get(slot) is not known:  # A signal's handler has run a program.
            return False
        same_type = known.values.dtype == layout.spec.dtype
        if not (same_type and bounds.low <= known.low <= known.high < bounds.high):
            offset = 0 if word is None else memoryview(words).cast("q")[word]
            bounds.check(read_host(known.values, layout, offset))
        return True

    def flush(self, cause: str) -> None:
        """Start the pending ops once the program before has ended. `explain()` shows the cause."""
        if self.entries:
            self._drive(self._flush(cause, awaited=False))

    def synchronize(self) -> None:
        """Run the pending ops and wait for them."""
        self.ledger.cut("the host waits for the device")
        self._drive(self._flush("the host waits for the device", awaited=True))
        if self.backend.copies_uploads:  # Pinned memory may be written again after this.
            self._drive(self._await_uploads())

    def note_read(self) -> None:
        """The host reads a slot that is off the tape."""
        self.ledger.cut(_READ)
        run = self.executor.in_flight
        if self.executor.failures.debts or (run and run.may_fail(_C.caller())):
            self.check(tuple)

    def collect(self) -> None:
        """Free the slots of deleted tensors, unless a program is likely to want their buffers."""
        calls, taken = self._uncollected
        self._uncollected = calls + 1 if taken == self.pending.taken else 0, self.pending.taken
        if self._uncollected[0] >= MAX_UNCOLLECTED and self.capture is None:
            self._drive(self._collect())

    def lend(self, slots: dict[int, Any]) -> bool:
        """Give slots to the first tier, by their handles in C++. False if one must stay."""
        executor, store = self.executor, self.store

        def steps() -> Steps[bool]:
            yield from self._catch_up(slots, self.pending.touches, AT_ONCE)
            while (run := executor.in_flight) and not run.numbers.keys().isdisjoint(slots):
                yield from executor.settle(run)
            troubled = executor.failures and executor.failures.concern(slots)
            if troubled or any(map(self.pending.touches, slots)):
                return False
            executor.collect()
            self.ledger.note_moves(len(slots) + 2)  # The call costs as much as two.
            store.to_hosts(slots)
            for slot, handle in slots.items():
                if not _C.receive(handle, memory := store.hosts.pop(slot, None)):
                    store.hosts |= {} if memory is None else {slot: memory}
                    return False
            return True

        return self._drive(steps())

    def read(self, slot: int) -> np.ndarray | None:
        """The slot's value, read-only, or None if it was never written."""
        self.ledger.cut(_READ)
        with self.lock:  # Most reads change nothing, and need hold nothing back.
            busy = self.entries or self.executor.in_flight or self.executor.failures
            if not (busy or self.capture) and (found := self.store.arrays.get(slot)) is not None:
                try:
                    return self.backend.get(found)
                except RuntimeError:
                    if not found.is_deleted():  # Or a signal's handler has just run a program.
                        raise

        def steps() -> Steps[np.ndarray | None]:
            array = yield from self._value(slot)
            return None if array is None else self.backend.get(array)

        return self._drive(steps())

    def share(self, slot: int, convert: Callable[[jax.Array | None], jax.Array]) -> jax.Array:
        """What the function makes of the slot's value, for the user's JAX. It is never donated."""

        def steps() -> Steps[jax.Array]:
            yield from self._flush("the host waits for the device", awaited=True)
            array = yield from self._value(slot)
            with self.backend.settings():
                converted = convert(array)
            if converted is array:
                self.store.put(slot, converted, shared=True)
            return self.backend.to_jax(converted)

        return self._drive(steps())

    def check(self, slots: Callable[[], Iterable[int]]) -> None:
        """Raise this thread's errors among the ops that have started, or that of a lost slot."""
        if not (self.executor.in_flight or self.executor.failures):
            return

        def steps() -> Steps[None]:
            if (run := self.executor.in_flight) and run.may_fail(_C.caller()):
                yield from self.executor.settle(run)
            yield from self._report()
            for slot in slots() if self.executor.failures else ():
                if slot in self.executor.failures.lost:
                    yield from self._value(slot)

        self._drive(steps())

    def try_upload(self, slot: int, host: np.ndarray) -> bool:
        """Make `host` the slot's value, unless pending ops could tell."""

        def steps() -> Steps[bool]:
            yield from self._make_room(host.nbytes)
            while (run := self.executor.in_flight) and (run.troubled or slot in run.numbers):
                yield from self.executor.settle(run)
            if self.pending.touches(slot):
                return False
            self.store.upload(slot, host)
            self.executor.failures.forget([slot])
            return True

        with self.lock:
            if self.capture is not None:
                if untouched := slot not in slots_of(self.entries):
                    self.capture.constants[slot] = host
                return untouched
        return self._drive(steps())

    def adopt(self, slot: int, array: jax.Array) -> None:
        """Make an array that its owner keeps the value of a new slot."""

        def steps() -> Steps[None]:
            yield from self._make_room(array.nbytes)
            self.store.put(slot, self.backend.from_jax(array), shared=True)

        self._drive(steps())

    def empty_cache(self) -> None:
        """Release deleted tensors and spare buffers."""

        def steps() -> Steps[None]:
            yield from self._flush("the host waits for the device", awaited=True)
            yield from self._collect()
            self.backend.release()

        self._drive(steps())

    def captured(self, function: Callable[[], T]) -> tuple[Capture, T]:
        """Call the function, and set aside what it records. Other threads wait meanwhile."""

        def call() -> tuple[Capture, T]:
            outer, capture = (self.entries, self.capture), Capture()
            try:
                self.entries, self.capture = capture.entries, capture
                return capture, function()
            finally:
                self.entries, self.capture = outer

        with self.lock:
            return interruptions.held(call)

    def resume(self, capture: Capture) -> None:
        """Have what was set aside run after all."""
        for slot, host in capture.constants.items():
            self.try_upload(slot, host)
        with self.lock:
            self.entries += capture.entries

    def close(self, finish: bool) -> list[Exception]:
        """End the work of its thread, and give the errors that nobody has had.

        With `finish`, the pending ops run first, since they may have some.
        """
        executor, debts = self.executor, self.executor.failures.debts
        executor.compiles = False
        self._sweeper.close()
        if finish:
            self._drive(executor.flush("the process ends", awaited=True))
        executor.background.worker.close()
        executor.worker.close()
        if run := executor.in_flight:
            self._drive(executor.settle(run))
        return [executor.failures.tell(caller) for caller in list(debts)]

    def _drive(self, steps: Steps[T]) -> T:
        while True:
            with self.lock:
                if self.capture is not None:
                    raise NeedsValues
                try:
                    wait = interruptions.held(steps.__next__)
                except StopIteration as stop:
                    return stop.value
            wait()

    def _flush(self, cause: str, awaited: bool) -> Steps[None]:
        yield from self.executor.flush(cause, awaited)
        yield from self._report()

    def _sweep(self) -> None:
        """No flush may ever come to free what was deleted."""
        run, before = self.executor.in_flight, self._idle_at
        self._idle_at = self.pending.end if run is None or run.job.done else None
        waiting = self.executor.withholds or _C.dead_bytes(self.backend.index) >= MIN_SWEPT_BYTES
        if waiting and before == self._idle_at is not None:
            self._drive(self._collect())
            trim_heap()

    def _settle(self) -> Steps[None]:
        while run := self.executor.in_flight:
            yield from self.executor.settle(run)

    def _await_uploads(self) -> Steps[None]:
        yield from self._settle()
        jax.block_until_ready(list(self.store.arrays.values()))

    def _collect(self) -> Steps[None]:
        yield from self._settle()
        self.executor.collect()

    def _catch_up(
        self, slots: Collection[int], awaits: Callable[[int], bool], cause: str
    ) -> Steps[None]:
        """Run the ops for which a slot `awaits`, and raise this thread's errors."""
        executor, caller, end = self.executor, _C.caller(), self.pending.end
        while True:
            run = executor.in_flight
            if run and (run.may_fail(caller) or not set(slots).isdisjoint(run.outputs)):
                yield from executor.settle(run)
            elif self.pending.taken < end and any(map(awaits, slots)):
                yield from executor.flush(cause, awaited=True)
            elif caller in executor.failures.debts:
                yield from self._report()
            else:
                return

    def _value(self, slot: int) -> Steps[jax.Array | None]:
        """The slot's array, which the next flush may donate."""
        executor, store = self.executor, self.store

        def awaits(slot: int) -> bool:
            has_value = slot in store.arrays or slot in store.hosts
            return not has_value or self.pending.mutates(slot)

        yield from self._catch_up((slot,), awaits, _READ)
        if slot in executor.failures.lost:
            raise executor.failures.meet(slot)
        if slot in store.hosts:
            store.to_arrays((slot,))
        return store.arrays.get(slot)

    def _report(self) -> Steps[None]:
        """Raise this thread's first error, once its pending ops have failed along with that op."""
        failures = self.executor.failures
        if failures.debts and (caller := _C.caller()) in failures.debts:
            yield from self.executor.flush("an op has failed", awaited=True)
            if caller in failures.debts:
                raise failures.tell(caller)

    def _make_room(self, nbytes: int) -> Steps[None]:
        if self._uploaded[0] > MAX_UPLOADED_BYTES and self._uploaded[1] == self.pending.taken:
            self._uploaded = 0, 0
            if not self.entries:
                yield from self._settle()  # A flush would not, and then free nothing.
            yield from self._flush("uploads have piled up", awaited=False)
        so_far = self._uploaded[0] if self._uploaded[1] == self.pending.taken else 0
        self._uploaded = so_far + nbytes + 1024, self.pending.taken

    def _is_full(self, latest: Signature) -> bool:
        if len(self.entries) == MAX_OPS:
            # A loop that is always cut after the same op settles on a few programs. The rarer
            # that op, the fewer they are.
            uses = Counter(map(operator.itemgetter(0), self.entries[MAX_OPS // 2 :]))
            self._anchor = min(uses, key=lambda s: (uses[s], s is not self._anchor))
        return latest is self._anchor or len(self.entries) >= 2 * MAX_OPS


class _Forbidden:
    """Stands for a lock in a forked child, where its holder may no longer exist."""

    def __enter__(self) -> None:
        process.refuse_bad_fork()

    def __exit__(self, *_: Any) -> None: ...


class Tapes(dict[int, Tape]):
    """The tape of each device that has been used. Asking for another starts that device."""

    _starting = threading.Lock()

    def __missing__(self, index: int) -> Tape:
        def start() -> Tape:
            with self._starting:
                return self.get(index) or self.setdefault(index, Tape(backends.start(index)))

        return interruptions.held(start)

    def flush(self, cause: str, joined: bool = False) -> None:
        """Cut every tape. `Ledger.cut` explains `joined`."""
        for tape in list(self.values()):
            tape.ledger.cut(cause, joined)
            tape.flush(cause)

    def forbid(self) -> None:
        _C.forget_tapes()
        for tape in self.values():
            tape.lock = _Forbidden()

    def close(self) -> None:
        """Print the errors that nobody has met, and see XLA's work end before the process does."""
        if process.in_bad_fork or not self:
            return
        for stream in filter(None, (sys.stdout, sys.stderr)):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        # Ctrl-C now ends the process at once. An exception would let it tear down around XLA.
        handler = signal.signal(signal.SIGINT, signal.SIG_DFL)
        for tape in list(self.values()):
            for error in tape.close(finish=not hasattr(sys, "last_value")):
                print("xlite: an op failed, and nothing waited for it:", file=sys.stderr)
                traceback.print_exception(error)
        signal.signal(signal.SIGINT, handler or signal.SIG_DFL)


tapes = Tapes()
os.register_at_fork(after_in_child=tapes.forbid)
atexit.register(tapes.close)
