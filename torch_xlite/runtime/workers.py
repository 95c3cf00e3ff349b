"""Threads that compile and run programs, so that the user's can go on or be interrupted."""

import contextlib
import math
import queue
import threading
import time
from collections.abc import Callable
from typing import Any, Generic, TypeVar

from torch_xlite.runtime import interruptions

T = TypeVar("T")


class Job(Generic[T]):
    """One call. Unlike a `Future`, it can be awaited by a thread that Ctrl-C may stop anywhere."""

    value: T

    def __init__(self, function: Callable[[], T]) -> None:
        self.done = False
        self.error: Exception | None = None
        self._function = [function]
        self._ended: queue.SimpleQueue[None] = queue.SimpleQueue()

    def run(self) -> None:
        try:
            self.value = self._function.pop()()
        except Exception as error:
            self.error = error.with_traceback(None)  # Its frames would keep buffers alive.
        self.done = True
        self._ended.put(None)

    def wait(self, seconds: float = math.inf) -> bool:
        """Whether it is done within that time."""
        end = time.monotonic() + seconds
        while not self.done and time.monotonic() < end:
            # Each waiter wakes the next. The timeout is for when one is stopped before it has.
            with contextlib.suppress(queue.Empty):
                self._ended.put(self._ended.get(timeout=0.05))
        return self.done


class Worker:
    """Runs jobs in turn. It still takes them as the process ends, which an `Executor` does not."""

    def __init__(self, name: str) -> None:
        self._jobs: queue.SimpleQueue[Job[Any]] = queue.SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name=name, daemon=True)
        self._thread.start()
        self._open = True

    def submit(self, job: Job[Any]) -> None:
        if self._open:
            self._jobs.put(job)
        else:
            job.run()

    def close(self) -> None:
        """Wait for its jobs, and run later ones on their callers' threads.

        XLA crashes if it is at work while the process tears down.
        """
        last = Job(lambda: None)
        self.submit(last)
        self._open = False
        last.wait()

    def _serve(self) -> None:
        while True:
            job = self._jobs.get()
            with interruptions.no_collection:  # A finalizer might wait for this very job.
                job.run()
            del job


class Ticker:
    """Calls a function at intervals, on a thread of its own."""

    def __init__(self, name: str, seconds: float, function: Callable[[], None]) -> None:
        def serve() -> None:
            while not self._closed.wait(seconds):
                function()

        self._closed = threading.Event()
        self._thread = threading.Thread(target=serve, name=name, daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()
