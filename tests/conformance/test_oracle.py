"""The comparison with the CPU notices each kind of fault."""

import pytest
import torch
from conformance import oracle
from support import sample
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import SampleInput

FAULTS = {
    "last_digits": lambda x: x.exp() * 1.00002,
    "small_among_large": lambda x: x.exp().clamp(min=1e-3),
    "nan": lambda x: x.exp().masked_fill(x < 0, torch.nan),
    "dtype": lambda x: x.exp().double(),
    "strides": lambda x: x.exp().t().contiguous().t(),
    "device": lambda x: x.exp().cpu(),
    "changed_input": lambda x: x.exp_().clone(),
}


def check(on_xlite, on_cpu=torch.exp):
    def call(given):
        return {"output": (on_cpu if given.input.is_cpu else on_xlite)(given.input)}

    (op,) = (op for op in op_db if op.name == "exp")
    return oracle.check(op, torch.float32, [(0, SampleInput(sample(4, 4) * 10))], call, "xlite:0")


def test_right_result_passes():
    assert check(torch.exp) == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_noticed(fault):
    with pytest.raises(AssertionError):
        check(FAULTS[fault])


def test_missing_error_is_noticed():
    with pytest.raises(AssertionError, match="Only the CPU raises"):
        check(torch.exp, on_cpu=lambda x: x.view(5))
