"""One direction of one recurrent layer as a loop, so that no compile grows with the sequence.

Only the products with the hidden state are inside the loop. The ops take a list of tensors in the
order of `Layer`, and a mask that says which rows of the batch are still running at each step.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import torch
from jax import Array

from torch_xlite.lowering import either
from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.rules.recurrent_cells import CELLS, biased

_library = torch.library.Library("xlite", "FRAGMENT")
_COMMON = "str kind, bool reverse, bool has_bias, Tensor? mask, Tensor[] inputs"
_library.define(f"recurrence({_COMMON}, bool saves) -> (Tensor[] results, Tensor[] saved)")
_library.define(f"recurrence_backward({_COMMON}, Tensor[] saved, Tensor[] grads) -> Tensor[]")
_library.define(f"recurrence_derivative({_COMMON}, int[] counts) -> Tensor[]")
xlite = torch.ops.xlite


class Layer(NamedTuple):
    """A layer's inputs, or their gradients. The list of them leaves out those that are None."""

    x: Any
    h: Any
    c: Any
    w_ih: Any
    w_hh: Any
    b_ih: Any
    b_hh: Any
    w_hr: Any = None
    """An LSTM's projection."""

    @classmethod
    def of(cls, kind: str, has_bias: bool, inputs: Sequence[Any]) -> "Layer":
        given = iter(inputs)
        present = (True, True, kind == "lstm", True, True, has_bias, has_bias, True)
        return cls(*(next(given, None) if there else None for there in present))


def _present(values: Sequence[Any]) -> list[Any]:
    return [value for value in values if value is not None]


def _like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


@torch.library.register_fake(xlite.recurrence.default, lib=_library)
def _results(kind: str, reverse: bool, has_bias: bool, mask: Any, inputs: Any, saves: bool) -> Any:
    layer, cell = Layer.of(kind, has_bias, inputs), CELLS[kind]
    state = layer.h if layer.c is None else layer.c
    (steps, batch, features), width, size = layer.x.shape, layer.h.shape[1], state.shape[1]
    gates = cell.gates * size
    weights = (gates, features), (gates, width), (gates,), (gates,), (width, size)
    shapes = Layer(layer.x.shape, (batch, width), (batch, size), *weights)
    for name, tensor, shape in zip(Layer._fields, layer, shapes):
        if tensor is not None and (tensor.shape, tensor.dtype) != (shape, layer.x.dtype):
            raise RuntimeError(
                f"{kind} expected {name} of size {list(shape)} and dtype {layer.x.dtype}, but got "
                f"{list(tensor.shape)} and {tensor.dtype}"
            )
    results = [state.new_empty(steps, batch, width), *map(_like, _present([layer.h, layer.c]))]
    sizes = [width, *[size] * (cell.saved + (layer.w_hr is not None))] if saves else []
    wide = torch.promote_types(state.dtype, torch.float32)
    return results, [state.new_empty(steps, batch, size, dtype=wide) for size in sizes]


@torch.library.register_fake(xlite.recurrence_backward.default, lib=_library)
def _gradients(*arguments: Any) -> Any:
    return [_like(tensor) for tensor in arguments[4]]


@torch.library.register_fake(xlite.recurrence_derivative.default, lib=_library)
def _derivatives(*arguments: Any) -> Any:
    return _gradients(*arguments)[: arguments[5][-1]]


def _where(running: Array | None, new: Any, old: Any) -> Any:
    if running is None:
        return new
    return jax.tree.map(functools.partial(either.where, running[:, None]), new, old)


@either.lowers_both(
    xlite.recurrence, promote=Promote.WIDEN, infer=lambda _, *arguments: _results(*arguments)
)
def recurrence(
    kind: str, reverse: bool, has_bias: bool, mask: Raw | None, inputs: Sequence[Array], saves: bool
) -> tuple[list[Array], list[Array]]:
    """The output and the last states; and if it `saves`, what the backward needs of every step."""
    layer, cell = Layer.of(kind, has_bias, inputs), CELLS[kind]
    w_hh = layer.w_hh.T

    def step(states: Any, now: Any) -> Any:
        (h, c), (gates, running) = states, now
        gates = biased(gates, layer.b_ih), biased(h @ w_hh, layer.b_hh)
        new_h, new_c, saved = cell.step(*gates, h if c is None else c)
        if layer.w_hr is not None:
            new_h, saved = new_h @ layer.w_hr.T, (*saved, new_h)
        return _where(running, (new_h, new_c), states), (new_h, h, *saved) if saves else (new_h,)

    sequence = _rows(layer.x) @ layer.w_ih.T
    sequence = sequence.reshape(*layer.x.shape[:2], len(layer.w_ih))
    last, (output, *saved) = either.scan(
        step, (layer.h, layer.c), (sequence, mask), reverse=reverse
    )
    return [output, *_present(last)], saved


@either.lowers_both(
    xlite.recurrence_backward,
    promote=Promote.WIDEN,
    infer=lambda _, *arguments: _gradients(*arguments),
)
def recurrence_backward(
    kind: str,
    reverse: bool,
    has_bias: bool,
    mask: Raw | None,
    inputs: Sequence[Array],
    saved: Sequence[Array],
    grads: Sequence[Array],
) -> list[Array]:
    layer, cell = Layer.of(kind, has_bias, inputs), CELLS[kind]
    projected = layer.w_hr is not None

    def step(states: Any, now: Any) -> Any:
        (dh, dc), (d_output, kept, running) = states, now
        dh = _where(running, dh + d_output, 0)
        from_input, from_hidden, memory = cell.step_backward(
            dh @ layer.w_hr if projected else dh, dc, kept
        )
        new_dh = from_hidden @ layer.w_hh
        new = (new_dh + memory, None) if dc is None else (new_dh, memory)
        gates = (from_input,) if from_hidden is from_input else (from_input, from_hidden)
        gates = tuple(_where(running, each, 0) for each in gates)
        return _where(running, new, states), (gates, dh if projected else None)

    last = grads[1], None if layer.c is None else grads[2]
    steps = grads[0], tuple(saved[1 : 1 + cell.saved]), mask
    first, (gates, dh) = either.scan(step, last, steps, reverse=not reverse)
    from_input, from_hidden = _rows(gates[0]), _rows(gates[-1])
    x, hidden = _rows(layer.x), _rows(saved[0])
    if len(gates) == 1:  # One product reads the gates once.
        w_ih, w_hh = either.split(
            from_input.T @ either.concatenate([x, hidden], 1), [x.shape[1]], 1
        )
    else:
        w_ih, w_hh = from_input.T @ x, from_hidden.T @ hidden
    gradients = Layer(
        x=(from_input @ layer.w_ih).reshape(layer.x.shape),
        h=first[0],
        c=first[1],
        w_ih=w_ih,
        w_hh=w_hh,
        b_ih=from_input.sum(0) if has_bias else None,
        b_hh=from_hidden.sum(0) if has_bias else None,
        w_hr=_rows(dh).T @ _rows(saved[-1]) if projected else None,
    )
    return _present(gradients)


def _rows(sequence: Array) -> Array:
    return sequence.reshape(sequence.shape[0] * sequence.shape[1], sequence.shape[2])


@lowers(
    xlite.recurrence_derivative,
    promote=Promote.WIDEN,
    infer=lambda _, *arguments: _derivatives(*arguments),
)
def recurrence_derivative(
    kind: str,
    reverse: bool,
    has_bias: bool,
    mask: Raw | None,
    inputs: Sequence[Array],
    counts: Sequence[int],
) -> list[Array]:
    """The backward of order `len(counts)`, which saves nothing and so can have a backward itself.

    Its inputs are the `counts[-1]` inputs of the order below, then the gradients of its results.
    """
    if not counts:
        return recurrence(kind, reverse, has_bias, mask, inputs, saves=True)[0]
    below = functools.partial(
        recurrence_derivative, kind, reverse, has_bias, mask, counts=counts[:-1]
    )
    _, backward = jax.vjp(below, list(inputs[: counts[-1]]))
    return backward(list(inputs[counts[-1] :]))[0]
