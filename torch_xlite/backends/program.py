"""What runs a graph, and how it is called."""

import dataclasses
import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from jax import Array

from torch_xlite.ir.steady import Derived
from torch_xlite.lowering.checks import PASSED, Check, Failure
from torch_xlite.runtime.dtypes import Spec

T = TypeVar("T")


@dataclasses.dataclass(eq=False)
class Program:
    """A compiled graph, and how its arguments and results map to the graph's slots.

    It takes the inputs, the words if there are any, and the derived values. It returns the outputs,
    and an array of one verdict for each check if there are any. A backend may add buffers to both.
    """

    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    specs: tuple[Spec, ...]
    """How each output is stored."""
    executable: Any = None
    """XLA's, unless the graph has no effect or has stages."""
    stages: tuple["Stage", ...] = ()
    checks: list[Check] = dataclasses.field(default_factory=list)
    derived: tuple[tuple[Derived, tuple[int, ...]], ...] = ()
    """Each with the places of its sources among the inputs."""
    buffers: Any = None
    """What its backend must know to give it those."""
    recycles: Counter[Spec] = dataclasses.field(default_factory=Counter)
    """Those among them that may be the buffers of deleted tensors."""
    deterministic: bool = False
    """Whether one of its ops was called in PyTorch's deterministic mode."""
    library_calls: Counter[str] = dataclasses.field(default_factory=Counter)
    better: "Program | None" = None
    """For one in blocks: the same as a whole, once that has paid. `strict()` never takes it."""
    handlers: list[Any] = dataclasses.field(default_factory=list)
    """What `_compat.execute` keeps between runs."""
    last_words: tuple[bytes, Any] = b"", None
    """With their array. Most runs have the words of the one before."""
    saving: float | None = None
    """The ledger's estimate for a run, once it has needed one."""
    seconds: float = math.inf
    """How long its last run took. That decides only on which thread it runs."""

    @classmethod
    def in_stages(
        cls, inputs: tuple[int, ...], outputs: tuple[int, ...], stages: Sequence["Stage"]
    ) -> "Program":
        specs = {slot: spec for s in stages for slot, spec in zip(s.outputs, s.program.specs)}
        program = cls(inputs, outputs, tuple(map(specs.__getitem__, outputs)), None, tuple(stages))
        for stage in stages:
            program.checks += stage.program.checks
            program.library_calls += stage.program.library_calls
            program.recycles.update(stage.program.recycles)
        return program

    @functools.cached_property
    def executables(self) -> tuple["Program", ...]:
        """What XLA runs for it."""
        every = [stage.program for stage in self.stages] or [self]
        return tuple(program for program in every if program.executable is not None)

    @functools.cached_property
    def has_layers(self) -> bool:
        """Whether its stages share a few programs and, unlike a loop's, have their own inputs."""
        distinct = {stage.program for stage in self.stages}
        return 2 * len(distinct) < len(self.stages) <= len(self.inputs)

    def arguments(self, arrays: Sequence[T], words: bytes, put: Any) -> list[T]:
        """From an array for each input."""
        if not words:
            return list(arrays)
        if (last := self.last_words)[0] != words:
            last = self.last_words = words, put(np.frombuffer(words, np.int64))
        return [*arrays, last[1]]

    def failures(self, results: Sequence[Array], get: Any) -> dict[int, Failure]:
        """For each entry with a check that failed in this run, the first."""
        found: dict[int, Failure] = {}
        verdicts = get(results[len(self.outputs)]).tolist()
        for place, check in enumerate(self.checks):
            if verdicts[place] != PASSED and check.entry not in found:
                found[check.entry] = check.failure(*verdicts[place : place + 2])
        return found

    @functools.cached_property
    def wants_dead_arrays(self) -> bool:
        """Whether to free deleted tensors before it runs, and not after."""
        return bool(self.recycles) or any(each.new_bytes >= 1 << 25 for each in self.executables)

    @functools.cached_property
    def new_bytes(self) -> int:
        """The memory that XLA allocates for a run."""
        if self.executable is None:
            return 0
        sizes = self.executable.get_compiled_memory_stats()
        return sizes.temp_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes


class Stage(NamedTuple):
    """The program of one block, in the terms of the whole graph."""

    program: Program
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    ended: tuple[int, ...]
    """The slots that nothing needs afterwards."""
    entries: tuple[int, ...]
    words: np.ndarray
    done: int | None
    """As `blocks.Block` has them."""
