"""Each device's tape: the ops that were called and have not yet run.

Only a flush changes a slot that a pending op touches. One lock covers recording and flushing.
"""

import contextlib
import dataclasses
import threading
from collections import Counter
from collections.abc import Iterator

import numpy as np

from torch_xlite import _C
from torch_xlite.compiler.layout import read_host
from torch_xlite.compiler.signature import Entry, Number, Signature
from torch_xlite.graph import modes
from torch_xlite.graph.executor import Executor, Run
from torch_xlite.graph.store import Store
from torch_xlite.runtime import observers
from torch_xlite.runtime.platform import Device, process

# Past this many ops the tape is cut at the next place that repeats, and at twice as many anywhere.
MAX_OPS = 2048
# Uploads stay in memory while a pending op needs them.
MAX_UPLOADED_BYTES = 1 << 28


class NeedsValues(Exception):
    """An op being captured read a value, so it cannot be expanded once for all calls."""


@dataclasses.dataclass
class Capture:
    """Ops and uploads that are set aside, to be replayed as the rule of one signature."""

    entries: list[Entry] = dataclasses.field(default_factory=list)
    constants: dict[int, np.ndarray] = dataclasses.field(default_factory=dict)


class Tape:
    def __init__(self, device: Device) -> None:
        self.device = device
        self.lock = threading.RLock()
        self.store = Store(device)
        self.executor = Executor(self.store)
        self.entries: list[Entry] = []
        self.capture: Capture | None = None
        self._written: set[int] = set()  # Slots that had a tensor before a pending op wrote them.
        self._touched: set[int] = set()  # The slots of the first `_scanned` entries.
        self._scanned = 0
        self._dead: set[int] = set()
        self._uploaded_bytes = 0
        self._anchor: Signature | None = None
        self._flushing = False

    def record(self, signature: Signature, slots: tuple[int, ...], words: bytes) -> None:
        """Append an op that only makes new tensors. Every op pays for each line here."""
        with self.lock:
            self.entries.append((signature, slots, words))
            if len(self.entries) >= MAX_OPS or modes.blocking.holders:
                self._consider_cut(signature)

    def record_checked(self, signature: Signature, slots: tuple[int, ...], words: bytes) -> None:
        """Append any op: also one that writes to existing tensors, or that has indices."""
        with self.lock:
            for bounds in signature.bounds:
                if isinstance(bounds.indices, Number):
                    continue
                slot = slots[bounds.indices.position]
                known = self.store.indices.get(slot)
                if known is None or slot in self._written:
                    continue
                layout, word = bounds.indices.layout, bounds.indices.word
                same_type = known.values.dtype == layout.spec.dtype
                if layout.neg or (
                    same_type and bounds.low <= known.low <= known.high < bounds.high
                ):
                    continue
                offset = 0 if word is None else memoryview(words).cast("q")[word]
                bounds.check(read_host(known.values, layout, offset))
            for operand in signature.written:
                self._written.add(slots[operand.position])
            self.record(signature, slots, words)

    def flush(self, cause: str) -> None:
        """Start the pending ops once the program before has ended. `explain()` shows the cause."""
        with self.lock:
            if self.capture is not None:
                raise NeedsValues
            if self._flushing:
                raise RuntimeError("Cannot wait for xlite in a finalizer or signal handler")
            process.refuse_bad_fork()
            try:
                self._flushing = True
                # A slot that dies later may have ops that are recorded later, so this comes first.
                self._dead.update(_C.drain_dead_slots(self.device.index))
                self.executor.settle()
                if self.entries:
                    self._run(cause)
                self._bury()
            finally:
                self._flushing = False

    def synchronize(self) -> None:
        """Run the pending ops and wait for them."""
        with self.lock:
            self.flush("the host waits for the device")
            self.executor.settle()

    def read(self, slot: int) -> np.ndarray | None:
        """The slot's value, read-only, or None if it was never written."""
        with self.lock:
            if slot in self._written or slot not in self.store.arrays or self.capture is not None:
                self.flush("a value is read on the host")
            process.refuse_bad_fork()
            self.executor.settle()
            return self.store.download(slot)

    def try_upload(self, slot: int, host: np.ndarray) -> bool:
        """Make `host` the slot's value, unless pending ops could tell."""
        with self.lock:
            if self._is_touched(slot):
                return False
            if self.capture is not None:
                self.capture.constants[slot] = host
                return True
            if self._uploaded_bytes > MAX_UPLOADED_BYTES:
                self.flush("uploads have piled up")
            if slot in self.store.arrays:
                self.executor.settle()  # Or its failure would be blamed on the new value.
            self._uploaded_bytes += host.nbytes + 1024
            self.store.upload(slot, host)
            return True

    @contextlib.contextmanager
    def capturing(self) -> Iterator[Capture]:
        """Set aside what is recorded within. Other threads wait meanwhile."""
        with self.lock:
            outer = self.entries, self.capture
            try:
                self.capture = Capture()
                self.entries = self.capture.entries
                yield self.capture
            finally:
                self.entries, self.capture = outer

    def _is_touched(self, slot: int) -> bool:
        if self.capture is not None:
            return any(slot in slots for _, slots, _ in self.entries)
        for _, slots, _ in self.entries[self._scanned :]:
            self._touched.update(slots)
        self._scanned = len(self.entries)
        return slot in self._touched

    def _consider_cut(self, latest: Signature) -> None:
        if self.capture is not None or self._flushing:
            return
        if modes.blocking:
            self.synchronize()
            return
        if len(self.entries) == MAX_OPS:
            # A loop that is always cut after the same op settles on a few programs. The rarer
            # that op, the fewer they are.
            uses = Counter(entry[0] for entry in self.entries[MAX_OPS // 2 :])
            self._anchor = min(uses, key=lambda s: (uses[s], s is not self._anchor))
        if latest is self._anchor or len(self.entries) >= 2 * MAX_OPS:
            self.flush("the tape is full")

    def _run(self, cause: str) -> None:
        entries = self.entries[:]  # A finalizer may record more at any time.
        run: Run | None = None
        try:
            run = self.executor.prepare(entries, self._dead)
            self.executor.dispatch(run, entries)
            self._finish(run, entries)
        except BaseException as error:
            if run is not None and run.results:
                self._finish(run, entries)
            elif isinstance(error, Exception):
                written = {slots[o.position] for s, slots, _ in entries for o in s.written}
                failure = self.executor.fail(written, error)
                self._finish(None, entries)
                raise failure from error
            raise  # Ctrl-C before the dispatch leaves the ops pending.
        if run.seconds or observers.listeners:
            self.executor.announce(run, cause)

    def _finish(self, run: Run | None, entries: list[Entry]) -> None:
        """Take ops that have run off the tape. Doing so twice is harmless."""
        if run is not None:
            self.executor.commit(run)
        for slot in self.store.indices.keys() & self._written:
            del self.store.indices[slot]
        if self.entries and self.entries[0] is entries[0]:
            self._touched, self._scanned = set(), 0
            del self.entries[: len(entries)]
        if not self.entries:
            self._written.clear()

    def _bury(self) -> None:
        self.store.drop(self._dead)
        self._dead.clear()
        self._uploaded_bytes = 0


class Tapes(dict[int, Tape]):
    """The tape of each device that has been used. Asking for another starts that device."""

    def __missing__(self, index: int) -> Tape:
        return self.setdefault(index, Tape(Device(index)))

    def flush(self, cause: str) -> None:
        for tape in list(self.values()):
            if tape.entries:
                tape.flush(cause)


tapes = Tapes()
