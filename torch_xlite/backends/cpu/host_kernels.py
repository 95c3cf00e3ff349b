"""What the first tier calls for an op, where ATen's kernel would not give a program's answer."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xlite.backends.cpu import draws, host_products
from torch_xlite.backends.portable import HostKernel
from torch_xlite.ir.calls import deliver, targets
from torch_xlite.lowering import registry, schemas
from torch_xlite.lowering.registry import Rule
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import array_dtype

aten = torch.ops.aten

_INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_INEXACT = (
    *(torch.float16, torch.bfloat16, torch.float32, torch.float64),
    *(torch.complex32, torch.complex64, torch.complex128),
)
_MAX_COPIED = 1 << 17
"""Up to this many bytes, a copy of a tensor takes less time than a check in Python."""
_NUMBERS = {float: torch.float64, complex: torch.complex128}
# In place, their kernels would stop halfway at a divisor of zero.
_DIVISIONS = (aten.floor_divide_, aten.fmod_, aten.remainder_, aten.div_)
# These write as if `out` were contiguous.
_BLIND_TO_STRIDES = (aten.avg_pool3d.out, aten.gelu.out, aten.narrow_copy.out)


def find(op: OpOverload, run_alone: draws.RunAlone) -> HostKernel | None:
    rule = registry.find_rule(op)
    if rule and rule.asks_for("rng"):
        return draws.find(op, run_alone)
    if rule and rule.host:
        dtypes = tuple(d for d in _INEXACT if rule.host_if and rule.host_if(array_dtype(d)))
        function = (
            schemas.caller(op, rule.host) if op in registry.rules else _writing(op, rule.host)
        )
        return HostKernel(_only_for(dtypes, op, rule, function), dict.fromkeys(dtypes or [None], 0))
    if op.namespace != "aten":
        return host_products.find(op)
    if not schemas.cpu_kernel(op):
        return None
    if not rule and torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if op in _BLIND_TO_STRIDES:
        return HostKernel(functools.partial(_through_a_copy, op))
    if op.overloadpacket in _DIVISIONS:
        sizes: Any = dict.fromkeys(_INTEGERS, _MAX_COPIED)
        return HostKernel(functools.partial(_divide, op), sizes, undone=True)
    if rule and rule.bounds and op._schema.is_mutable:
        checked = functools.partial(_write_at_indices, op, rule, rule.parameters(op))
        return HostKernel(checked, {None: _MAX_COPIED}, undone=True)
    return host_products.find(op) or HostKernel()


def _only_for(
    dtypes: tuple[torch.dtype, ...], op: OpOverload, rule: Rule, function: schemas.Caller
) -> Any:
    count = sum(not each.is_out for each in op._schema.arguments)

    def call(arguments: tuple[Any, ...], _: torch.Generator) -> Sequence[Any] | None:
        if rule.when and not rule.accepts(op, arguments):
            return None
        for x in arguments[:count]:
            if not dtypes or (_NUMBERS.get(type(x)) or getattr(x, "dtype", None)) in dtypes:
                return function(arguments)
        return NotImplemented

    return call


def _writing(op: OpOverload, function: Callable[..., Any]) -> schemas.Caller:
    """An in-place or `out=` form also calls its own kernel, for the checks and the resizing."""

    def call(arguments: Sequence[Any]) -> tuple[Any, ...]:
        inputs, _ = schemas.without_outs(op, arguments)
        results = schemas.call(schemas.functional(op), inputs, function)
        returns = schemas.call(op, arguments)
        for target, result in zip(targets(op), results):
            if target is not None:
                arguments[target].copy_(result)
        return returns

    return call


def _through_a_copy(op: OpOverload, arguments: tuple[Any, ...], _: Any) -> Sequence[Any]:
    *inputs, out = arguments
    if out.is_contiguous():
        return schemas.call(op, arguments)
    return deliver(op, arguments, schemas.call(op, [*inputs, out.new_empty(out.shape)]))


def _divide(op: OpOverload, arguments: tuple[Any, ...], _: Any) -> Any:
    if not (arguments[0].is_floating_point() or torch.as_tensor(arguments[1]).all()):
        schemas.call(schemas.functional(op), arguments)
    return schemas.call(op, arguments)


def _write_at_indices(
    op: OpOverload, rule: Rule, parameters: Any, arguments: tuple[Any, ...], _: Any
) -> Sequence[Any]:
    """The kernel would stop halfway at a bad index, so then it is first tried on other memory."""
    assert rule.bounds is not None
    in_range = False
    with contextlib.suppress(Exception):  # The bounds take it that the call is sound.
        every = rule.bounds(*(value for p, value in zip(parameters, arguments) if p.name))
        in_range = all(bounds.holds_on_host() for bounds in every)
    if not in_range:
        pairs = zip(op._schema.arguments, arguments)
        schemas.call(op, [torch.empty_like(x) if each.is_write else x for each, x in pairs])
    return schemas.call(op, arguments)
