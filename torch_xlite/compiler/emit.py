"""Walks an op graph under a JAX trace, and calls each op's rule."""

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.compiler.guards import Guards
from torch_xlite.ir import layout, trees
from torch_xlite.ir.graph import Graph
from torch_xlite.ir.ops import Kind, Node, OpGraph, RunTimeNumber, Value, Word
from torch_xlite.ir.steady import Derived
from torch_xlite.lowering import checks
from torch_xlite.lowering.checks import Check, OpFailed
from torch_xlite.lowering.promotion import convert
from torch_xlite.runtime.dtypes import array_dtype


def emit(
    ops: OpGraph,
    graph: Graph,
    storages: dict[int, Array],
    words: Array | None,
    derived: Iterable[tuple[Derived, Array]] = (),
) -> tuple[dict[int, Array], list[tuple[Check, Array]]]:
    """The storages of the graph's outputs, and its checks with their verdicts."""
    with checks.collecting() as found:
        arrays: dict[Any, Array] = {ops.inputs[slot]: array for slot, array in storages.items()}
        arrays.update(derived)
        emitter = _Emitter(arrays, words, Guards(graph, found))
        for node in ops.nodes:
            op = graph.signatures[node.entry].op
            try:
                with checks.blaming(op, node.entry):
                    emitter.emit(node)
            except Exception as error:
                text = f"xlite could not lower {op}: {error!r}"
                raise OpFailed(node.entry, Check(str(op), RuntimeError, text).failure()) from error
    return {slot: emitter.load(value) for slot, value in ops.outputs.items()}, found


class _Emitter:
    def __init__(self, arrays: dict[Value | Derived, Array], words: Any, guards: Guards) -> None:
        self.arrays, self.guards = arrays, guards
        self._word = functools.cache(lambda place: lax.index_in_dim(words, place, keepdims=False))
        # By its identity, a storage with what it was written as. Reading that back costs nothing.
        self._whole: dict[int, tuple[Array, layout.Layout, Array]] = {}

    def load(self, tree: Any) -> Any:
        return trees.map_only(Value | Derived | Word | RunTimeNumber, self._load, tree)

    def emit(self, node: Node) -> None:
        arguments = self.load(node.arguments)
        if isinstance(node.op, Kind):
            results: Any = [self._structure(node, *arguments)]
        else:
            assert callable(node.rule)
            for bounds in node.bounds:
                bounds.require(self.load(bounds.indices))
            results = node.rule(arguments, self.load(node.stream))
        for value, array in trees.pairs(node.results, results):
            if value is not None:
                self.arrays[value] = self._as_promised(value, array)

    def _structure(self, node: Node, first: Any, *rest: Any) -> Array:
        if node.op is Kind.VIEW:
            _, written, tensor = self._whole.get(id(first), (None, None, None))
            return (
                tensor if tensor is not None and written == rest[0] else layout.read(first, *rest)
            )
        if node.op is Kind.WRITE:
            storage, (where, _, tensor) = layout.write(first, *rest), rest
            if where.reads_back:
                self._whole[id(storage)] = storage, where, tensor
            return storage
        if node.op is Kind.KEEP:
            return self.guards.keep(node.entry, first, *rest)
        return jnp.asarray(first)

    def _as_promised(self, value: Value, array: Any) -> Array:
        if value.spec is None:
            return array
        if array is None:
            return self._load(value.otherwise) if value.otherwise else jnp.zeros(*value.spec)
        if array.shape != value.spec.shape:
            raise ValueError(
                f"a rule gave shape {array.shape} where PyTorch has {value.spec.shape}"
            )
        return convert(array, value.spec.dtype)

    def _load(self, leaf: Value | Derived | Word | RunTimeNumber) -> Array:
        if isinstance(leaf, Derived):
            return self.arrays[leaf]
        if isinstance(leaf, Value):
            return self.arrays[leaf.current]
        if isinstance(leaf, Word):
            return self._word(leaf.place)
        number, words = leaf
        dtype = np.float64 if number.encoding.is_complex else array_dtype(number.encoding)
        parts = [
            lax.bitcast_convert_type(jnp.asarray(w, np.int64), dtype) for w in self.load(words)
        ]
        return convert(lax.complex(*parts) if parts[1:] else parts[0], array_dtype(number.dtype))
