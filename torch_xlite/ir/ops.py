"""The op graph: a tape as functional ops, with its views and writes spelled out.

It is built only for a graph that has no program. Each value is made once and never changes. A
tensor that is read just as it was written is the value itself, so one op's result is the next op's
argument. Otherwise it goes through its storage, with the nodes of `Kind`.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from torch_xlite.ir import trees
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.layout import Layout
from torch_xlite.ir.signature import Expansion, Number, Operand, Place, Signature, Unread
from torch_xlite.lowering import schemas
from torch_xlite.lowering.checks import Bounds
from torch_xlite.runtime.dtypes import Spec


class Kind(enum.Enum):
    """The nodes that are not ops, and their arguments. A storage of None was never written."""

    VIEW = "storage, layout, offset"
    WRITE = "storage, layout, offset, tensor"
    """Gives the storage with the tensor written into it."""
    KEEP = "before, after, born"
    """Gives the storage `after`, or `before` if the node's entry depends on a check that failed.
    `born` is the entry, if any, whose failure would have lost the storage anyway."""
    CONSTANT = "array"
    CAST = "tensor"


@dataclasses.dataclass(eq=False)
class Value:
    spec: Spec | None
    """None for a storage."""
    producer: "Node | None" = None
    otherwise: "Value | None" = None
    """What it is if the rule gives None for it, instead of zeros."""
    replacement: "Value | None" = None
    readers: "list[Node | None]" = dataclasses.field(default_factory=list)
    """As the graph was built. None stands for its outputs."""
    steady_slot: int | None = None
    """For an input that outlives the program unchanged."""

    @property
    def current(self) -> "Value":
        """What rewrites have put in its place, or else itself."""
        return self if self.replacement is None else self.replacement.current


class Word(NamedTuple):
    """One of the program's run-time values. Where one is known beforehand, it is a plain int."""

    place: int


class RunTimeNumber(NamedTuple):
    number: Number
    words: tuple[Word | int, ...]


@dataclasses.dataclass(eq=False)
class Node:
    op: schemas.OpOverload | Kind
    arguments: tuple[Any, ...]
    """Values, run-time numbers, constants and tuples of those. An op's follow its schema."""
    results: tuple[Any, ...]
    """For each of the rule's: a value, a tuple of values, or None."""
    entry: int
    """The tape's entry that it comes from, which an error names."""
    rule: Callable[..., tuple[Any, ...]] | Expansion | None = None
    bounds: tuple[Bounds, ...] = ()
    stream: tuple[Word | int, ...] | None = None
    """A random op's seed and offset."""
    words: Sequence[Word | int] = ()
    """All of its call's, from which the parts of a padded decomposition take theirs."""
    absorbed: bool = False
    """Whether a rewrite has done its work elsewhere, so that it may go once it is unused."""

    def __post_init__(self) -> None:
        self.inputs: list[Value] = trees.leaves(self.arguments, Value)
        self.outputs: list[Value] = trees.leaves(self.results, Value)
        for value in self.outputs:
            value.producer = self


class OpGraph(NamedTuple):
    inputs: dict[int, Value]
    nodes: list[Node]
    """In the order of their entries."""
    outputs: dict[int, Value]
    """Like the inputs, a storage for each slot."""

    def pruned(self) -> "OpGraph":
        """Without the nodes that nothing needs. An op stays, since it may have a check."""
        needed, nodes = {value.current for value in self.outputs.values()}, []
        for node in reversed(self.nodes):
            optional = node.absorbed or isinstance(node.op, Kind)
            if not optional or not needed.isdisjoint(node.outputs):
                needed.update(value.current for value in node.inputs)
                nodes.append(node)
        return self._replace(nodes=nodes[::-1])


def build(graph: Graph) -> OpGraph:
    inputs = {slot: Value(None) for slot, stored in enumerate(graph.stored) if stored}
    frame, born = _Frame(dict(inputs)), dict[int, int]()
    for frame.entry, (signature, slots, first) in enumerate(graph.entries()):
        kept = dict.fromkeys(slots[operand.position] for operand in signature.mutated)
        before = {slot: frame.storages.get(slot) for slot in kept if not graph.dead[slot]}
        frame.apply(signature, slots, [Word(first + i) for i in range(signature.words)])
        read = {slots[operand.position] for operand in signature.read} if kept else ()
        for operand in signature.written:
            slot = slots[operand.position]
            if slot not in kept:
                born[slot] = frame.entry
            elif operand.layout.whole and slot not in read:
                born.pop(slot, None)
        for slot, storage in before.items():
            if storage is not None:
                frame.set(slot, frame.add(Kind.KEEP, storage, frame.storages[slot], born.get(slot)))
    outputs = {slot: frame.storages[slot] for slot in graph.results()}
    built = OpGraph(inputs, frame.nodes, outputs).pruned()
    for node in (*built.nodes, None):
        for value in node.inputs if node else outputs.values():
            value.readers.append(node)
    for slot in inputs.keys() - outputs.keys():
        inputs[slot].steady_slot = None if graph.dead[slot] else slot
    return built


def expand(node: Node) -> list[Node]:
    """The nodes of a decomposed op's parts. Their values replace the node's."""
    expansion, frame = node.rule, _Frame({}, node.entry)
    assert isinstance(expansion, Expansion)
    for slot, array in expansion.constants.items():
        frame.set(slot, frame.add(Kind.CONSTANT, array))
    for places, values in zip(expansion.inputs, node.arguments):
        for place, value in zip(trees.leaves(places), trees.leaves(values)):
            if isinstance(value, Value):
                frame.write(place.slot, place.layout, _site(place, 0, node.words), value)
    for signature, slots, words, _ in expansion.entries:
        if isinstance(words, range):
            frame.apply(signature, slots, [node.words[place] for place in words])
        else:
            frame.apply(signature, slots, memoryview(words).cast("q").tolist())
    for value, place in trees.pairs(node.results, expansion.outputs):
        if value is None:
            continue
        if place is None:
            nothing = functools.partial(frame.add, Kind.CONSTANT, spec=value.spec)
            value.replacement = value.otherwise or nothing(np.zeros(*value.spec))
        else:
            found = frame.read(place.slot, place.layout, _site(place, 0, node.words))
            same = found.spec == value.spec
            value.replacement = found if same else frame.add(Kind.CAST, found, spec=value.spec)
    return frame.nodes


def _site(tensor: Operand | Place, offset: Word | int, words: Sequence[Word | int]) -> Any:
    """What `layout.read` takes for its offset."""
    if tensor.sizes is None:
        return offset
    return offset, *words[tensor.sizes :][: tensor.layout.words]


class _Frame:
    """The values of the slots at one point of the tape."""

    def __init__(self, storages: dict[int, Value], entry: int = 0) -> None:
        self.storages, self.entry = storages, entry
        self.nodes: list[Node] = []
        self._whole: dict[int, tuple[Layout, Value]] = {}  # What a slot was last written as.

    def add(self, kind: Kind, *arguments: Any, spec: Spec | None = None) -> Value:
        self.nodes.append(Node(kind, arguments, (Value(spec),), self.entry))
        return self.nodes[-1].results[0]

    def set(self, slot: int, storage: Value) -> None:
        self.storages[slot] = storage
        self._whole.pop(slot, None)

    def read(self, slot: int, layout: Layout, offset: Any) -> Value:
        if slot in self._whole and self._whole[slot][0] == layout:
            return self._whole[slot][1]
        return self.add(Kind.VIEW, self.storages.get(slot), layout, offset, spec=layout.spec)

    def write(self, slot: int, layout: Layout, offset: Any, tensor: Value) -> None:
        if layout.empty:
            return
        rest = None if layout.whole else self.storages.get(slot)
        self.set(slot, self.add(Kind.WRITE, rest, layout, offset, tensor))
        if layout.reads_back:
            self._whole[slot] = layout, tensor

    def apply(self, signature: Signature, slots: Sequence[int], words: list[Any]) -> None:
        if signature.copies_storage and slots[1] in self.storages:
            self.set(slots[0], self.storages[slots[1]])
            return

        def place(operand: Operand) -> tuple[int, Layout, Any]:
            offset = 0 if operand.word is None else words[operand.word]
            return slots[operand.position], operand.layout, _site(operand, offset, words)

        def load(argument: Operand | Unread | Number) -> Any:
            if isinstance(argument, Operand):
                return read[argument.position]
            if isinstance(argument, Unread):
                return argument.operand.layout.spec
            count = 1 + argument.encoding.is_complex
            return RunTimeNumber(argument, tuple(words[argument.word :][:count]))

        def result(operand: Operand) -> Value | None:
            spec, otherwise = operand.layout.spec, read.get(operand.position)
            return None if operand.layout.empty else Value(spec, otherwise=otherwise)

        read = {operand.position: self.read(*place(operand)) for operand in signature.read}
        node = Node(
            schemas.functional(signature.op),
            trees.map_only(Operand | Unread | Number, load, signature.arguments),
            trees.map_only(Operand, result, signature.destinations),
            self.entry,
            signature.rule,
            tuple(each._replace(indices=load(each.indices)) for each in signature.checks),
            tuple(words[-2:]) if signature.random else None,
            words,
        )
        self.nodes.append(node)
        for operand, value in zip(signature.written, node.outputs, strict=True):
            self.write(*place(operand), value)
