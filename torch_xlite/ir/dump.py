"""An op graph as text that reads like Python."""

from typing import Any

from torch_xlite.ir import trees
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.layout import Layout
from torch_xlite.ir.ops import Kind, Node, OpGraph, RunTimeNumber, Value, Word
from torch_xlite.ir.steady import Derived
from torch_xlite.runtime.dtypes import Spec


def dump(ops: OpGraph, graph: Graph) -> str:
    """One line for each op. Slots are `s0`, `s1`, ...; run-time values are `$0`, `$1`, ...

    A view or a write has a line only if it is not simply all of a storage.
    """
    printer = _Printer({value: f"s{slot}" for slot, value in ops.inputs.items()})
    inputs = ", ".join(f"s{n}: {_type(s.spec)}" for n, s in enumerate(graph.stored) if s)
    body = [line for node in ops.nodes if (line := printer.line(node))]
    outputs = ", ".join(f"s{slot}={printer.show(value)}" for slot, value in ops.outputs.items())
    return "\n    ".join([f"def program({inputs}):", *body, f"return dict({outputs})"])


class _Printer:
    def __init__(self, names: dict[Value, str]) -> None:
        self.names, self.count = names, 0

    def line(self, node: Node) -> str | None:
        if (same := _plainly(node)) is not None:
            self.names[node.outputs[0]] = self.show(same)
            return None
        call = self._call(node)
        for value in node.outputs:
            self.names[value], self.count = f"t{self.count}", self.count + 1
        types = ", ".join(_type(value.spec) for value in node.outputs if value.spec)
        return f"{', '.join(map(self.show, node.outputs)) or '_'} = {call}  # {types or 'storage'}"

    def show(self, value: Any) -> str:
        if isinstance(value, Value):
            return self.names[value.current]
        if isinstance(value, RunTimeNumber):
            word = value.words[0]
            return (
                self.show(word) if isinstance(word, Word) else repr(value.number.read(value.words))
            )
        if isinstance(value, Derived):
            return f"steady({', '.join(f's{slot}' for slot in value.slots)})"
        if isinstance(value, Word):
            return f"${value.place}"
        if isinstance(value, Layout):
            bits = ", conj" * value.conj + ", neg" * value.neg
            return f"{list(value.shape)}, {list(value.strides)}{bits}"
        if isinstance(value, Spec):
            return _type(value)
        return f"[{', '.join(map(self.show, value))}]" if type(value) is tuple else repr(value)

    def _call(self, node: Node) -> str:
        if isinstance(node.op, Kind):
            shown = [] if node.op is Kind.CONSTANT else list(map(self.show, node.arguments))
            return f"{node.op.name.lower()}({', '.join(shown)})"
        shown = [
            f"{parameter.name}={self.show(value)}" if parameter.kwarg_only else self.show(value)
            for parameter, value in zip(node.op._schema.arguments, node.arguments)
            if not (parameter.kwarg_only and _is_default(value, parameter.default_value))
        ]
        return f"{node.op.__name__.removesuffix('.default')}({', '.join(shown)})"


def _plainly(node: Node) -> Value | None:
    """The argument that the node only hands on, as far as a reader is concerned."""
    if node.op is Kind.KEEP:
        return node.arguments[1]
    if node.op not in (Kind.VIEW, Kind.WRITE):
        return None
    layout = node.arguments[1]
    strides = [stride for size, stride in zip(layout.shape, layout.strides) if size > 1]
    plain = layout.whole and strides == sorted(strides, reverse=True) and all(strides)
    handed = trees.leaves(node.arguments, Value)
    return handed[-1] if handed and plain and not (layout.conj or layout.neg) else None


def _is_default(value: Any, default: Any) -> bool:
    return value is None or value == default


def _type(spec: Spec) -> str:
    return f"{spec.dtype.name}{list(spec.shape)}"
