"""What runs a graph, and how it is called."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
from jax import Array

from torch_xlite.lowering.checks import PASSED, Check, Failure
from torch_xlite.runtime.dtypes import Spec

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Program:
    """A compiled graph, and how its arguments and results map to the graph's slots.

    It takes the inputs, and then the words if there are any. It returns the outputs, and then an
    array of one verdict for each check if there are any. A backend may add buffers after both.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    specs: tuple[Spec, ...]
    """How each output is stored."""
    executable: Any = None
    """XLA's, unless the graph has no effect or is interpreted."""
    interpreted: bool = False
    checks: list[Check] = dataclasses.field(default_factory=list)
    buffers: Any = None
    """What its backend must know to give it those."""
    library_calls: Counter[str] = dataclasses.field(default_factory=Counter)
    family: int = 0
    """The same for programs that have one sequence of ops."""
    seconds: float = math.inf
    """How long its last run took. That decides only on which thread it runs."""

    def arguments(self, arrays: Sequence[T], words: bytes, put: Any) -> list[T]:
        """From an array for each input."""
        return [*arrays, put(np.frombuffer(words, np.int64))] if words else list(arrays)

    def failures(self, results: Sequence[Array], get: Any) -> dict[int, Failure]:
        """For each entry with a check that failed in this run, the first."""
        found: dict[int, Failure] = {}
        verdicts = get(results[len(self.outputs)]).tolist() if self.checks else ()
        for check, verdict in zip(self.checks, verdicts):
            if verdict != PASSED and check.entry not in found:
                found[check.entry] = check.failure(verdict)
        return found

    @functools.cached_property
    def new_bytes(self) -> int:
        """The memory that XLA allocates for a run."""
        if self.executable is None:
            return 0
        sizes = self.executable.get_compiled_memory_stats()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
