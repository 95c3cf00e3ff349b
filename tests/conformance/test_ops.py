"""Every entry of PyTorch's op_db against the CPU. selection.py says how to widen the slice."""

import contextlib
import functools
import re

import pytest
import support
import torch
from conformance import oracle, selection
from conformance.calls import (
    DENSE,
    DIFFERENTIABLE,
    ELEMENTWISE,
    USUAL,
    call,
    forward,
    gradcheck,
    in_place,
    into_out,
    samples_of,
    special_values,
    with_gradients,
)
from conformance.gaps import find_gap
from conformance.samples import moved, with_math_bit
from conformance.selection import entries, name_of, some

pytestmark = pytest.mark.filterwarnings("ignore")


class TestOps(support.TestCase):
    def tearDown(self):
        oracle.drain()
        super().tearDown()

    def choose(self, op, dtype, samples, count):
        kind = self._testMethodName.removeprefix("test_").rsplit(f"_{op.formatted_name}_xlite")[0]
        # A gap need not show in every sample.
        count = None if (gap := find_gap(op.full_name, kind, dtype)) and gap.everywhere else count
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
