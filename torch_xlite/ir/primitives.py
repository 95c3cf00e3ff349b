"""A traced program as one flat list of operations."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from jax.extend import core

from torch_xlite import _compat
from torch_xlite.lowering.channels import channels_second
from torch_xlite.lowering.promotion import MAY_CONTRACT, may_contract

# The primitives that only call another program, and the parameter that holds it.
_CALLS = {"jit": "jaxpr", "custom_jvp_call": "call_jaxpr", "custom_vjp_call": "call_jaxpr"}

VIEWS = frozenset({"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "dynamic_slice"})
"""The operations that only say where to look."""


@dataclasses.dataclass(eq=False)
class Value:
    aval: Any
    producer: "Node | None" = None
    array: Any = None
    """What stands for the value in the new trace, once its producer has been emitted."""

    @property
    def size(self) -> int:
        return math.prod(self.aval.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.aval.dtype.itemsize


@dataclasses.dataclass(eq=False)
class Node:
    eqn: Any
    inputs: list[Value]
    may_contract: bool
    """Whether it was traced within `promotion.may_contract()`."""
    outputs: list[Value] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def arrays(self) -> list[Any]:
        """What stands for the operands in the new trace."""
        return [value.array for value in self.inputs]

    def bind(self, *arrays: Any, **changes: Any) -> Sequence[Any]:
        """Emit the operation on these arrays, with some of its parameters changed."""
        if not self.may_contract:
            return _compat.bind(self.eqn, arrays, changes)
        with may_contract():
            return _compat.bind(self.eqn, arrays, changes)

    def again(self) -> Sequence[Any]:
        """Emit the operation as it is."""
        return self.bind(*self.arrays)


class Flat(NamedTuple):
    inputs: list[Value]
    nodes: list[Node]
    results: list[Value]


def emit(
    program: Flat, arguments: Sequence[Any], form: Callable[[Node], Sequence[Any]]
) -> list[Any]:
    """Trace the program again, with each operation as `form` emits it."""
    for value, array in zip(program.inputs, arguments, strict=True):
        value.array = array
    for node in program.nodes:
        for value, array in zip(node.outputs, form(node), strict=True):
            value.array = array
    return [value.array for value in program.results]


def flatten(program: core.ClosedJaxpr, whole: Callable[[Any], bool] = lambda eqn: False) -> Flat:
    """The operations that matter to the results. Calls that are not `whole` are inlined."""
    nodes: list[Node] = []
    inputs = [Value(var.aval) for var in program.jaxpr.invars]
    results = _inline(program, inputs, nodes, whole, False)
    needed, live = set(results), []
    for node in reversed(nodes):
        if node.eqn.effects or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs)
            live.append(node)
    return Flat(inputs, live[::-1], results)


def _inline(
    program: core.ClosedJaxpr,
    inputs: list[Value],
    nodes: list[Node],
    whole: Callable[[Any], bool],
    contracts: bool,
) -> list[Value]:
    jaxpr = program.jaxpr
    values = dict(zip(jaxpr.invars, inputs))
    values.update(
        (var, Value(var.aval, array=x)) for var, x in zip(jaxpr.constvars, program.consts)
    )

    def read(atom: Any) -> Value:
        return Value(atom.aval, array=atom.val) if isinstance(atom, core.Literal) else values[atom]

    for eqn in jaxpr.eqns:
        within = contracts or MAY_CONTRACT in str(eqn.source_info.name_stack)
        node = Node(eqn, [read(atom) for atom in eqn.invars], within)
        if node.name in _CALLS and not whole(eqn):
            node.outputs = _inline(eqn.params[_CALLS[node.name]], node.inputs, nodes, whole, within)
        else:
            node.outputs = [Value(var.aval, node) for var in eqn.outvars]
            nodes.append(node)
        values.update(zip(eqn.outvars, node.outputs))
    return [read(atom) for atom in jaxpr.outvars]


def leaves_channels_last(eqn: Any) -> bool:
    """Whether this is a call of `channels_second`, which a pass may want to find whole."""
    return eqn.params.get("name") == channels_second.__name__  # type: ignore[attr-defined]


def uses(jaxpr: core.Jaxpr, names: Sequence[str]) -> bool:
    """Whether the program has one of these operations, in a call or a loop included."""
    here = any(eqn.primitive.name in names for eqn in jaxpr.eqns)
    return here or any(uses(inner, names) for inner in core.subjaxprs(jaxpr))
