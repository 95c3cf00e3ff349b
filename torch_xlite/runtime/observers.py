"""Tells whoever is watching what the backend does: explain(), the profiler and the user."""

import dataclasses
import enum
import functools
import sys
import sysconfig
import threading
import warnings
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import torch

from torch_xlite.runtime.workers import Job

LONG_COMPILE_SECONDS = 3.0

listeners: list[Any] = []
"""The reports of `explain()` that are open. Callers test this before they prepare any news."""


class Way(enum.StrEnum):
    """How some work was done."""

    CACHED = "cached"
    LOADED = "loaded from disk"
    COMPILED = "compiled"
    INTERPRETED = "run op by op"
    FALLBACK = "run on the CPU"


@dataclasses.dataclass(slots=True)
class Stretch:
    """Ops in a row that have run at once."""

    ops: int = 0
    new: int = 0
    """How many had shapes or constants that were never seen before."""
    earned: float = 0.0
    """The share of their compile that a program would have saved so far."""


class Line(NamedTuple):
    file: str
    number: int

    def __str__(self) -> str:
        return f"{self.file}:{self.number}"


class PerformanceWarning(UserWarning):
    """A loop keeps doing something slow."""


def span(name: str) -> Any:
    """A context manager that is an entry of torch.profiler."""
    return torch._C._profiler._RecordFunctionFast(f"xlite::{name}")


def await_compile(job: Job[Any], ops: int) -> None:
    """Show the wait for a compile in the profiler, and on a terminal if it takes long."""
    notice = f"xlite: XLA is compiling a program of {ops} ops. Later runs reuse it."
    with span("compile"):
        if not job.wait(LONG_COMPILE_SECONDS) and sys.stderr is not None and sys.stderr.isatty():
            print(notice, file=sys.stderr)
        job.wait()


class Repeats:
    """Warns, once for each slow way, when one line has taken it too often."""

    LIMITS = {Way.COMPILED: 16, Way.FALLBACK: 128}
    MAX_LINES = 4096

    def __init__(self) -> None:
        self._limits = dict(self.LIMITS)
        self._counts: Counter[tuple[Way, Line]] = Counter()

    def count(self, way: Way, what: str) -> None:
        limit = self._limits.get(way)
        if limit is None or listeners:
            return
        if len(self._counts) >= self.MAX_LINES:
            self._counts.clear()
        line = users_line()
        self._counts[way, line] += 1
        if self._counts[way, line] >= limit and self._limits.pop(way, 0):
            text = (
                f"This line has had {what} {way} {limit} times. To see why, run a few steps "
                "within `with torch.xlite.explain() as report:` and print the report."
            )
            warnings.warn_explicit(text, PerformanceWarning, *line)


repeats = Repeats()


def users_line() -> Line:
    """The innermost line that is the user's own, or failing that the outermost."""
    # No variable here may hold this frame: the cycle would keep the callers' tensors alive.
    lines = list(_outwards(sys._getframe()))
    if threading.current_thread() is not threading.main_thread():
        # A backward pass has a thread of its own, and its caller waits on another.
        lines += [
            line
            for top in sys._current_frames().values()
            if top.f_code.co_name == "_engine_run_backward"
            for line in _outwards(top)
        ]
    return next((line for line in lines if not line.file.startswith(_libraries())), lines[-1])


def _outwards(frame: FrameType | None) -> Iterator[Line]:
    while frame is not None:
        yield Line(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back


@functools.cache
def _libraries() -> tuple[str, ...]:
    installed = [sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")]
    folders = [*installed, Path(torch.__file__).parent, Path(__file__).parents[1]]
    return *(f"{folder}/" for folder in folders), "<frozen", "<eval_with_key>"
