"""The op graph that a tape becomes, and its rewrites."""

from unittest import mock

import torch
import torch.nn.functional as F
from support import TestCase, forget_programs, instantiate, run_script, sample
from torch.testing._internal.common_utils import parametrize

from torch_xlite.runtime import modes


def pending():
    """The op graph of the pending ops, as text."""
    with torch.xlite.explain() as report:
        torch.xlite.synchronize()
    return report.graph(0)


class TestOpGraph(TestCase):
    def test_views_writes_and_numbers(self, device):
        x = torch.ones(3, 4).to(device)
        y = x[:, 1:] * 2
        x[0].fill_(y.sum())
        self.assertExpectedInline(
            pending(),
            """\
def program(s0: float32[12]):
    t0 = view(s0, [3, 3], [4, 1], $0)  # float32[3, 3]
    t1 = mul.Tensor(t0, $1)  # float32[3, 3]
    t2 = sum(t1)  # float32[]
    t3 = fill.Tensor(float32[4], t2)  # float32[4]
    t4 = write(s0, [4], [1], $2, t3)  # storage
    return dict(s1=t1, s0=t4)""",
        )

    def test_a_layer_keeps_its_ops_whole(self, device):
        layer, x = torch.nn.Linear(4, 2).to(device), torch.ones(3, 4).to(device)
        with torch.no_grad():
            scores = layer(x).relu_().softmax(1).clone().amax(-2, True)
        self.assertExpectedInline(
            pending(),
            """\
def program(s0: float32[2], s1: float32[3, 4], s2: float32[2, 4]):
    t0 = view(s2, [4, 2], [1, 4], 0)  # float32[4, 2]
    t1 = addmm(s0, s1, t0)  # float32[3, 2]
    t2 = relu(t1)  # float32[3, 2]
    t3 = _softmax(t2, 1, False)  # float32[3, 2]
    t4 = amax(t3, [-2], True)  # float32[1, 2]
    return dict(s6=t4)""",
        )
        self.assertEqual(scores.shape, (1, 2))

    def test_a_decomposition_is_expanded(self, device):
        y = F.hardswish(torch.ones(3).to(device))
        self.assertExpectedInline(
            pending(),
            """\
def program(s0: float32[3]):
    t0 = add.Tensor(s0, 3)  # float32[3]
    t1 = clamp(t0, 0, None)  # float32[3]
    t2 = clamp(t1, None, 6)  # float32[3]
    t3 = mul.Tensor(s0, t2)  # float32[3]
    t4 = div.Tensor(t3, 6)  # float32[3]
    return dict(s1=t4)""",
        )
        self.assertEqual(y.cpu(), F.hardswish(torch.ones(3)))

    @parametrize(
        "pad,value,folds",
        [
            ((1, 1, 2, 2), 0, True),
            ((2, 2), None, True),
            ((0, 1, 0, 1), 0, False),
            ((1, 1, 1, 1), 0.5, False),
            ((-1, -1), 0, False),
        ],
    )
    def test_zeros_around_an_image_become_the_convolutions_padding(self, device, pad, value, folds):
        def run(x, w):
            return F.conv2d(F.pad(x, pad, value=value), w, stride=2, padding=(1, 0))

        x, w = sample(2, 3, 8, 8), sample(4, 3, 3, 3, seed=1)
        y = run(x.to(device), w.to(device))
        self.assertEqual("constant_pad_nd" not in pending(), folds)
        self.assertEqual(y.cpu(), run(x, w))

    def test_a_rewrite_can_be_switched_off(self, device):
        self.addCleanup(forget_programs)
        x = torch.ones(7).to(device)
        with mock.patch.object(modes, "disabled", {"needless_copy"}):
            y = x[1:].clone().neg()
            self.assertIn("copy(", pending())
        self.assertEqual(y.tolist(), [-1] * 6)


def test_an_unknown_switch_is_refused():
    script = """
        import pytest, torch, torch_xlite
        print(pytest.raises(ValueError, torch.ones, 2, device="xlite").value)
    """
    printed = run_script(script, XLITE_DISABLE="needless_copy,typo")
    assert "has ['typo']" in printed and "padded_convolution" in printed


instantiate(TestOpGraph, globals())
