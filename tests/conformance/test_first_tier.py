"""Every entry of op_db in the first tier, at its call and from a tape.

ATen computes on both sides, so this says nothing of XLA. It tests how tensors get to ATen's kernels
and back, and the functions that stand in for some of those.
"""

import functools
import itertools

import pytest
import support
from conformance import oracle, selection
from conformance.calls import DENSE, USUAL, call, in_place, into_out, samples_of, with_gradients
from conformance.gaps import find_gap
from conformance.samples import moved, with_math_bit

pytestmark = pytest.mark.filterwarnings("ignore")

DEVICE = "xlite:0"


def cases(op, dtype):
    def some(gradients):
        return selection.some(samples_of(op, dtype, gradients), 2, op.full_name, dtype)

    marked = [(number, with_math_bit(sample)) for number, sample in some(False)]
    yield with_gradients, some(True)
    yield with_gradients, [(number, sample.noncontiguous()) for number, sample in marked[:1]]
    yield with_gradients, marked
    if op.inplace_variant:
        yield in_place, some(False)
    if op.supports_out and not find_gap(op.full_name, "out", dtype):
        yield into_out, some(False)


@pytest.mark.parametrize("op", DENSE, ids=lambda op: op.formatted_name)
def test_entry(op, monkeypatch):
    # test_random_tiers.py holds the draws to the bits of a program's, which test_ops.py judges.
    monkeypatch.setattr(oracle, "_check_draws", lambda *_: None)
    dtypes = [dtype for dtype in USUAL if dtype in op.supported_dtypes("cpu")]
    for dtype, at_once in itertools.product(dtypes[: None if selection.SAMPLES else 1], (1, 0)):
        with support.deciding(lambda now=at_once: now, lambda: False):
            for form, samples in cases(op, dtype):
                oracle.check_together(op, dtype, samples, functools.partial(form, op), DEVICE)


@pytest.mark.parametrize(
    "op", [op for op in DENSE if op.error_inputs_func], ids=lambda op: op.formatted_name
)
def test_errors(op):
    def attempt(sample, where):
        return lambda: call(op, moved(op, sample, where))

    with support.deciding(lambda: True, lambda: False):
        for case in op.error_inputs_func(op, "cpu"):
            if (error := oracle.refusal(attempt(case.sample_input, "cpu"))) is not None:
                oracle.check_refusal(attempt(case.sample_input, DEVICE), error)
