"""RNN, LSTM and GRU, as one op for each layer and direction.

PyTorch's composites call several ops for every time step, and that tape takes minutes to compile.
They are differentiated through their parts, so they have to be replaced above autograd.
"""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.autograd import forward_ad

from torch_xlite.lowering.rules.recurrent_cells import CELLS
from torch_xlite.lowering.schemas import OpOverload

xlite = torch.ops.xlite

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for kind in CELLS:
        forms = getattr(torch.ops.aten, kind)
        for op, function in ((forms.input, _padded), (forms.data, _packed)):
            for key in ("AutogradPrivateUse1", "PrivateUse1"):  # inference_mode skips the first.
                _library.impl(op, functools.partial(_serve, op, function, kind), key)


def _serve(op: OpOverload, function: Any, kind: str, *arguments: Any) -> Any:
    transformed = torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0
    if transformed or not arguments[0].is_floating_point():
        return decomposition_table[op](*arguments)  # Unrolled, in ops that support all of these.
    return function(kind, *arguments)


def _padded(kind: str, x: Tensor, *arguments: Any) -> tuple[Tensor, ...]:
    *options, batch_first = arguments
    if x.ndim != 3:
        raise RuntimeError(f"{kind} expected an input with 3 dimensions, but got {x.ndim}")
    output, *states = _stack(kind, x.transpose(0, 1) if batch_first else x, None, *options)
    return output.transpose(0, 1) if batch_first else output, *states


def _packed(kind: str, data: Tensor, batch_sizes: Tensor, *options: Any) -> tuple[Tensor, ...]:
    """Pad the sequences once for all layers. Their lengths then reach the program as inputs."""
    if not batch_sizes.is_cpu or batch_sizes.ndim != 1 or int(batch_sizes.sum()) != len(data):
        raise RuntimeError("batch_sizes must be a 1D CPU tensor that adds up to the rows of data")
    mask = torch.arange(int(batch_sizes.max()), device="cpu") < batch_sizes[:, None]
    sources, places = mask.flatten().cumsum(0) - 1, mask.flatten().nonzero()[:, 0]
    x = data.index_select(0, sources.to(data.device)).unflatten(0, mask.shape)
    output, *states = _stack(kind, x, mask.to(data.device), *options)
    return output.flatten(0, 1).index_select(0, places.to(data.device)), *states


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
            output, *after = _Recurrence.apply((kind, reverse, has_bias, mask), (), *inputs)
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


class _Recurrence(torch.autograd.Function):
    """One direction of one layer, or with `counts` one of its derivatives."""

    @staticmethod
    def forward(ctx: Any, options: Any, counts: tuple[int, ...], *inputs: Tensor) -> Any:
        if counts:
            results, saved = xlite.recurrence_derivative.default(*options, inputs, counts), []
        else:
            results, saved = xlite.recurrence.default(*options, inputs)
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
