"""`cond`, `while_loop` and `scan` are XLA's own, and give the CPU's answers."""

from unittest import mock

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import put, sample
from torch._higher_order_ops import scan

from torch_xlite.graph.tape import Tape

pytestmark = pytest.mark.filterwarnings("ignore")


def branch(x, weight):
    return torch.cond(x.sum() > 0, lambda x: (x @ weight).sin(), lambda x: x[:, :2].exp() * 3, (x,))


def loop(x, weight):
    def step(count, x):
        return count + 1, x * 1.5 + weight.sum() * torch.tensor(0.01, device=x.device)

    first = torch.zeros((), dtype=torch.int64, device=x.device)
    return torch.while_loop(lambda count, x: (x.abs().sum() < 99) & (count < 20), step, (first, x))


def recurrence(x, weight):
    def step(state, row):
        state = (state + row @ weight).tanh()
        return state, state.sum() * 2

    return scan(step, x.new_ones(2), x, reverse=True)


def nested(x, weight):
    def step(total, row):
        return torch.cond(row[0] > 0, lambda: total + row, lambda: total * weight[:, 0]), row.max()

    return scan(step, x.new_zeros(3), x)


@pytest.mark.parametrize("function", [branch, loop, recurrence, nested])
def test_nothing_is_read_and_other_values_compile_nothing(function):
    for sign in (1, 1, -1):  # Dynamo keeps the tensors of its first call.
        inputs = sign * sample(5, 3), sample(3, 2, seed=1)
        torch.xlite.reset_metrics()
        with torch.xlite.strict(), torch.xlite.explain() as report:
            given = put(inputs, "xlite")
            with mock.patch.object(Tape, "flush", None), mock.patch.object(Tape, "_value", None):
                actual = function(*given)
            torch.testing.assert_close(put(actual, "cpu"), function(*inputs))
    assert torch.xlite.metrics().compiles == 0
    assert ("stablehlo.case" if function is branch else "stablehlo.while") in report.stablehlo(0)


@pytest.mark.parametrize("function", [branch, loop, recurrence])
def test_gradients(function):
    def run(device):
        inputs = [x.requires_grad_() for x in put((sample(5, 3), sample(3, 2, seed=1)), device)]
        return put(torch.autograd.grad(function(*inputs)[-1].sum(), inputs), "cpu")

    torch.testing.assert_close(run("xlite"), run("cpu"))


def test_only_a_branch_that_is_taken_can_fail():
    def pick(taken, index):
        x, taken, index = put((sample(3), torch.tensor(taken), torch.tensor([index])), "xlite")
        return torch.cond(taken, lambda: x[index], lambda: x[:1] * 0).item()

    assert (pick(True, 1), pick(False, 7)) == (sample(3)[1].item(), 0)
    with pytest.raises(IndexError, match="index 7 is out of bounds"):
        pick(True, 7)


def test_a_loop_ends_at_a_bad_index():
    links, first = put((torch.tensor([1, 2, 9]), torch.tensor([0])), "xlite")
    with pytest.raises(IndexError, match="index 9 is out of bounds"):
        torch.while_loop(lambda at: (at >= 0).all(), lambda at: (links[at],), (first,))[0].item()


def test_a_loop_that_draws_does_so_at_every_step():
    x = torch.ones(2, 99, device="xlite")
    _, rows = scan(lambda state, row: (state + 1, F.dropout(row)), x.new_zeros(()), x)
    assert not torch.equal(*rows)


def test_export_takes_them():
    x, weight = sample(5, 3), sample(3, 2, seed=1)
    exported = torch.xlite.export(branch, x, weight)
    for sign in (1, -1):
        actual = exported.call(sign * x.numpy(), weight.numpy())
        np.testing.assert_allclose(actual, branch(sign * x, weight), rtol=1e-5, atol=1e-6)
