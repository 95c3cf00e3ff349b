"""Foreach ops, as one entry on the tape that applies an ordinary op's rule to each element.

PyTorch defines them as loops over that op. A call that one entry cannot stand for, because it
raises, spans devices, or has a later element read what an earlier one wrote, runs that loop.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from typing import Any

import torch

from torch_xlite import _C
from torch_xlite.backends.portable import HostKernel
from torch_xlite.graph.call import Call, Plan, Planner
from torch_xlite.graph.host import span
from torch_xlite.graph.probe import probe
from torch_xlite.graph.signatures import Draft, operands_of
from torch_xlite.ir.calls import dense, on_device, tensors
from torch_xlite.ir.layout import Layout
from torch_xlite.lowering import registry, schemas
from torch_xlite.lowering.promotion import common_dtype
from torch_xlite.lowering.schemas import OpOverload

aten = torch.ops.aten

_PREFIX = "_foreach_"
_RENAMED = {"maximum": "clamp_min", "minimum": "clamp_max", "norm": "linalg_vector_norm"}
_LEFT_AS_LOOPS = ("copy", "clone", "mm")  # One at a time, these get special handling.


@functools.cache
def elements() -> dict[OpOverload, OpOverload]:
    """For each foreach op that can be one entry, the op that it applies."""
    found = {}
    for qualified in torch._C._dispatch_get_all_op_names():
        name, _, overload = qualified.removeprefix("aten::").partition(".")
        stem = name.removeprefix(_PREFIX).removesuffix("_")
        if name.startswith(_PREFIX) and stem not in _LEFT_AS_LOOPS:
            op = getattr(getattr(aten, name), overload or "default")
            for element in schemas.overloads(
                op, _RENAMED.get(stem, stem) + "_" * (name[-1] == "_")
            ):
                if registry.find_rule(element) and _places(op, element):
                    found[op] = element
    return found


def _places(op: OpOverload, element: OpOverload) -> list[int] | None:
    """Where each of the op's arguments goes among the element's, if they all fit."""
    theirs = element._schema.arguments
    by_name = {a.name: place for place, a in enumerate(theirs) if a.name in schemas.PLACEMENT}
    places = [by_name.get(a.name, place) for place, a in enumerate(op._schema.arguments)]
    for ours, place in zip(op._schema.arguments, places):
        kind = ours.type.getElementType() if isinstance(ours.type, torch.ListType) else ours.type
        if ours.is_out or place >= len(theirs) or str(kind) != str(theirs[place].type):
            return None
    rest = (argument for place, argument in enumerate(theirs) if place not in places)
    return places if all(argument.has_default_value() for argument in rest) else None


class Foreach(Planner):
    """A foreach op, given the `dispatch.Op` of its element."""

    def __init__(self, op: OpOverload, element: Any) -> None:
        super().__init__(op)
        self.element, self.host = element, HostKernel()
        self.places = _places(op, element.op) or []
        self.taken = [element.taken[place] for place in self.places]
        self.parameters = [element.parameters[place] for place in self.places]

    def _plan(self, call: Call) -> Plan:
        arguments, device = call.arguments, call.device
        loop = functools.partial(self.op._op_dk, torch._C.DispatchKey.CompositeExplicitAutograd)
        as_loop = Plan(lambda arguments: schemas.call(self.op, arguments, loop))
        if len({len(a) for a in arguments if isinstance(a, list)}) != 1:
            return as_loop
        calls = [Call(self.element.op, each, device, {}) for each in self._split(arguments)]
        if not calls or not self._fits(call, calls):
            return as_loop
        rule, taken = self.element.rule, self.element.taken

        def plan_element(each: Call) -> tuple[torch.Tensor, Any]:
            common = common_dtype(operands_of(each, taken), rule.promote)
            return dense(probe(each, None)[1][0]), common

        # A model repeats its shapes, and each is probed only once.
        kinds = list(map(_kind, calls))
        try:
            planned = {kind: plan_element(each) for kind, each in dict(zip(kinds, calls)).items()}
        except Exception:
            return as_loop
        results, commons = map(list, zip(*map(planned.__getitem__, kinds)))
        draft = Draft(call, self.taken, [results] if self.op._schema.returns else [])
        outs = draft.outs[0]

        def apply(places: slice, arguments: tuple[Any, ...], _: None) -> tuple[Any, ...]:
            each = zip(commons[places], outs[places], self._split(arguments), strict=True)
            return ([rule.apply(taken, dtype, (out,), a, None)[0] for dtype, out, a in each],)

        def of_element(place: int) -> tuple[str, Any]:
            return str(commons[place]), functools.partial(apply, slice(place, place + 1))

        # Only integers have errors that depend on data, and those must fail the whole op.
        apart = all(x.is_floating_point() for x in tensors(arguments))
        whole = functools.partial(apply, slice(None))
        return draft.plan(
            draft.description(commons), lambda: whole, rule_of_element=of_element if apart else None
        )

    def _split(self, arguments: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
        """The arguments of each element's call."""
        columns: list[Any] = [
            itertools.repeat(a.default_value) for a in self.element.op._schema.arguments
        ]
        for place, value in zip(self.places, arguments):
            columns[place] = value if type(value) in (list, tuple) else itertools.repeat(value)
        return zip(*columns)

    def _fits(self, call: Call, calls: Sequence[Call]) -> bool:
        shared = [value for value in call.arguments if isinstance(value, torch.Tensor)]
        listed = tensors([value for value in call.arguments if isinstance(value, list)])
        return (
            all(tensor.device == call.device for tensor in listed)
            and all(x.ndim == 0 and (x.is_cpu or x.device == call.device) for x in shared)
            and all(self.element.rule.accepts(each.op, each.arguments) for each in calls)
            and not (self.op._schema.is_mutable and _interfere(calls))
        )


def _interfere(calls: Sequence[Call]) -> bool:
    """Whether an element writes what another touches, as far as the call's key can tell."""
    users = defaultdict(list)
    for index, call in enumerate(calls):
        for tensor in filter(on_device, tensors(call.arguments)):
            if tensor.numel():
                users[_C.slot(tensor)].append((index, tensor))
    for index, call in enumerate(calls):
        written = call.arguments[0]
        for user, tensor in users[_C.slot(written)]:
            if user != index and written.numel() and not _apart(written, tensor):
                return True
    return False


def _apart(a: torch.Tensor, b: torch.Tensor) -> bool:
    (_, end), (start, _) = sorted([span(a), span(b)])
    return end <= start and all(map(aten.is_non_overlapping_and_dense, (a, b)))


def _kind(call: Call) -> Hashable:
    """Equal for calls that have the same layouts, numbers and overlaps."""
    slots: dict[int, tuple[int, int]] = {}

    def describe(x: Any) -> Hashable:
        if not (torch.is_tensor(x) and on_device(x)):
            return repr(x)
        offset = int(x.storage_offset())
        number, first = slots.setdefault(_C.slot(x), (len(slots), offset))
        return Layout.of(x), number, offset - first

    return tuple(map(describe, call.arguments))
