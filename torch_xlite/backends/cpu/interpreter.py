"""Runs a graph op by op with ATen's kernels, where XLA's buffers are in the host's memory.

It reads its inputs in place and copies one before it writes to it, so an interrupted run changes
nothing. An op that ATen cannot run as xlite would, such as a random one, is a program of its own.
"""

import contextlib
import functools
import struct
import sys
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import torch

from torch_xlite import _C
from torch_xlite.backends.portable import Backend
from torch_xlite.backends.program import Program
from torch_xlite.ir import trees
from torch_xlite.ir.bits import widens
from torch_xlite.ir.graph import Graph, Stored
from torch_xlite.ir.layout import Layout, stored_spec
from torch_xlite.ir.signature import Number, Operand, Signature, flags
from torch_xlite.lowering import schemas
from torch_xlite.lowering.checks import Check, OpFailed
from torch_xlite.lowering.registry import Stream
from torch_xlite.runtime import interruptions
from torch_xlite.runtime.dtypes import Spec
from torch_xlite.runtime.host import storage_over, strided
from torch_xlite.runtime.metrics import counts
from torch_xlite.runtime.process import is_out_of_memory

Compile = Callable[[Graph, Backend], Program]


def run(
    backend: Backend,
    graph: Graph,
    program: Program,
    arrays: list[jax.Array],
    words: bytes,
    compile_op: Compile,
) -> list[np.ndarray]:
    """The program's outputs."""
    memory, outputs = _Interpreter(backend, compile_op), dict(zip(program.outputs, program.specs))
    for slot, array in zip(program.inputs, arrays):
        memory.borrow(slot, array)
    entries, now = list(graph.entries()), flags()
    last_use = {slot: index for index, entry in enumerate(entries) for slot in entry[1]}
    with _keeping_denormals():
        for index, (signature, slots, word) in enumerate(entries):
            interruptions.allow_ctrl_c()
            call = (
                memory.call_aten if signature.host and signature.flags == now else memory.call_xla
            )
            try:
                call(signature, slots, words[8 * word : 8 * (word + signature.words)])
            except OpFailed as error:
                raise OpFailed(index, error.failure) from None
            except Exception as error:
                kind = torch.OutOfMemoryError if is_out_of_memory(error) else type(error)
                raise OpFailed(
                    index, Check(str(signature.op), kind, str(error)).failure()
                ) from None
            for slot in slots:
                if last_use[slot] == index and slot not in outputs:
                    memory.forget(slot)
    return [memory.array(*output) for output in outputs.items()]


@contextlib.contextmanager
def _keeping_denormals() -> Iterator[None]:
    """Undo `torch.set_flush_denormal(True)`, which is for the CPU and does not reach programs."""
    flushing = sys.float_info.min / 2 == 0
    torch.set_flush_denormal(False)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)


class _Interpreter:
    """The memory of the slots, and the two ways to run an op on it."""

    def __init__(self, backend: Backend, compile_op: Compile) -> None:
        self.backend, self.compile_op = backend, compile_op
        self.storages: dict[int, Any] = {}
        self.borrowed: dict[int, np.ndarray] = {}  # The memory of storages that are XLA's.
        self.recent: dict[int, tuple[Layout, torch.Tensor]] = {}

    def call_aten(self, signature: Signature, slots: Any, words: bytes) -> None:
        def load(value: Any) -> Any:
            if type(value) is Operand:
                return self._tensor(slots[value.position], value, words)
            if type(value) is Number:
                return _number(value, words)
            return list(map(load, value)) if type(value) is tuple else value

        for operand in signature.mutated:
            self._own(slots[operand.position], operand.layout.nbytes)
        for bounds in signature.bounds:
            bounds.check(torch.as_tensor(load(bounds.indices)).numpy(force=True))
        arguments = [load(value) for value in signature.call]
        for position in signature.wrapped:
            if not isinstance(arguments[position], torch.Tensor):
                arguments[position] = _C.wrap_number(arguments[position])
        if signature.random and signature.host:
            stream = Stream(*np.frombuffer(words[-16:], np.uint64))
            with self.backend.settings():
                draw = functools.partial(signature.host, rng=stream)
                results = schemas.call(signature.op, arguments, draw)
        else:
            results = schemas.call(signature.op, arguments, signature.host)

        for destination, result in zip(signature.destinations, results):
            pairs = (
                zip(destination, result) if type(destination) is tuple else [(destination, result)]
            )
            for operand, tensor in pairs:
                if operand and operand not in signature.mutated and not operand.layout.empty:
                    self._adopt(slots, operand, tensor)

    def call_xla(self, signature: Signature, slots: Any, words: bytes) -> None:
        numbers = {slot: number for number, slot in enumerate(dict.fromkeys(slots))}
        layouts = {slots[o.position]: o.layout for o in trees.leaves(signature.call, Operand)}
        specs = {
            slot: stored_spec(layout, _raw_bytes(layout))
            for slot, layout in layouts.items()
            if slot in self.storages and not layout.empty
        }
        graph = Graph(
            (signature,),
            tuple(numbers[slot] for slot in slots),
            tuple(Stored(specs[slot], shared=True) if slot in specs else None for slot in numbers),
            (False,) * len(numbers),
        )
        backend, order = self.backend, list(numbers)
        program = self.compile_op(graph, backend)
        if program.executable is None:
            return
        arrays = [backend.put(self.array(order[n], specs[order[n]])) for n in program.inputs]
        outputs, failures = backend.execute(
            program, program.arguments(arrays, words, backend.put), []
        )
        counts.executions += 1
        if failures:
            raise OpFailed(0, failures[0])
        for number, array in zip(program.outputs, outputs):
            self.borrow(order[number], array)

    def _tensor(self, slot: int, operand: Operand, words: bytes) -> torch.Tensor:
        layout = operand.layout
        if slot in self.recent and self.recent[slot][0] == layout:
            return self.recent[slot][1]
        if slot not in self.storages or self.storages[slot].nbytes() < layout.nbytes:
            self._own(slot, layout.nbytes)
        offset = 0 if operand.word is None else struct.unpack_from("q", words, 8 * operand.word)[0]
        return strided(
            self.storages[slot], layout.dtype, offset, layout.shape, layout.strides, *layout[4:6]
        )

    def _adopt(self, slots: Any, operand: Operand, tensor: torch.Tensor | None) -> None:
        """Make a result the slot's value, laid out as the signature promised."""
        slot, layout = slots[operand.position], operand.layout
        if tensor is None:
            return
        # A few kernels return an argument, or one tensor twice.
        shared = tensor.untyped_storage() in map(self.storages.get, slots)
        if shared or Layout.of(tensor) != layout or tensor.storage_offset():
            target = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
            tensor = target.copy_(tensor)
        self.storages[slot], self.recent[slot] = tensor.untyped_storage(), (layout, tensor)

    def borrow(self, slot: int, array: jax.Array) -> None:
        self.forget(slot)
        self.borrowed[slot] = self.backend.get(array)
        self.storages[slot] = storage_over(self.borrowed[slot])

    def _own(self, slot: int, nbytes: int) -> None:
        """Give the slot memory that may be written."""
        old = self.storages.get(slot)
        if old is None or old.nbytes() < nbytes:
            new = torch.zeros(nbytes, dtype=torch.uint8).untyped_storage()
        elif slot in self.borrowed:
            new = torch.UntypedStorage(old.nbytes()).copy_(old)
        else:
            return
        self.forget(slot)
        self.storages[slot] = new

    def forget(self, slot: int) -> None:
        for table in (self.storages, self.borrowed, self.recent):
            table.pop(slot, None)

    def array(self, slot: int, spec: Spec) -> np.ndarray:
        """The slot's bytes as an array. A value that no op wrote is zeros."""
        if slot in self.borrowed:
            raw = self.borrowed[slot].reshape(-1).view(np.uint8)
        else:
            self._own(slot, 0)
            storage = self.storages[slot]
            raw = strided(storage, torch.uint8, 0, [storage.nbytes()], [1]).numpy()
        if raw.size != spec.nbytes:
            raw = np.pad(raw[: spec.nbytes], (0, max(0, spec.nbytes - raw.size)))
        return raw.view(spec.dtype).reshape(spec.shape)


def _raw_bytes(layout: Layout) -> Spec | None:
    """The storage as bytes, if the tensor's dtype could not carry the data that lies beside it."""
    lossy = layout.dtype == torch.bool or widens(layout.spec.dtype)
    return Spec((layout.nbytes,), np.dtype(np.uint8)) if lossy else None


def _number(number: Number, words: bytes) -> Any:
    value = number.read(
        struct.unpack_from(f"{number.encoding.itemsize // 8}q", words, 8 * number.word)
    )
    return torch.tensor(value, dtype=number.dtype) if number.tensor else value
