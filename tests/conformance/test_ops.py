"""Every entry of PyTorch's op_db against the CPU. selection.py says how to widen the slice."""

import contextlib
import functools
import re
import sys
from unittest import mock

import pytest
import support
import torch
from conformance import oracle, selection
from conformance.gaps import find_gap
from conformance.samples import map_sample, moved, pull_back, tensors_in, with_math_bit
from conformance.selection import entries, name_of, some
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo import core
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.filterwarnings("ignore")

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
            for tensor, value in zip(tensors_in(out), tensors_in(call(op, sample))):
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


class TestOps(support.TestCase):
    def tearDown(self):
        oracle.drain()
        super().tearDown()

    def choose(self, op, dtype, samples, count):
        kind = self._testMethodName.removeprefix("test_").rsplit(f"_{op.formatted_name}_xlite")[0]
        # A gap need not show in every sample.
        count = None if find_gap(op.full_name, kind, dtype) else count
        chosen = some(samples, count, op.full_name, kind, dtype)
        facts = {"entry": op.full_name, "kind": kind, "dtype": name_of(dtype)}
        for name, value in {**facts, "samples": len(samples), "chosen": len(chosen)}.items():
            self.record(name, value)
        return chosen

    def compare(self, device, dtype, op, call, samples, count):
        chosen = self.choose(op, dtype, samples, count)
        if not oracle.check_together(op, dtype, chosen, functools.partial(call, op), device):
            self.skipTest("The CPU accepts none of the samples")

    @entries(DENSE, USUAL, other_dtypes=True)
    def test_values(self, device, dtype, op):
        """Results with their layouts, gradients, and what becomes of the inputs."""
        whole = selection.keyword and not selection.SAMPLES
        count = None if whole else 3 if dtype == torch.float32 else 1
        self.compare(device, dtype, op, with_gradients, samples_of(op, dtype), count)

    @entries(DENSE, USUAL, one_in=8)
    def test_noncontiguous(self, device, dtype, op):
        samples = [sample.noncontiguous() for sample in samples_of(op, dtype)]
        self.compare(device, dtype, op, with_gradients, samples, 1)

    @entries([op for op in DENSE if op.inplace_variant], USUAL, one_in=4)
    def test_in_place(self, device, dtype, op):
        self.compare(device, dtype, op, in_place, samples_of(op, dtype, gradients=False), 2)

    @entries([op for op in DENSE if op.supports_out], USUAL, one_in=8)
    def test_out(self, device, dtype, op):
        self.compare(device, dtype, op, into_out, samples_of(op, dtype, gradients=False), 1)

    @entries(DENSE, (torch.complex64, torch.float32), one_in=8)
    def test_math_bits(self, device, dtype, op):
        """Inputs that are conjugate or negative views."""
        samples = list(map(with_math_bit, samples_of(op, dtype)))
        self.compare(device, dtype, op, with_gradients, samples, 1)

    @entries([op for op in DENSE if op.reference_inputs_func], USUAL, one_in=8, other_dtypes=True)
    def test_reference_inputs(self, device, dtype, op):
        """NaN, infinities, extreme values, empty tensors and mixed dtypes."""
        samples = samples_of(op, dtype, gradients=False, source=op.reference_inputs_func)
        self.compare(device, dtype, op, forward, samples, 3)

    @entries(ELEMENTWISE, USUAL, one_in=4, other_dtypes=True)
    def test_special_values(self, device, dtype, op):
        samples = samples_of(op, dtype, gradients=False, source=special_values)
        self.compare(device, dtype, op, forward, samples, None)

    @entries([op for op in DIFFERENTIABLE if op.supports_gradgrad], [torch.float64], one_in=12)
    def test_double_backward(self, device, dtype, op):
        twice = functools.partial(with_gradients, orders=2)
        self.compare(device, dtype, op, twice, samples_of(op, dtype), 1)

    @entries(DIFFERENTIABLE, [torch.float64], one_in=24)
    def test_gradcheck(self, device, dtype, op):
        """Wherever the CPU's gradients agree with its finite differences, ours must with ours."""
        passing, check = [], functools.partial(gradcheck, op)
        for _, sample in self.choose(op, dtype, samples_of(op, dtype), 1):
            with contextlib.suppress(Exception):
                oracle.run(op, check, [sample], "cpu")
                passing.append(sample)
        if not passing:
            self.skipTest("The CPU passes with none of the samples")
        oracle.run(op, check, passing, device)

    @entries([op for op in DENSE if op.error_inputs_func], USUAL)
    def test_errors(self, device, dtype, op):
        def attempt(case, where):
            return lambda: call(op, moved(op, case.sample_input, where))

        cases = []
        for case in op.error_inputs_func(op, "cpu"):
            error = oracle.refusal(attempt(case, "cpu"))
            # The CPU itself fails a few.
            if isinstance(error, case.error_type) and re.search(case.error_regex, str(error)):
                cases.append((case, error))
        if not self.choose(op, dtype, cases, None):
            self.skipTest("The CPU refuses none of the samples")
        for case, error in cases:
            oracle.check_refusal(attempt(case, device), error, case.error_regex)


support.instantiate(TestOps, globals())
