"""Every entry of PyTorch's python_ref_db against the CPU, with its torch calls taken to prims."""

import functools

import pytest
import support
import torch
from conformance import oracle
from conformance.gaps import find_gap
from conformance.samples import moved
from conformance.selection import entries, some
from torch._prims.context import TorchRefsMode
from torch._prims.executor import make_traced
from torch.testing._internal.common_methods_invocations import python_ref_db

pytestmark = pytest.mark.filterwarnings("ignore")

USUAL = (torch.float32, torch.int64, torch.complex64, torch.bool)


def directly(op, sample):
    return {"output": op(sample.input, *sample.args, **sample.kwargs)}


def as_prims(op, sample):
    with TorchRefsMode():
        return directly(op, sample)


def executed(op, sample):
    run = make_traced(op.op)
    return {"output": run(sample.input, *sample.args, **sample.kwargs, executor="aten")}


class TestRefs(support.TestCase):
    def tearDown(self):
        oracle.drain()
        super().tearDown()

    def compare(self, device, dtype, op, call):
        kind = call.__name__
        count = None if find_gap(op.full_name, kind, dtype) else 1
        chosen = some(op.sample_inputs("cpu", dtype), count, op.full_name, kind)
        # The entry that the reference stands for says what is fixed, and to what tolerance.
        if not oracle.check(op.torch_opinfo, dtype, chosen, functools.partial(call, op), device):
            self.skipTest("The CPU accepts none of the samples")

    @entries(python_ref_db, USUAL)
    def test_as_prims(self, device, dtype, op):
        self.compare(device, dtype, op, as_prims)

    @entries(python_ref_db, USUAL, one_in=16, other_dtypes=True)
    def test_directly(self, device, dtype, op):
        self.compare(device, dtype, op, directly)

    @entries(python_ref_db, USUAL, one_in=8)
    def test_executed(self, device, dtype, op):
        """Traced to a graph of prims by `make_fx`, which is then run."""
        self.compare(device, dtype, op, executed)

    @entries([op for op in python_ref_db if op.error_inputs_func], USUAL, one_in=4)
    def test_refusals(self, device, dtype, op):
        """References word their errors in their own way, so the CPU says what to expect."""

        def attempt(case, where):
            return lambda: directly(op, moved(op, case.sample_input, where))

        for case in op.error_inputs_func(op, "cpu"):
            if error := oracle.refusal(attempt(case, "cpu")):
                oracle.check_refusal(attempt(case, device), error)
            else:
                self.assertIsNone(oracle.refusal(attempt(case, device)))


support.instantiate(TestRefs, globals())
