"""Every entry of PyTorch's foreach databases against the CPU."""

import functools
import random

import pytest
import support
import torch
from conformance import oracle
from conformance.samples import pull_back, tensors_in
from conformance.selection import entries, some
from torch.testing._internal import common_methods_invocations as database

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = ("unary", "binary", "pointwise", "reduce", "other")
FOREACH = [op for kind in KINDS for op in getattr(database, f"foreach_{kind}_op_db")]


def call(function, sample):
    kwargs = {name: value for name, value in sample.kwargs.items() if name != "disable_fastpath"}
    results = {"output": function(sample.input, *sample.args, **kwargs)}
    if inputs := [x for x in tensors_in(sample) if x.requires_grad]:
        results["gradients"] = pull_back(results["output"], inputs)
    return results


class TestForeach(support.TestCase):
    def compare(self, device, dtype, op, function, gradients):
        random.seed(0)  # The samples take their numbers from there.
        options = {"num_input_tensors": [5], "allow_higher_dtype_scalars": True}
        samples = [
            *op.sample_inputs("cpu", dtype, gradients, **options),
            *op.sample_inputs("cpu", dtype, gradients, noncontiguous=True, **options),
            *op.sample_zero_size_inputs("cpu", dtype, gradients),
        ]
        chosen = some(samples, 2 if dtype == torch.float32 else 1, op.name, dtype)
        if not oracle.check(op, dtype, chosen, functools.partial(call, function), device):
            self.skipTest("The CPU accepts none of the samples")

    @entries(FOREACH, [torch.float32], other_dtypes=True)
    def test_functional(self, device, dtype, op):
        gradients = op.supports_autograd and dtype.is_floating_point and op.op != op.inplace_variant
        self.compare(device, dtype, op, op.op, gradients)

    @entries([op for op in FOREACH if op.inplace_variant], [torch.float32], other_dtypes=True)
    def test_in_place(self, device, dtype, op):
        self.compare(device, dtype, op, op.inplace_variant, False)


support.instantiate(TestForeach, globals())
