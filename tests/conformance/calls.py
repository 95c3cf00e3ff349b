"""The entries of PyTorch's op_db, their samples, and the ways in which tests call them."""

import sys
from unittest import mock

import torch
from conformance.samples import map_sample, moved, pull_back, tensors_in
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.utils import _pytree as pytree

# The others need a sparse tensor, or CUDA.
DENSE = [
    op
    for op in op_db
    if op.supported_dtypes("cpu") and not op.name.startswith(("sparse.", "to_sparse"))
]
DIFFERENTIABLE = [op for op in DENSE if op.supports_autograd]
ELEMENTWISE = [op for op in DENSE if isinstance(op, core.UnaryUfuncInfo | core.BinaryUfuncInfo)]
USUAL = (torch.float32, torch.int64, torch.complex64, torch.bool)


def for_each(function):
    """Makes a call for the oracle, which takes many samples, of one that takes a single one."""
    return lambda op, samples: [function(op, sample) for sample in samples]


def call(op, sample, **extra):
    return op(sample.input, *sample.args, **sample.kwargs, **extra)


@for_each
def forward(op, sample):
    return {"output": call(op, sample)}


def with_gradients(op, samples, orders=1):
    results = forward(op, samples)
    inputs = [[x for x in tensors_in(sample) if x.requires_grad] for sample in samples]
    outputs = [
        sample.output_process_fn_grad(result["output"]) if leaves else []
        for sample, result, leaves in zip(samples, results, inputs)
    ]
    for order in range(1, orders + 1):
        # One backward pass serves all samples, since every pass is a compile.
        found = iter(pull_back(outputs, tensors_in(inputs), create_graph=order < orders))
        outputs = [[next(found, None) for _ in each] for each in inputs]
        for result, gradients in zip(results, outputs):
            result[f"gradients of order {order}"] = gradients
    return results


@for_each
def in_place(op, sample):
    return {"output": op.inplace_variant(sample.input, *sample.args, **sample.kwargs)}


@for_each
def into_out(op, sample):
    """Into tensors with gaps between their elements, and into empty ones."""

    def into(make):
        out = pytree.tree_map_only(torch.Tensor, make, like)
        call(op, sample, out=out)
        # A few CPU kernels write as if `out` had no gaps. Each `out` needs a draw of its own.
        if all(tensor.is_cpu for tensor in tensors_in(out)):
            again = call(op, moved(op, sample, "cpu"))  # It may update running statistics.
            for tensor, value in zip(tensors_in(out), tensors_in(again)):
                if tensor.shape == value.shape:
                    tensor.copy_(value)
        return out

    like = call(op, sample)
    like = like if isinstance(like, torch.Tensor) else tuple(like)
    return {
        "output": into(lambda x: x.new_zeros(*x.shape, 2)[..., 1]),
        "resized": into(lambda x: x.new_empty(0)),
    }


@for_each
def gradcheck(op, sample):
    def function(*values):
        swap = dict(zip(map(id, inputs), values))
        torch.default_generator.manual_seed(0)
        torch.xlite.manual_seed(0)
        results = call(op, map_sample(lambda leaf: swap.get(id(leaf), leaf), sample))
        return tensors_in(sample.output_process_fn_grad(results))

    inputs = [x for x in tensors_in(sample) if x.requires_grad]
    options = {"fast_mode": True, "check_undefined_grad": False}
    # After a failure, PyTorch computes the whole Jacobian for its message, which can take hours.
    with mock.patch.object(sys.modules["torch.autograd.gradcheck"], "_run_slow_mode_and_get_error"):
        return {"output": torch.autograd.gradcheck(function, inputs, **options)}


def samples_of(op, dtype, gradients=True, source=None):
    gradients = gradients and op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    gradients = gradients and (dtype.is_floating_point or dtype.is_complex)
    return list((source or op.sample_inputs_func)(op, "cpu", dtype, gradients))


def special_values(op, device, dtype, requires_grad):
    """Those of an elementwise op's reference inputs that hold tables of values."""
    unary = isinstance(op, core.UnaryUfuncInfo)
    inexact = dtype.is_floating_point or dtype.is_complex
    tables = {
        "small": dtype != torch.bool,
        "large": dtype.itemsize > 1 and (not (unary and inexact) or op.handles_large_floats),
        "extremal": inexact
        and (not (unary and dtype.is_complex) or op.handles_complex_extremal_values),
    }
    for name in filter(tables.get, tables):
        table = f"generate_elementwise_{'unary' if unary else 'binary'}_{name}_value_tensors"
        yield from getattr(core, table)(op, device=device, dtype=dtype, requires_grad=requires_grad)
