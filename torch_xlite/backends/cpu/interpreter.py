"""Runs a recorded op in place, as the first tier would have at its call.

An op that ATen cannot run as xlite would is a program of its own.
"""

import struct
from typing import Any

import numpy as np
import torch

from torch_xlite import _C
from torch_xlite.backends.portable import Backend, Compile, HostKernel
from torch_xlite.ir import trees
from torch_xlite.ir.bits import widens
from torch_xlite.ir.graph import Graph, Stored
from torch_xlite.ir.layout import Layout, stored_spec
from torch_xlite.ir.signature import Entry, Number, Operand, flags
from torch_xlite.lowering import schemas
from torch_xlite.lowering.checks import Check, OpFailed
from torch_xlite.runtime.dtypes import Spec
from torch_xlite.runtime.host import strided
from torch_xlite.runtime.metrics import counts
from torch_xlite.runtime.process import is_out_of_memory

Hosts = dict[int, torch.Tensor]
"""For each slot that has a value, any tensor in its memory."""


def run(
    backend: Backend, kernel: HostKernel | None, entry: Entry, hosts: Hosts, compile_op: Compile
) -> None:
    signature = entry[0]
    try:
        usable = kernel is not None and signature.flags == flags()
        if not (kernel and usable and _call_aten(backend, kernel, entry, hosts)):
            call_xla(backend, entry, hosts, compile_op)
    except OpFailed:
        raise
    except Exception as error:
        kind = torch.OutOfMemoryError if is_out_of_memory(error) else type(error)
        raise OpFailed(0, Check(str(signature.op), kind, str(error)).failure()) from None


def _call_aten(backend: Backend, kernel: HostKernel, entry: Entry, hosts: Hosts) -> bool:
    signature, slots, words, _ = entry

    def load(value: Any) -> Any:
        if type(value) is Operand:
            return _tensor(hosts, slots[value.position], value, words)
        if type(value) is Number:
            return _number(value, words)
        return list(map(load, value)) if type(value) is tuple else value

    for bounds in signature.bounds:
        bounds.check(torch.as_tensor(load(bounds.indices)).numpy(force=True))
    arguments = [load(value) for value in signature.call]
    for position in signature.wrapped:
        if not isinstance(arguments[position], torch.Tensor):
            arguments[position] = _C.wrap_number(arguments[position])
    results: Any = NotImplemented
    if kernel.function is not None:
        generator = torch.Generator(torch.device("xlite", backend.index))
        if signature.random:
            generator.set_state(torch.tensor(list(words[-16:]), dtype=torch.uint8))
        if (results := kernel.function(tuple(arguments), generator)) is None:
            return False
    if results is NotImplemented:
        results = schemas.call(signature.op, arguments)
    for operand, tensor in trees.pairs(signature.destinations[: len(results)], results):
        if tensor is None or operand not in signature.written:
            continue
        if operand not in signature.mutated:
            _adopt(hosts, slots, operand, tensor)
        elif tensor.is_conj() != operand.layout.conj:  # A few solvers turn the bit of `out`.
            tensor.conj().copy_(tensor.clone())
    return True


def call_xla(backend: Backend, entry: Entry, hosts: Hosts, compile_op: Compile) -> None:
    """Run the op as a program of its own."""
    signature, slots, words, _ = entry
    numbers = {slot: number for number, slot in enumerate(dict.fromkeys(slots))}
    layouts = {slots[o.position]: o.layout for o in trees.leaves(signature.call, Operand)}
    specs = {slot: _spec(at) for slot, at in layouts.items() if slot in hosts and not at.empty}
    graph = Graph(
        (signature,),
        tuple(numbers[slot] for slot in slots),
        tuple(Stored(specs[slot], shared=True) if slot in specs else None for slot in numbers),
        (False,) * len(numbers),
    )
    program, order = compile_op(graph, backend), list(numbers)
    if program.executable is None:
        return
    values = [_array(hosts[order[n]], specs[order[n]]) for n in program.inputs]
    arguments = program.arguments(list(map(backend.put, values)), words, backend.put)
    outputs, failures = backend.execute(program, arguments, [])[:2]
    counts.executions += 1
    if failures:
        raise OpFailed(0, failures[0])
    for number, array in zip(program.outputs, outputs):
        hosts[order[number]] = backend.to_host(array, shared=False)


def _tensor(hosts: Hosts, slot: int, operand: Operand, words: bytes) -> torch.Tensor:
    layout, held = operand.layout, hosts.get(slot)
    if held is None:
        held = hosts[slot] = torch.zeros(layout.nbytes, dtype=torch.uint8)
    offset = 0 if operand.word is None else struct.unpack_from("q", words, 8 * operand.word)[0]
    if held.dtype == layout.dtype and not (layout.conj or layout.neg or _has_bits(held)):
        return held.as_strided(layout.shape, layout.strides, offset)
    storage = held.untyped_storage()
    return strided(storage, layout.dtype, offset, layout.shape, layout.strides, *layout[4:6])


def _has_bits(tensor: torch.Tensor) -> bool:
    return tensor.is_conj() or tensor.is_neg()


def _adopt(hosts: Hosts, slots: tuple[int, ...], operand: Operand, tensor: torch.Tensor) -> None:
    """Make a result the slot's value, laid out as the signature promised."""
    layout = operand.layout
    if Layout.of(tensor) != layout or tensor.storage_offset() or _C.is_shared(tensor):
        target = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype)
        tensor = target.copy_(tensor)
    hosts[slots[operand.position]] = tensor.detach()


def _spec(layout: Layout) -> Spec:
    """As bytes, if the tensor's dtype could not carry the data that lies beside it."""
    lossy = layout.dtype == torch.bool or widens(layout.spec.dtype)
    return stored_spec(layout, Spec((layout.nbytes,), np.dtype(np.uint8)) if lossy else None)


def _array(held: torch.Tensor, spec: Spec) -> np.ndarray:
    raw = _C.storage_bytes(held)
    if raw.size != spec.nbytes:
        raw = np.pad(raw[: spec.nbytes], (0, max(0, spec.nbytes - raw.size)))
    return raw.view(spec.dtype).reshape(spec.shape)


def _number(number: Number, words: bytes) -> Any:
    value = number.read(
        struct.unpack_from(f"{number.encoding.itemsize // 8}q", words, 8 * number.word)
    )
    return torch.tensor(value, dtype=number.dtype) if number.tensor else value
