"""Tables of rewrites on the op graph, and the matcher that applies them.

A rewrite may change the last bits of a result, and nothing else. `XLITE_DISABLE` turns one off by
the name of its function. Rewrites see a decomposed op whole, and then its parts.
"""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from torch_xlite.ir import ops, trees
from torch_xlite.ir.ops import Kind, Node, OpGraph, Value
from torch_xlite.ir.signature import Expansion
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime import modes

F = TypeVar("F", bound=Callable[..., Any])


class Op:
    """Matches a node by its first arguments: each is another `Op`, a name to bind, or `...`.

    The inner nodes must have no check, since they go if nothing else needs them. `name` binds the
    node itself.
    """

    def __init__(self, op: OpOverload | Kind, *arguments: Any, name: str | None = None) -> None:
        self.op, self.arguments, self.name = op, arguments, name

    def match(self, node: Node | None, names: dict[str, Any], nodes: list[Node]) -> bool:
        if node is None or node.op is not self.op:
            return False
        nodes.append(node)
        names |= {self.name: node} if self.name else {}
        for wanted, given in zip(self.arguments, node.arguments):
            argument = trees.map_only(Value, lambda value: value.current, given)
            if isinstance(wanted, str):
                names[wanted] = argument
            elif wanted is not ...:
                producer = argument.producer if isinstance(argument, Value) else None
                if not wanted.match(producer, names, nodes):
                    return False
        return True


class Patterns:
    """For each op, its rewrites in the order in which they are tried, inherited ones first."""

    def __init__(self, *inherited: "Patterns") -> None:
        self._inherited = inherited
        self._table: dict[Any, list[tuple[Op, Callable[..., Any]]]] = defaultdict(list)

    def rewrites(self, *patterns: Op) -> Callable[[F], F]:
        """Register a function of the outermost node and the bound names.

        It returns a value to stand for that node's one result, a node to stand for the node, or
        None to decline.
        """

        def register(function: F) -> F:
            for pattern in patterns:
                self._table[pattern.op].append((pattern, function))
            return function

        return register

    def names(self) -> set[str]:
        own = {function.__name__ for found in self._table.values() for _, function in found}
        return own.union(*(table.names() for table in self._inherited))

    def apply(self, graph: OpGraph) -> OpGraph:
        """The graph with every rewrite made and every decomposition expanded."""
        nodes = [new for node in graph.nodes for new in self._rewritten(node)]
        return graph._replace(nodes=nodes).pruned()

    def _candidates(self, op: Any) -> Iterator[tuple[Op, Callable[..., Any]]]:
        for table in self._inherited:
            yield from table._candidates(op)
        yield from self._table.get(op, ())

    def _rewritten(self, node: Node) -> Iterator[Node]:
        for pattern, function in self._candidates(node.op):
            names: dict[str, Any] = {}
            matched: list[Node] = []
            if modes.is_disabled(function.__name__) or not pattern.match(node, names, matched):
                continue
            if (new := function(node, **names)) is None:
                continue
            for inner in matched[1:]:
                inner.absorbed = True
            if isinstance(new, Node):
                yield from self._rewritten(new)
            else:
                node.outputs[0].replacement = new
                new.readers += node.outputs[0].readers
            return
        if isinstance(node.rule, Expansion):
            for part in ops.expand(node):
                yield from self._rewritten(part)
        else:
            yield node


def with_arguments(node: Node, **changes: Any) -> Node:
    """The same op with some arguments changed, by their names in its schema."""
    assert isinstance(node.op, OpOverload)
    names = [argument.name for argument in node.op._schema.arguments]
    named = dict(zip(names, node.arguments)) | changes
    return dataclasses.replace(node, arguments=(*named.values(), *node.arguments[len(names) :]))
