"""Keeps images channels-last from one convolution to the next.

Rules take and give arrays in PyTorch's order of axes, so each convolution transposes twice. This
pass does what lies between two convolutions on the array as the first one left it. An operation
that it does not know gets its operands in PyTorch's order.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array, lax
from jax.extend import core

from torch_xlite.backends.cpu.fusion import ELEMENTWISE, MAX_REPEATED
from torch_xlite.ir.primitives import Node, Value, flatten, leaves_channels_last

Order = tuple[int, ...]
"""A permutation of axes, as `lax.transpose` takes it."""

_ALONG_AXES = frozenset({"pad", "slice", "rev", "concatenate", "split"})
_PER_AXIS = frozenset({"padding_config", "start_indices", "limit_indices", "strides"})
"""Those of their parameters that have an entry for each axis."""


class _Permutable:
    """An array that can be had in any order of its axes."""

    def __init__(
        self, ndim: int, make: Callable[[Order], Any], held: Order | None = None, slack: int = 0
    ) -> None:
        self.ndim = ndim
        self._make = functools.cache(make)
        self.held = None if held == tuple(range(ndim)) else held
        """The order in which to go on computing, if not PyTorch's."""
        self.slack = slack
        """For what is made of broadcasts alone: how many more operations may await an order."""

    @classmethod
    def of(cls, array: Any, ndim: int, held: Order | None = None) -> "_Permutable":
        """From the array in the order `held`."""
        has = held or tuple(range(ndim))

        def make(order: Order) -> Any:
            return array if order == has else lax.transpose(array, _places(order, has))

        return cls(ndim, make, held)

    def get(self, order: Order | None = None) -> Any:
        return self._make(order if order and self.ndim else tuple(range(self.ndim)))


def has_images(program: core.ClosedJaxpr) -> bool:
    return any(map(leaves_channels_last, program.jaxpr.eqns))


def run(program: core.ClosedJaxpr, *arguments: Array) -> list[Array]:
    """Trace the program again, with each transposition put off until something needs it."""
    inputs, nodes, results = flatten(program, leaves_channels_last)
    known = {value: _Permutable.of(x, x.ndim) for value, x in zip(inputs, arguments)}

    def read(value: Value) -> _Permutable:
        return known.get(value) or _Permutable.of(value.array, value.aval.ndim)

    for node in nodes:
        known.update(zip(node.outputs, _emit(node, [read(value) for value in node.inputs])))
    return [read(value).get() for value in results]


def _emit(node: Node, operands: list[_Permutable]) -> list[_Permutable]:
    params = node.eqn.params
    if leaves_channels_last(node.eqn):
        ndim = operands[0].ndim
        return [_Permutable.of(operands[0].get(), ndim, (0, *range(2, ndim), 1))]
    if node.name == "transpose":
        return [_transpose(operands[0], params["permutation"])]
    if node.name == "broadcast_in_dim":
        return [_broadcast(operands[0], params["shape"], params["broadcast_dimensions"])]
    if node.name == "iota":
        shape, axis = params["shape"], params["dimension"]
        return [
            _broadcast(_Permutable.of(lax.iota(params["dtype"], shape[axis]), 1), shape, [axis])
        ]
    if node.name in ELEMENTWISE:
        return [_elementwise(node, operands)]
    if node.name in _ALONG_AXES:
        return _bind(node, operands, next((x.held for x in operands if x.held), None))
    special = _SPECIAL.get(node.name)
    if special and (held := operands[0].held) and (result := special(node, held, *operands)):
        return [result]
    return _bind(node, operands, None)


def _bind(node: Node, operands: list[_Permutable], held: Order | None) -> list[_Permutable]:
    changes: dict[str, Any] = {}
    for key, value in node.eqn.params.items():
        if held and value and key in _PER_AXIS:
            changes[key] = _pick(value, held)
        elif held and key in ("axis", "dimension"):
            changes[key] = held.index(value)
        elif held and key == "dimensions":
            changes[key] = _places(value, held)
    arrays = node.bind(*(x.get(held) for x in operands), **changes)
    return [_Permutable.of(x, value.aval.ndim, held) for x, value in zip(arrays, node.outputs)]


def _elementwise(node: Node, operands: list[_Permutable]) -> _Permutable:
    # A small operand, such as a scale for each channel, has no say.
    (result,) = node.outputs
    full = [x for x, value in zip(operands, node.inputs) if value.size == result.size]
    held = next((x.held for x in full if x.held), None)
    slack = min((x.slack for x in full), default=0)
    if held or not slack:
        return _bind(node, operands, held)[0]

    def make(order: Order) -> Array:
        return node.bind(*(x.get(order) for x in operands))[0]

    return _Permutable(result.aval.ndim, make, None, slack - 1)


def _transpose(x: _Permutable, permutation: Order) -> _Permutable:
    held = x.held and _places(x.held, permutation)
    return _Permutable(x.ndim, lambda order: x.get(_pick(permutation, order)), held)


def _broadcast(x: _Permutable, shape: Sequence[int], targets: Sequence[int]) -> _Permutable:
    def make(order: Order) -> Array:
        source = x.get(_places([axis for axis in order if axis in targets], targets))
        return lax.broadcast_in_dim(source, _pick(shape, order), sorted(_places(targets, order)))

    held = [targets[axis] for axis in x.held or ()]
    for axis in range(len(shape)):
        if axis not in held:  # A new axis follows the one before it.
            held.insert(held.index(axis - 1) + 1 if axis else 0, axis)
    return _Permutable(len(shape), make, tuple(held) if x.held else None, MAX_REPEATED)


def _reduce(node: Node, held: Order, x: _Permutable) -> _Permutable:
    axes = node.eqn.params["axes"]
    kept = [axis for axis in held if axis not in axes]
    (result,) = node.bind(x.get(held), axes=tuple(sorted(_places(axes, held))))
    return _Permutable.of(result, len(kept), _places(kept, sorted(kept)))


def _take(node: Node, held: Order, x: _Permutable, indices: _Permutable) -> _Permutable | None:
    """A gather, if it picks whole slices along one axis."""
    params, shape = node.eqn.params, node.inputs[0].aval.shape
    for axis in params["dimension_numbers"].start_index_map:
        others = tuple(other for other in range(x.ndim) if other != axis)
        if (
            params["dimension_numbers"] == lax.GatherDimensionNumbers(others, (axis,), (axis,))
            and _pick(params["slice_sizes"], others) == _pick(shape, others)
            and params["mode"] == lax.GatherScatterMode.CLIP
            and indices.ndim == 2
        ):
            taken = jnp.take(x.get(held), indices.get()[:, 0], held.index(axis), mode="clip")
            return _Permutable.of(taken, x.ndim, held)
    return None


def _reshape(node: Node, held: Order, x: _Permutable) -> _Permutable | None:
    """A reshape, unless it joins axes that lie apart."""
    old, new = node.inputs[0].aval.shape, node.outputs[0].aval.shape
    if 0 in old or (node.name == "reshape" and node.eqn.params["dimensions"]):
        return None
    # Both shapes give an axis the same range of strides, by which it can be found again.
    runs: list[list[int]] = []
    for axis in (axis for axis in held if old[axis] > 1):
        outer, inner = math.prod(old[axis:]), math.prod(old[axis + 1 :])
        if runs and runs[-1][1] == outer:
            runs[-1][1] = inner
        else:
            runs.append([outer, inner])
    strides = [math.prod(new[axis:]) for axis in range(len(new) + 1)]
    if any(end not in strides for run in runs for end in run):
        return None
    found = [a for outer, inner in runs for a in range(len(new)) if inner <= strides[a + 1] < outer]
    order = (*(axis for axis in range(len(new)) if axis not in found), *found)
    return _Permutable.of(lax.reshape(x.get(held), _pick(new, order)), len(new), order)


_SPECIAL: dict[str, Callable[..., _Permutable | None]] = {
    "reduce_sum": _reduce,
    "reduce_max": _reduce,
    "reduce_min": _reduce,
    "gather": _take,
    "reshape": _reshape,
    "squeeze": _reshape,
}


def _pick(values: Sequence[Any], order: Sequence[int]) -> tuple[Any, ...]:
    return tuple(values[axis] for axis in order)


def _places(axes: Sequence[int], order: Sequence[int]) -> Order:
    return tuple(map(order.index, axes))
