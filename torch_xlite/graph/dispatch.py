"""Decides how a call is served: by a rule, else by a decomposition, else by the CPU."""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch._decomp import decomposition_table

from torch_xlite import _C, backends
from torch_xlite.backends.portable import HostKernel
from torch_xlite.compiler import tiers
from torch_xlite.graph import foreach, transfer
from torch_xlite.graph.call import Call, Plan, Planner
from torch_xlite.graph.cuda_dtypes import find_substitute, lacked_dtypes
from torch_xlite.graph.decompose import find_decomposition, plan_decomposition
from torch_xlite.graph.fallback import plan_fallback
from torch_xlite.graph.probe import probe
from torch_xlite.graph.signatures import Draft, operands_of
from torch_xlite.ir.calls import deliver, dense, map_tensors, on_device, resize_like, tensors
from torch_xlite.ir.signature import Unread
from torch_xlite.lowering import precision, registry, rules, schemas  # noqa: F401  Registers the rules.
from torch_xlite.lowering.promotion import Promote, common_dtype
from torch_xlite.lowering.registry import Applied, Role, Rule
from torch_xlite.lowering.schemas import OpOverload

aten = torch.ops.aten


class Encoding(NamedTuple):
    """How the C++ kernel is to treat one argument. csrc/call.h explains the fields."""

    written: bool
    run_time: bool
    pinned: tuple[float, ...]
    keyed: bool
    overwritten: bool = False


class Op(Planner):
    """An op that is not a foreach op."""

    def __init__(self, op: OpOverload) -> None:
        super().__init__(op)
        self.rule = registry.find_rule(op)
        self.taken = self.rule.parameters(op) if self.rule else []
        self.parameters = [self._encoding(i, a) for i, a in enumerate(op._schema.arguments)]
        # A user's op can be deleted, and another defined under its name.
        self.lasting = op.namespace == "aten" or self.rule is not None
        self.multiplies = self.rule is None or self.rule.products is not None
        self.transfers = op in (aten._local_scalar_dense.default, aten.copy_.default)
        self.host = HostKernel() if self.transfers else self._host_kernel()

    def has_substitute(self, arguments: tuple[Any, ...]) -> bool:
        return bool(lacked_dtypes(self.op, arguments))

    def _host_kernel(self) -> HostKernel | None:
        """An op that would fall back has none, so that it is counted in every tier."""
        found = None if self.rule else find_decomposition(self.op)
        if not (self.rule or found) or schemas.returns_view(self.op):
            return None
        kernel = backends.host_kernel(self.op, tiers.compiled)
        return kernel and kernel._replace(reads=bool(found and found[1].reads_values))

    def _plan(self, call: Call) -> Plan:
        if self.op is aten._local_scalar_dense.default:
            return transfer.plan_item(call)
        if self.op is aten.copy_.default and call.arguments[0].device != call.arguments[1].device:
            return Plan(transfer.copy)
        if strangers := self._strangers(call):
            return Plan(functools.partial(_move_and_retry, self.op, call.device, strangers))

        try:
            return self._plan_as_on_cpu(call)
        except RuntimeError as refusal:
            if (substitute := find_substitute(call, refusal)) is None:
                raise
        return plan_decomposition(call, schemas.functional(self.op), substitute, None)

    def _plan_as_on_cpu(self, call: Call) -> Plan:
        rule = self.rule
        if rule is not None and rule.accepts(self.op, call.arguments):
            after, returns = self._probe(call, rule.infer)
            first = _plan_resize(call, after) or _plan_cast(call, rule)
            return first or self._plan_rule(call, rule, returns)
        if (found := find_decomposition(self.op)) is None:
            return plan_fallback(call)
        form, decomposition = found
        after, returns = self._probe(call, decomposition.infer, not decomposition.reads_values)
        if decomposition.reads_values:
            return plan_decomposition(call, form, decomposition.function, None)
        return _plan_resize(call, after) or plan_decomposition(
            call, form, decomposition.function, returns
        )

    def _probe(
        self, call: Call, infer: Any, layouts: bool = True
    ) -> tuple[list[Any], tuple[Any, ...]]:
        # Only the CPU kernel checks and resizes the tensors of an in-place or `out=` form.
        registered = self.op in registry.rules or self.op in registry.decompositions
        return probe(call, infer if registered else None, layouts)

    def _plan_rule(self, call: Call, rule: Rule, returns: tuple[Any, ...]) -> Plan:
        draft = Draft(call, self.taken, returns)
        common = common_dtype(operands_of(call, self.taken), rule.promote)
        given = [
            value.operand if isinstance(value, Unread) else value
            for parameter, value in zip(self.taken, draft.arguments)
            if parameter.name
        ]
        bounds = tuple(rule.bounds(*given)) if rule.bounds else ()
        apply = Applied(
            rule, self.taken, common, draft.outs, rule.products and precision.allowed(rule.products)
        )
        of_element = (lambda _: (str(common), apply)) if rule.by_element else None
        return draft.plan(
            draft.description(common), lambda: apply, bounds, rule.asks_for("rng"), of_element
        )

    def _strangers(self, call: Call) -> list[int]:
        """The arguments to move to the call's device first. Raises for those that may not move."""
        strangers = []
        for index, declared in enumerate(self.op._schema.arguments):
            encoding = self.parameters[index]
            for tensor in tensors(call.arguments[index]):
                number = tensor.is_cpu and tensor.ndim == 0 and not encoding.written
                if tensor.device == call.device or _C.is_wrapped_number(tensor):
                    continue
                if number and encoding.run_time:
                    continue
                if not (number or (tensor.is_cpu and schemas.may_be_on_host(declared))):
                    raise RuntimeError(
                        "Expected all tensors to be on the same device, but found at least two "
                        f"devices, {call.device} and {tensor.device}! (when checking argument "
                        f"`{declared.name}` of {self.op})"
                    )
                strangers.append(index)
        return strangers

    def _encoding(self, index: int, declared: torch.Argument) -> Encoding:
        written = schemas.is_written(self.op, declared)
        if self.rule is None:
            return Encoding(written, False, (), False)
        name, role = self.taken[index]
        pinned = tuple(self.rule.pinned.get(name or "", ()))
        if role is Role.SCALAR and isinstance(declared.default_value, int | float):
            pinned += (declared.default_value,)
        # A 0-d source of a copy is uploaded like any other, so that it compiles nothing.
        run_time = role not in (Role.CONSTANT, Role.SPEC) and self.op is not aten.copy_.default
        return Encoding(
            written, run_time, pinned, role is Role.KEYED, written and role is Role.SPEC
        )


def describe(name: str, overload: str) -> Planner:
    namespace, _, name = name.partition("::")
    op = getattr(getattr(getattr(torch.ops, namespace), name), overload or "default")
    element = foreach.elements().get(op)
    return Op(op) if element is None else foreach.Foreach(op, Op(element))


def claim_ops() -> None:
    """Take the ops that we lower from their composite kernels. Others reach us by themselves."""
    ours = [*registry.rules, *(op for op, found in registry.decompositions.items() if found)]
    # These would reach us in their `out=` form, after an allocation and a second set of checks.
    structured = [
        op
        for op in decomposition_table
        if isinstance(op, OpOverload)
        and schemas.has_kernel(op, "CompositeExplicitAutogradNonFunctional")
        and schemas.has_kernel(op, "CPU")
    ]
    forms = {*structured, *(form for op in ours for form in (op, *schemas.variants(op)))}
    forms.update(foreach.elements())
    _C.claim(
        sorted(
            form.name()
            for form in forms
            if form.namespace == "aten"
            and not schemas.has_kernel(form, "CompositeImplicitAutograd")
        )
    )


def _plan_resize(call: Call, after: list[Any]) -> Plan | None:
    """If the op resizes an argument, a plan that does so and calls the op again."""
    pairs = list(zip(tensors(call.arguments), tensors(after)))
    resized = {
        index: dense(new)
        for index, (old, new) in enumerate(pairs)
        if on_device(old) and old.shape != new.shape
    }
    if not resized:
        return None
    op, functional = call.op, schemas.functional(call.op)
    if functional is not op and not any(declared.is_out for declared in op._schema.arguments):
        # A few in-place forms grow `self`, and must read it before they do.
        return _plan_functional(op)

    def resize_and_retry(arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        found = tensors(arguments)
        for index, like in resized.items():
            resize_like(found[index], like)
        return schemas.call(op, arguments)

    # PyTorch warns each time that it resizes a tensor with elements, and the probe is what warns.
    return Plan(resize_and_retry, lasting=all(pairs[index][0].numel() == 0 for index in resized))


def _plan_cast(call: Call, rule: Rule) -> Plan | None:
    """If an elementwise result has a dtype of its own, a plan that rounds to that before `out=`."""
    op, functional = call.op, schemas.functional(call.op)
    inputs, outs = schemas.without_outs(op, call.arguments)
    promotes = rule.promote in (Promote.COMMON, Promote.FLOAT)
    elementwise = promotes or torch.Tag.pointwise in functional.tags
    if functional is op or len(outs) != 1 or not elementwise:
        return None
    dtype = outs[0].dtype
    if dtype.is_floating_point and all(tensor.dtype == dtype for tensor in tensors(inputs)):
        return None
    _, (result,) = probe(dataclasses.replace(call, op=functional, arguments=inputs), rule.infer)
    return None if result.dtype == dtype else _plan_functional(op)


def _plan_functional(op: OpOverload) -> Plan:
    """A plan that calls the op's functional form, and copies the results."""

    def call_and_deliver(arguments: tuple[Any, ...]) -> list[Any]:
        inputs, _ = schemas.without_outs(op, arguments)
        return deliver(op, arguments, schemas.call(schemas.functional(op), inputs))

    return Plan(call_and_deliver)


def _move_and_retry(
    op: OpOverload, device: torch.device, strangers: list[int], arguments: tuple[Any, ...]
) -> tuple[Any, ...]:
    moved = [
        map_tensors(lambda tensor: tensor.to(device), value) if index in strangers else value
        for index, value in enumerate(arguments)
    ]
    return schemas.call(op, moved)
