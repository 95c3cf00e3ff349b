"""RNN, LSTM and GRU, as one op for each layer and direction.

PyTorch's composites call several ops for every time step, and that tape takes minutes to compile.
Those that pad packed sequences make another tape for each set of lengths. Both are differentiated
through their parts, so they have to be replaced above autograd.

Transforms and tracers get plain ops instead, which they know and which any device can run. So do
those that meet a single cell, for which PyTorch would call an op that only accelerators have.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table, decompositions
from torch.autograd import forward_ad

from torch_xlite.lowering.rules.recurrent_cells import CELLS
from torch_xlite.lowering.schemas import OpOverload

aten, xlite = torch.ops.aten, torch.ops.xlite

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    kernels: dict[OpOverload, Any] = {
        aten._pad_packed_sequence.default: _pad_packed,
        aten._pack_padded_sequence_backward.default: _pack_backward,
        aten.lstm_cell.default: _lstm_cell,
        aten.gru_cell.default: _gru_cell,
    }
    for kind in CELLS:
        forms = getattr(aten, kind)
        for op, function in ((forms.input, _padded), (forms.data, _packed)):
            kernels[op] = functools.partial(_serve, op, function, kind)
    for op, kernel in kernels.items():
        for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference_mode skips the first.
            _library.impl(op, kernel, key)


def _needs_plain_ops() -> bool:
    """Whether a transform or a tracer sees the ops that are called now."""
    modes = torch._C._TorchDispatchModeKey
    return (
        torch._C._are_functorch_transforms_active()
        or forward_ad._current_level >= 0
        or torch.jit.is_tracing()
        or any(torch._C._get_dispatch_mode(mode) for mode in (modes.PROXY, modes.FAKE))
    )


def _serve(op: OpOverload, function: Any, kind: str, *arguments: Any) -> Any:
    if _needs_plain_ops() or not arguments[0].is_floating_point():
        return decomposition_table[op](*arguments)  # Unrolled.
    return function(kind, *arguments)


def _lstm_cell(
    x: Tensor,
    state: Sequence[Tensor],
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    if not _needs_plain_ops():
        return aten.lstm_cell.default.decompose(x, state, w_ih, w_hh, b_ih, b_hh)
    hidden, cell = state
    return decompositions.lstm_cell(F.linear(x, w_ih, b_ih), hidden, cell, w_hh, b_hh, None, 1)


def _gru_cell(
    x: Tensor,
    hidden: Tensor,
    w_ih: Tensor,
    w_hh: Tensor,
    b_ih: Tensor | None = None,
    b_hh: Tensor | None = None,
) -> Tensor:
    if not _needs_plain_ops():
        return aten.gru_cell.default.decompose(x, hidden, w_ih, w_hh, b_ih, b_hh)
    return decompositions.gru_cell_data(x, hidden, w_ih, b_ih, w_hh, b_hh)


def _padded(kind: str, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *options, batch_first = arguments
    if x.ndim != 3:
        raise RuntimeError(f"{kind} expected an input with 3 dimensions, but got {x.ndim}")
    output, *states = _stack(kind, x.transpose(0, 1) if batch_first else x, None, *options)
    return output.transpose(0, 1) if batch_first else output, *states


def _packed(kind: str, data: Tensor, batch_sizes: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """Pad the sequences once for all layers. Their lengths then reach the program as inputs."""
    x, mask = _unpack(data, batch_sizes)
    output, *states = _stack(kind, x, mask.to(data.device), *options)
    places = mask.flatten().nonzero()[:, 0]
    return output.flatten(0, 1).index_select(0, places.to(data.device)), *states


def _unpack(
    data: Tensor, batch_sizes: Tensor, steps: int = 0, padding: Any = 0
) -> tuple[Tensor, Tensor]:
    """The sequences padded to at least `steps`, and on the CPU a mask of what is not padding."""
    if not batch_sizes.is_cpu or batch_sizes.ndim != 1 or int(batch_sizes.sum()) != len(data):
        raise RuntimeError("batch_sizes must be a 1D CPU tensor that adds up to the rows of data")
    sizes = F.pad(batch_sizes, (0, max(0, steps - len(batch_sizes))))
    mask = torch.arange(int(sizes.max()), device="cpu") < sizes[:, None]
    sources = mask.flatten().cumsum(0) - 1
    x = data.index_select(0, sources.to(data.device)).unflatten(0, mask.shape)
    padded = (~mask).view(mask.shape + (1,) * (data.ndim - 1))
    return x.masked_fill(padded.to(data.device), padding), mask


def _pad_packed(
    data: Tensor, batch_sizes: Tensor, batch_first: bool, padding: Any, steps: int
) -> tuple[Tensor, Tensor]:
    if 0 < steps < len(batch_sizes):
        raise RuntimeError(
            "Expected total_length to be at least the length of the longest sequence in input, but "
            f"got total_length={steps} and max sequence length being {len(batch_sizes)}"
        )
    x, mask = _unpack(data, batch_sizes, steps, padding)
    return x.transpose(0, 1) if batch_first else x, mask.sum(0)


def _pack_backward(
    grad: Tensor, shape: Sequence[int], batch_sizes: Tensor, batch_first: bool
) -> Tensor:
    return _pad_packed(grad, batch_sizes, batch_first, 0, shape[batch_first])[0]


def _stack(
    kind: str,
    x: Tensor,
    mask: Tensor | None,
    initial: Any,
    parameters: Sequence[Tensor],
    has_bias: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
) -> tuple[Tensor, ...]:
    """The last layer's output, and the last states of all layers."""
    initial = initial if kind == "lstm" else [initial]
    directions = (False, True) if bidirectional else (False,)
    count = layers * len(directions)
    if len(x) == 0:
        raise RuntimeError("Expected sequence length to be larger than 0 in RNN")
    if len(initial) != 1 + (kind == "lstm") or any(len(state) != count for state in initial):
        raise RuntimeError("Expected more hidden states in stacked_rnn")
    each, extra = divmod(len(parameters), count)
    if extra or each - 2 * has_bias not in ((2, 3) if kind == "lstm" else (2,)):
        raise RuntimeError(f"{kind} got an incorrect number of RNN parameters")

    states, last = list(zip(*(state.unbind() for state in initial))), []
    for layer in range(layers):
        x = torch.dropout(x, dropout, train) if layer and dropout else x
        outputs = []
        for index, reverse in enumerate(directions, start=layer * len(directions)):
            inputs = _autocast(x, *states[index], *parameters[index * each : (index + 1) * each])
            output, *after = _recur((kind, reverse, has_bias, mask), inputs)
            outputs.append(output)
            last.append(after)
        x = torch.cat(outputs, -1) if bidirectional else outputs[0]
    return x, *map(torch.stack, zip(*last))


def _autocast(*tensors: Tensor) -> Sequence[Tensor]:
    """Cast as autocast does for cuDNN's layers."""
    if not torch.is_autocast_enabled("xlite"):
        return tensors
    dtype = torch.get_autocast_dtype("xlite")
    return [tensor if tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors]


def _recur(options: tuple[Any, ...], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _Recurrence.apply(options, (), *inputs)
    return xlite.recurrence.default(*options, inputs, False)[0]


class _Recurrence(torch.autograd.Function):
    """One direction of one layer, or with `counts` one of its derivatives."""

    @staticmethod
    def forward(ctx: Any, options: Any, counts: tuple[int, ...], *inputs: Tensor) -> Any:
        if counts:
            results, saved = xlite.recurrence_derivative.default(*options, inputs, counts), []
        else:
            results, saved = xlite.recurrence.default(*options, inputs, True)
        ctx.options, ctx.counts, ctx.inputs = options, counts, len(inputs)
        ctx.save_for_backward(*inputs, *saved)
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        tensors = ctx.saved_tensors
        inputs, saved = tensors[: ctx.inputs], tensors[ctx.inputs :]
        if saved and not torch.is_grad_enabled():
            gradients = xlite.recurrence_backward.default(*ctx.options, inputs, saved, grads)
        else:
            gradients = _Recurrence.apply(ctx.options, (*ctx.counts, ctx.inputs), *inputs, *grads)
        return None, None, *gradients
