"""Ops that have no rule, but can be written in ops that do.

A decomposition runs once, on fresh xlite tensors, while the tape sets its ops aside. Those
then stand for it in the op graph, so views and in-place ops within need nothing of their own.
"""

import contextvars
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table

from torch_xlite.graph.call import Call, Plan
from torch_xlite.graph.fallback import plan_fallback
from torch_xlite.graph.functions import place_of
from torch_xlite.graph.signatures import Draft, unwrapped
from torch_xlite.graph.tape import NeedsValues
from torch_xlite.ir.calls import deliver, map_tensors, targets
from torch_xlite.ir.signature import Expansion
from torch_xlite.lowering import schemas
from torch_xlite.lowering.registry import Decomposition, Parameter, decompositions
from torch_xlite.lowering.schemas import OpOverload

_in_progress: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar("ops", default=())


def find_decomposition(op: OpOverload) -> tuple[OpOverload, Decomposition] | None:
    """Ours or else PyTorch's, with the form of the op that it is written for."""
    forms = (schemas.functional(op), op)
    for form in reversed(forms):
        if form in decompositions:
            ours = decompositions[form]
            return None if ours is None else (form, ours)
    return next(
        ((f, Decomposition(decomposition_table[f])) for f in forms if f in decomposition_table),
        None,
    )


def plan_decomposition(
    call: Call, form: OpOverload, function: Callable[..., Any], returns: tuple[Any, ...] | None
) -> Plan:
    """`returns` are the op's returns on placeholders, or None if the CPU cannot tell those."""
    parameters = [
        Parameter(None if argument.is_out or argument.name == "device" else argument.name)
        for argument in call.op._schema.arguments
    ]
    run = functools.partial(_run, call.op, form, function, call.device)
    each_time = Plan(functools.partial(_run_now, call.op, run))
    if returns is None or torch.Tag.nondeterministic_seeded in call.op.tags:
        return each_time  # Every call has its own shapes, or must reserve its own draws.
    draft = Draft(call, parameters, returns)
    if draft.has_numbers:
        return each_time  # They are not in the key, so they cannot become constants.

    description = draft.description()
    if description in _in_progress.get():
        return plan_fallback(call, "its decomposition needs the op itself", lasting=False)
    token = _in_progress.set((*_in_progress.get(), description))
    try:
        return draft.plan(description, functools.partial(_expand, draft, run))
    except NeedsValues:
        return each_time
    except Exception as error:  # The CPU kernel has accepted the call.
        return plan_fallback(call, f"its decomposition failed: {error}")
    finally:
        _in_progress.reset(token)


def _run(
    op: OpOverload,
    form: OpOverload,
    function: Callable[..., Any],
    device: torch.device,
    arguments: Any,
) -> tuple[Any, ...]:
    """Call the function, which is written for `form`, with the arguments of `op`."""
    inputs = []
    placement: dict[str, Any] = {"device": device}
    for declared, value in zip(op._schema.arguments, unwrapped(arguments)):
        if declared.is_out and form is not op:
            placement.setdefault("dtype", getattr(value, "dtype", None))
        elif declared.name not in schemas.PLACEMENT:
            inputs.append(value)
        elif value is not None:
            placement[declared.name] = value
    remaining = iter(inputs)
    values = [
        placement.get(a.name, a.default_value) if a.name in schemas.PLACEMENT else next(remaining)
        for a in form._schema.arguments
    ]
    args, kwargs = schemas.split(form, values)
    result = function(*args, **{name: v for name, v in kwargs.items() if v is not None})
    returns = schemas.as_returns(form, result)
    return (*returns, *(values[i] for i in targets(form)[len(returns) :] if i is not None))


def _run_now(op: OpOverload, run: Callable[..., tuple[Any, ...]], arguments: Any) -> list[Any]:
    return deliver(op, arguments, run(arguments))


def _expand(draft: Draft, run: Callable[..., tuple[Any, ...]]) -> Expansion:
    """Capture the decomposition's ops."""

    def on_fresh_tensors() -> tuple[Any, Any]:
        fresh = map_tensors(torch.empty_like, unwrapped(draft.call.arguments))
        return map_tensors(place_of, fresh), map_tensors(place_of, run(fresh))

    capture, (inputs, results) = draft.call.tape.captured(on_fresh_tensors)
    outputs = [_matched(*pair) for pair in zip(draft.outs, results, strict=True)]
    return Expansion(capture.entries, capture.constants, inputs, outputs)


def _matched(out: Any, result: Any) -> Any:
    """The result if the op has a use for it."""
    if type(out) is tuple:
        return [_matched(*pair) for pair in zip(out, result, strict=True)]
    if out is None or out.size == 0 or result is None:
        return None
    if result.layout.shape != out.shape:
        raise ValueError(f"it gave shape {result.layout.shape} where PyTorch has {out.shape}")
    return result
