"""Memory that programs are given, since faulting in what malloc gives costs a fifth of a step.

A *blank* is the buffer of a dead tensor, which a large output takes over.

A *spare* holds intermediate values from one run to the next. XLA keeps those in the buffer of any
output that is not yet computed. So a program gets spares as donated inputs, and gives them back as
outputs that it "computes" last, with a call that does nothing.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax import Array

from torch_xlite import _C
from torch_xlite.backends.portable import Backend
from torch_xlite.runtime.dtypes import Spec

MIN_BLANK = 1 << 20
"""From this many bytes on, faulting in an output can take thirty times as long as the op."""
MIN_CHECKED = 1 << 25
"""A program that needs this much memory is slow enough for room to be made for it first."""

RESERVE = 1 << 26
"""What it must leave for the compiler, which aborts the process if it gets no memory."""

MAX_ALLOCATORS = 256
"""Each shape of buffer has its own, a loaded program."""

_TARGET = "xlite_nothing"

jax.ffi.register_ffi_target(_TARGET, _C.NOTHING_HANDLER, platform="cpu")


class Buffers(NamedTuple):
    """Those that one program takes after its other arguments."""

    blanks: tuple[Spec, ...]
    spares: tuple[Spec, ...]

    @classmethod
    def of(cls, new_outputs: Sequence[Spec], spare_sizes: Sequence[int]) -> "Buffers":
        blanks = tuple(spec for spec in new_outputs if spec.nbytes >= MIN_BLANK)
        return cls(blanks, tuple(Spec((size,), np.dtype(np.uint8)) for size in spare_sizes))

    def specs(self) -> list[jax.ShapeDtypeStruct]:
        return [jax.ShapeDtypeStruct(*spec) for spec in self.blanks + self.spares]

    def returned(self, results: list[Array]) -> list[Array]:
        """The program's results, followed by its spares."""
        return [*results, *_undefined(self.spares, after=results)] if self.spares else results


class Pool:
    """The spares of one device that no program is using."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._idle: dict[Spec, list[Array]] = defaultdict(list)
        self._allocator = functools.lru_cache(MAX_ALLOCATORS)(self._compile_allocator)

    def take(self, buffers: Buffers, dead: list[Array]) -> list[Array]:
        """A program's buffers. Those that are neither idle nor among the dead arrays are made."""
        recycled = defaultdict(list)
        while dead:
            recycled[dead[-1].shape, dead[-1].dtype].append(dead.pop())
        blanks = [recycled[spec].pop() if recycled[spec] else None for spec in buffers.blanks]
        recycled.clear()
        spares = [self._idle[spec].pop() if self._idle[spec] else None for spec in buffers.spares]
        if any(got is None for got in spares):
            self.clear()  # So that no more is ever kept than one program has needed.
        found = list(zip(buffers.blanks + buffers.spares, blanks + spares))
        self.ensure_room(sum(spec.nbytes for spec, got in found if got is None))
        return [self._new(spec) if got is None else got for spec, got in found]

    def give_back(self, buffers: Buffers, results: Sequence[Array]) -> None:
        for spec, buffer in zip(buffers.spares, results[-len(buffers.spares) :]):
            self._idle[spec].append(buffer)

    def clear(self) -> None:
        self._idle.clear()

    def ensure_room(self, nbytes: int) -> None:
        """Raise MemoryError unless a program can have this much more memory.

        XLA allocates only after it has taken over the buffers of donated inputs.
        """
        if nbytes >= MIN_CHECKED:
            try:
                np.empty(nbytes + RESERVE, np.uint8)
            except MemoryError:
                self.clear()
                np.empty(nbytes + RESERVE, np.uint8)

    def _new(self, spec: Spec) -> Array:
        return self._allocator(spec).execute([])[0]

    def _compile_allocator(self, spec: Spec) -> Any:
        """A program that gives an untouched buffer which XLA owns, and so can donate.

        An upload would fill it, on one thread.
        """
        with self._backend.settings():
            return jax.jit(lambda: _undefined([spec])).lower().compile().runtime_executable()


def _undefined(specs: Sequence[Spec], after: Sequence[Array] = ()) -> Sequence[Array]:
    """Buffers that nothing writes, made once the arrays `after` are computed."""
    return jax.ffi.ffi_call(_TARGET, [jax.ShapeDtypeStruct(*spec) for spec in specs])(*after)
