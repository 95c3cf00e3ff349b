"""Runs a program, which may be a row of others."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from jax import Array

from torch_xlite.backends.portable import Backend, Outcome
from torch_xlite.backends.program import Program
from torch_xlite.lowering.checks import Failure
from torch_xlite.runtime.dtypes import Spec


def execute(
    backend: Backend, program: Program, arrays: list[Array], words: bytes, dead: list[Any]
) -> Outcome:
    if program.stages:
        return _in_stages(backend, program, arrays, words, dead)
    if program.executable is None:
        return Outcome((), {})
    return backend.execute(program, program.arguments(arrays, words, backend.put), dead)


def _in_stages(
    backend: Backend, program: Program, arrays: list[Array], words: bytes, dead: list[Any]
) -> Outcome:
    """It stops after a stage with a failure, since no later one knows what depends on that."""
    values = dict(zip(program.inputs, arrays))
    made: dict[int, Spec] = {}
    every_word, recycler = np.frombuffer(words, np.int64), _Recycler(program.recycles)

    def stopped(count: int, failures: dict[int, Failure]) -> Outcome:
        so_far = Program((), tuple(made), tuple(made.values()))
        return Outcome([values[slot] for slot in made], failures, (count, so_far))

    for inner, inputs, outputs, ended, entries, places, done in program.stages:
        given = list(map(values.__getitem__, inputs))
        dead = recycler.exchange(dead, inner.recycles)
        try:
            results, failures, _ = execute(
                backend, inner, given, every_word[places].tobytes(), dead
            )
        except Exception:
            if not done or len(_unless_donated(given)) < len(given):
                raise
            return stopped(done, {})  # It will then raise as the first of a program.
        values.update(zip(outputs, results))
        made.update(zip(outputs, inner.specs))
        dead += _unless_donated([values.pop(slot) for slot in ended if made.pop(slot, None)])
        del given, results
        if failures:
            return stopped(entries[-1] + 1, {entries[at]: each for at, each in failures.items()})
    return Outcome([values[slot] for slot in program.outputs], {})


class _Recycler:
    """Keeps a dead array for as long as some later stage could take its buffer."""

    def __init__(self, wanted: Counter[Spec]) -> None:
        self._wanted = wanted.copy()
        self._kept: dict[Any, list[Array]] = defaultdict(list)

    def exchange(self, dead: list[Array], specs: Counter[Spec]) -> list[Array]:
        """Empties `dead`, and gives the arrays for the next stage."""
        for array in dead if self._wanted else ():
            spec: Any = array.shape, array.dtype
            if len(self._kept[spec]) < self._wanted[spec]:
                self._kept[spec].append(array)
        dead.clear()
        if not specs:
            return dead
        self._wanted.subtract(specs)
        return [self._kept[spec].pop() for spec in specs.elements() if self._kept[spec]]


def _unless_donated(arrays: list[Array]) -> list[Array]:
    return [array for array in arrays if not array.is_deleted()]
