"""The comparison with the CPU notices each kind of fault."""

from types import SimpleNamespace
from unittest import mock

import jax.numpy as jnp
import pytest
import torch
import torch.nn.functional as F
from conformance import distributions, oracle
from conformance.samples import pull_back
from support import forget_programs, sample
from torch.testing._internal.common_device_type import tol, toleranceOverride
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import DecorateInfo, SampleInput

(EXP,) = (op for op in op_db if op.name == "exp")
FAULTS = {
    "last_digits": lambda x: x.exp() * 1.00002,
    "small_among_large": lambda x: x.exp().clamp(min=1e-3),
    "nan": lambda x: x.exp().masked_fill(x < 0, torch.nan),
    "dtype": lambda x: x.exp().double(),
    "strides": lambda x: x.exp().t().contiguous().t(),
    "device": lambda x: x.exp().cpu(),
    "changed_input": lambda x: x.exp_().clone(),
}


def check(on_xlite, on_cpu=torch.exp, op=EXP, shape=(4, 4), gradients=False):
    def call(given):
        output = (on_cpu if given.input.is_cpu else on_xlite)(given.input)
        return {"output": output, "gradients": pull_back(output, [given.input])}

    x = (sample(*shape) * 10).requires_grad_(gradients)
    with torch.xlite.strict():
        return oracle.check(op, torch.float32, [(0, SampleInput(x))], call, "xlite:0")


def test_right_result_passes():
    assert check(torch.exp) == 1


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_noticed(fault):
    with pytest.raises(AssertionError):
        check(FAULTS[fault])


def test_missing_error_is_noticed():
    with pytest.raises(AssertionError, match="Only the CPU raises"):
        check(torch.exp, on_cpu=lambda x: x.view(5))


def raising(error):
    def function(x):
        raise error

    return function


def test_the_same_type_of_error_is_a_refusal():
    assert check(raising(IndexError("ours")), on_cpu=raising(IndexError("theirs"))) == 0


@pytest.mark.parametrize("error", [TypeError, NotImplementedError])
def test_another_type_of_error_is_noticed(error):
    with pytest.raises(AssertionError, match="xlite raises"):
        check(raising(error()), on_cpu=raising(RuntimeError()))


@pytest.mark.parametrize("text", ["bad shape", "\"tril\" not implemented for 'Float'"])
def test_a_rule_that_breaks_is_no_refusal(text):
    forget_programs()
    broken = mock.patch.object(jnp, "tril", side_effect=ValueError)
    with broken, pytest.raises(AssertionError, match="not a refusal"):
        check(torch.tril, on_cpu=raising(RuntimeError(text)))


def test_a_missing_rule_is_no_refusal():
    with torch.library._scoped_library("oracle", "FRAGMENT") as library:
        library.define("unlowered(Tensor x) -> Tensor")
        library.impl("unlowered", torch.exp, "CPU")
        with pytest.raises(AssertionError, match="not a refusal"):
            check(torch.ops.oracle.unlowered, on_cpu=raising(NotImplementedError()))


def test_a_dtype_that_the_cpu_has_no_kernel_for_may_be_accepted():
    assert check(torch.exp, on_cpu=lambda x: x.int().histc()) == 0


def granting(**where):
    wide = toleranceOverride({torch.float32: tol(atol=0, rtol=1e-3)})
    return SimpleNamespace(name="exp", decorators=[DecorateInfo(wide, **where)])


@pytest.mark.parametrize("where", [{}, {"device_type": "cpu"}], ids=str)
def test_a_tolerance_for_the_cpu_applies(where):
    assert check(FAULTS["last_digits"], op=granting(**where)) == 1


ELSEWHERE = {
    "cuda": {"device_type": "cuda"},
    "mps": {"device_type": "mps"},
    "inactive": {"active_if": False},
    "inactive_for_this_test": {"active_if": lambda arguments: False},
    "dtype": {"dtypes": [torch.float16]},
    "test": {"test_name": "test_fn_gradgrad"},
}


@pytest.mark.parametrize("where", ELSEWHERE)
def test_a_tolerance_for_something_else_does_not(where):
    with pytest.raises(AssertionError, match="not close"):
        check(FAULTS["last_digits"], op=granting(**ELSEWHERE[where]))


def dropout_with_another_mask_for_the_gradient(x):
    return F.dropout(x.detach()) + F.dropout(x - x.detach())


# A random op, and a faulty form of it.
RANDOM_FAULTS = {
    "no_draw": (F.dropout, lambda x: x * 1234),
    "identity": (F.dropout, torch.clone),
    "no_scale": (F.dropout, lambda x: F.dropout(x) / 2),
    "probability": (F.dropout, lambda x: F.dropout(x, 0.4) * 1.2),
    "shared_draws": (F.dropout, F.dropout1d),
    "gradient": (F.dropout, dropout_with_another_mask_for_the_gradient),
    "deviation": (torch.randn_like, lambda x: torch.randn_like(x) * 1.3),
    "same_moments": (torch.randn_like, lambda x: (torch.rand_like(x) - 0.5) * 12**0.5),
    "support": (lambda x: torch.randint_like(x, 10), lambda x: torch.randint_like(x, 11)),
    "nan": (torch.rand_like, lambda x: (torch.rand_like(x) - 0.002).sqrt().square()),
}


@pytest.mark.parametrize("name", ["no_draw", "deviation", "support"])
def test_right_distribution_passes(name):
    right, _ = RANDOM_FAULTS[name]
    assert check(right, right, shape=(8, 8), gradients=True) == 1


def test_many_elements_raise_no_false_alarm():
    ours, theirs = sample(2, oracle.DRAWS, 2000)
    distributions.check({"output": ours}, {"output": theirs})


@pytest.mark.parametrize("fault", RANDOM_FAULTS)
def test_wrong_distribution_is_noticed(fault):
    right, wrong = RANDOM_FAULTS[fault]
    with pytest.raises(AssertionError, match=r"more often than on the CPU|has NaNs"):
        check(wrong, right, shape=(8, 8), gradients=True)
