"""One time step of each kind of recurrent layer, without its matrix products.

A step takes the gates from the input, the gates from the hidden state, and the *memory* that
bypasses both: an LSTM's cell state, or a GRU's hidden state. Its backward takes what it has saved.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from jax import Array

from torch_xlite.lowering import candidates, either
from torch_xlite.lowering.promotion import Promote

aten = torch.ops.aten

Arrays = tuple[Array, ...]


class Cell(NamedTuple):
    gates: int
    saved: int
    """How many arrays a step saves. Each has the shape of one gate."""
    step: Callable[[Array, Array, Any], tuple[Array, Any, Arrays]]
    """Gives the hidden state, the cell state if there is one, and what it saves."""
    step_backward: Callable[[Array, Any, Arrays], tuple[Array, Array, Any]]
    """From the gradients of those two states, gives those of the step's three arguments."""


@candidates.step
def activated(gates: Arrays) -> Arrays:
    """The gates of one step, which a backend may compute apart from their readers."""
    return gates


def _lstm(from_input: Array, from_hidden: Array, before: Array) -> tuple[Array, Array, Arrays]:
    i, f, g, o = either.split(from_input + from_hidden, 4, -1)
    i, f, g, o = activated(
        (either.sigmoid(i), either.sigmoid(f), either.tanh(g), either.sigmoid(o))
    )
    after = f * before + i * g
    squashed = either.tanh(after)
    return o * squashed, after, (i, f, g, o, before, squashed)


def _lstm_backward(dh: Array, dc: Array, saved: Arrays) -> tuple[Array, Array, Array]:
    i, f, g, o, before, squashed = saved
    dc = dc + dh * o * (1 - squashed * squashed)
    di, df, dg = dc * g * i * (1 - i), dc * before * f * (1 - f), dc * i * (1 - g * g)
    gates = either.concatenate([di, df, dg, dh * squashed * o * (1 - o)], -1)
    return gates, gates, dc * f


def _gru(from_input: Array, from_hidden: Array, before: Array) -> tuple[Array, None, Arrays]:
    (xr, xz, xn), (hr, hz, hn) = either.split(from_input, 3, -1), either.split(from_hidden, 3, -1)
    r, z = activated((either.sigmoid(xr + hr), either.sigmoid(xz + hz)))
    n = either.tanh(xn + r * hn)
    return n + z * (before - n), None, (r, z, n, before, hn)


def _gru_backward(dh: Array, _: None, saved: Arrays) -> tuple[Array, Array, Array]:
    r, z, n, before, hn = saved
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * hn * r * (1 - r), dh * (before - n) * z * (1 - z)
    return either.concatenate([dr, dz, dn], -1), either.concatenate([dr, dz, dn * r], -1), dh * z


def _elman(activation: Callable[[Array], Array], chain: Callable[[Array, Array], Array]) -> Cell:
    def step(from_input: Array, from_hidden: Array, _: Any) -> tuple[Array, None, Arrays]:
        h = activation(from_input + from_hidden)
        return h, None, (h,)

    def step_backward(dh: Array, _: None, saved: Arrays) -> tuple[Array, Array, int]:
        gate = chain(dh, *saved)
        return gate, gate, 0

    return Cell(1, 1, step, step_backward)


CELLS = {
    "lstm": Cell(4, 6, _lstm, _lstm_backward),
    "gru": Cell(3, 5, _gru, _gru_backward),
    "rnn_tanh": _elman(either.tanh, lambda dh, h: dh * (1 - h * h)),
    "rnn_relu": _elman(either.relu, lambda dh, h: either.where(h <= 0, 0, dh)),
}


def biased(gates: Array, bias: Array | None) -> Array:
    return gates if bias is None else gates + bias


# The ops below are what LSTMCell and GRUCell call on an accelerator. They have no CPU kernel.


def _widened(state: torch.Tensor, times: int) -> torch.Tensor:
    return state.new_empty(len(state), times * state.shape[1])


def _bias(gates: torch.Tensor, has_bias: bool) -> torch.Tensor | None:
    return gates.new_empty(gates.shape[1]) if has_bias else None


def _infer_step(op: Any, from_input: Any, from_hidden: Any, state: Any, *biases: Any) -> Any:
    lstm = op is aten._thnn_fused_lstm_cell.default
    gates = _widened(state, 4 if lstm else 3).shape
    expected = [(from_input, gates), (from_hidden, gates), *((bias, gates[1:]) for bias in biases)]
    for tensor, shape in expected:
        if tensor is not None and tensor.shape != shape:
            raise RuntimeError(f"{op} expected size {list(shape)}, but got {list(tensor.shape)}")
    state = state.to(torch.promote_types(state.dtype, from_hidden.dtype))
    return [_widened(state, times) for times in ((1, 1, 4) if lstm else (1, 5))]


def _infer_lstm_backward(_: Any, dh: Any, dc: Any, before: Any, after: Any, *rest: Any) -> Any:
    gates, has_bias = _widened(after, 4), rest[1]
    return gates, _widened(after, 1), _bias(gates, has_bias)


def _infer_gru_backward(_: Any, dh: Any, workspace: Any, has_bias: bool) -> Any:
    gates = _widened(dh, 3)
    return gates, gates, _widened(dh, 1), *[_bias(gates, has_bias)] * 2


@either.lowers_both(aten._thnn_fused_lstm_cell, promote=Promote.COMMON, infer=_infer_step)
def lstm_cell(x: Array, h: Array, c: Array, x_bias: Array | None, h_bias: Array | None) -> Arrays:
    h, c, saved = _lstm(biased(x, x_bias), biased(h, h_bias), c)
    return h, c, either.concatenate(saved[:4], -1)


@either.lowers_both(
    aten._thnn_fused_lstm_cell_backward_impl, promote=Promote.WIDEN, infer=_infer_lstm_backward
)
def lstm_cell_backward(
    dh: Array | None, dc: Array | None, before: Array, after: Array, workspace: Array, _: bool
) -> Arrays:
    dh, dc = (either.zeros_like(after) if grad is None else grad for grad in (dh, dc))
    saved = (*either.split(workspace, 4, -1), before, either.tanh(after))
    gates, _gates, dc = _lstm_backward(dh, dc, saved)
    return gates, dc, gates.sum(0)


@either.lowers_both(aten._thnn_fused_gru_cell, promote=Promote.COMMON, infer=_infer_step)
def gru_cell(
    x: Array, h: Array, before: Array, x_bias: Array | None, h_bias: Array | None
) -> Arrays:
    h, _, saved = _gru(biased(x, x_bias), biased(h, h_bias), before)
    return h, either.concatenate(saved, -1)


@either.lowers_both(
    aten._thnn_fused_gru_cell_backward, promote=Promote.WIDEN, infer=_infer_gru_backward
)
def gru_cell_backward(dh: Array, workspace: Array, _: bool) -> Arrays:
    dx, dh, before = _gru_backward(dh, None, tuple(either.split(workspace, 5, -1)))
    return dx, dh, before, dx.sum(0), dh.sum(0)
