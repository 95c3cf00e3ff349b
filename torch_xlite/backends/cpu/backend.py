"""A device on the CPU platform, with a PJRT client of its own.

That client's threads are not those of the user's JAX, so they can be as many as PyTorch's and keep
denormal numbers. It runs a program on the thread that calls it.
"""

import contextlib
import functools
import os
import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
import torch
from jax import Array
from jax.extend import core

from torch_xlite import _compat
from torch_xlite.backends.cpu import denormals, host_kernels, host_memory, interpreter, library
from torch_xlite.backends.cpu.buffers import MIN_CHECKED, Buffers, Pool
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.backends.cpu.memo import memo
from torch_xlite.backends.cpu.patterns import patterns
from torch_xlite.backends.cpu.restate import LIBRARY_FORMS, restate
from torch_xlite.backends.portable import Backend, Compile, HostKernel, Lowering, Outcome
from torch_xlite.backends.program import Program
from torch_xlite.ir.signature import Entry
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime import environment
from torch_xlite.runtime.process import trim_heap


class CpuBackend(Backend):
    patterns, kernels = patterns, kernels
    interprets, pads = True, False

    def __init__(self, index: int, threads: int) -> None:
        with environment.variable("PJRT_NPROC", str(threads)):
            super().__init__(index, _compat.synchronous_cpu_device())
        self.threads, self.pool = threads, Pool(self)
        with self.settings():
            denormals.keep_in_pool()

    @staticmethod
    def of(index: int) -> "CpuBackend":
        return _with_threads(index, torch.get_num_threads())

    def successor(self) -> Backend:
        """A client's threads are fixed. PyTorch has a count for each thread: take the main's."""
        if torch.get_num_threads() == self.threads:
            return self
        return (
            self.of(self.index) if threading.current_thread() is threading.main_thread() else self
        )

    @classmethod
    def switches(cls) -> set[str]:
        return super().switches() | LIBRARY_FORMS.keys()

    def fingerprint(self) -> Any:
        return super().fingerprint(), self.threads

    def has_spare_core(self) -> bool:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))  # As torchrun sets it.
        return len(os.sched_getaffinity(0)) > self.threads * ranks

    def release(self) -> None:
        self.pool.clear()
        memo.clear()
        trim_heap()

    def to_jax(self, array: Array) -> Array:
        theirs = jax.local_devices(backend="cpu")[self.index]
        return Backend(self.index, theirs).put(self.get(array))

    def from_jax(self, array: Array) -> Array:
        return self.put(self.get(array))

    @contextlib.contextmanager
    def settings(self) -> Iterator[None]:
        with super().settings(), library.with_threads(self.threads):
            yield

    def lower(self, program: Program, traced: core.ClosedJaxpr, donated: int) -> Lowering:
        restated = restate(traced)
        program.buffers = buffers = Buffers.of(program.specs[donated:], restated.spares)
        program.recycles = Counter(buffers.blanks)
        count = len(traced.in_avals)

        def function(*arrays: Array) -> list[Array]:
            return buffers.returned(restated.function(*denormals.kept(arrays[:count])))

        arguments = [*traced.in_avals, *buffers.specs()]
        given = [*range(donated), *range(count, len(arguments))]
        final = jax.jit(function, donate_argnums=given, keep_unused=True).trace(*arguments)
        program.library_calls = library.calls_in(final.jaxpr.jaxpr)
        return Lowering(final.lower(), restated.options)

    def execute(self, program: Program, arguments: list[Array], dead: list[Array]) -> Outcome:
        buffers = program.buffers
        derived = [
            host_memory.derived(self, value, [arguments[place] for place in places])
            for value, places in program.derived
        ]
        arguments += [array for array, _ in derived]
        if buffers.blanks or buffers.spares:
            arguments += self.pool.take(buffers, dead)
        dead.clear()
        if program.new_bytes >= MIN_CHECKED:
            self.pool.ensure_room(program.new_bytes)
        results = _compat.execute(program.executable, arguments, program.handlers)
        outcome = self._outcome(program, results)
        if buffers.spares:
            self.pool.give_back(buffers, results)
        return outcome

    def to_host(self, array: Array, shared: bool) -> torch.Tensor:
        return host_memory.borrow(self, array, shared)

    def from_host(self, tensor: torch.Tensor) -> Array | np.ndarray:
        return host_memory.give_back(self, tensor)

    def interpret(self, entry: Entry, hosts: dict[int, torch.Tensor], compile_op: Compile) -> None:
        kernel = self.host_kernel(entry[0].op, compile_op)
        interpreter.run(self, kernel, entry, hosts, compile_op)

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def host_kernel(op: OpOverload, compile_op: Compile) -> HostKernel | None:
        def run_alone(index: int, entry: Entry, hosts: dict[int, torch.Tensor]) -> None:
            interpreter.call_xla(CpuBackend.of(index), entry, hosts, compile_op)

        return host_kernels.find(op, run_alone)


@functools.cache
def _with_threads(index: int, threads: int) -> CpuBackend:
    return CpuBackend(index, threads)
