"""The last resort: copy the arguments to the host, run the CPU kernel, and copy back."""

import functools
from typing import Any

import torch

from torch_xlite.graph.call import Call, Plan
from torch_xlite.graph.host import stand_ins, without_repeats
from torch_xlite.graph.tape import tapes
from torch_xlite.ir.calls import deliver, map_tensors, targets, tensors
from torch_xlite.lowering import schemas
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime import modes, observers
from torch_xlite.runtime.metrics import counts
from torch_xlite.runtime.observers import Way


def plan_fallback(call: Call, reason: str = "it has no rule", lasting: bool = True) -> Plan:
    return Plan(functools.partial(_fall_back, call.op, call.device, reason), lasting=lasting)


def _fall_back(
    op: OpOverload, device: torch.device, reason: str, arguments: tuple[Any, ...]
) -> list[Any]:
    tape = tapes[device.index]
    with tape.lock:
        if tape.capture is not None:
            raise NotImplementedError(f"{op} needs the CPU, as {reason}")
    if modes.strict:
        raise NotImplementedError(f"{op} would run on the CPU, which strict() forbids: {reason}")
    if schemas.returns_view(op):
        raise NotImplementedError(f"{op} returns a view, which the CPU cannot give xlite")

    name = str(schemas.functional(op))
    for listener in observers.listeners:
        listener.on_fallback(name, reason)
    observers.repeats.count(Way.FALLBACK, name)

    on_host = stand_ins(op, arguments)
    for tensor, stand_in in zip(tensors(arguments), tensors(on_host)):
        if stand_in is not tensor:
            without_repeats(stand_in).copy_(without_repeats(tensor))
    for index, declared in enumerate(op._schema.arguments):
        if declared.name == "generator":  # The device's generator must decide the draw.
            seed = torch.empty((), dtype=torch.int64, device=device)
            seed.random_(generator=arguments[index])
            on_host[index] = torch.Generator().manual_seed(int(seed))

    with observers.span("fallback"):
        returns = schemas.call(op, on_host)
    counts.fallbacks[name] += 1
    results = [
        map_tensors(lambda tensor: tensor.to(device), returns[index])
        if target is None
        else on_host[target]
        for index, target in enumerate(targets(op))
    ]
    return deliver(op, arguments, tuple(results))
