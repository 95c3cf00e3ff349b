"""Bad targets and edge cases of the losses. PyTorch's own samples cover the usual ones."""

import itertools

import torch
import torch.nn.functional as F
from support import TestCase, instantiate, op_by_op, put, sample
from torch.testing._internal.common_utils import parametrize

BAD_TARGETS = {
    "multi_margin": (lambda x, bad: F.multi_margin_loss(x, bad[:, 0]), "target out of range"),
    "multilabel": (F.multilabel_margin_loss, "'target' is out of range"),
    "probability": (
        lambda x, bad: F.binary_cross_entropy(x.sigmoid(), bad.float()),
        "elements of target should be between 0 and 1",
    ),
    "logit": (
        lambda x, _: F.binary_cross_entropy(x, x.sigmoid()),
        "elements of input should be between 0 and 1",
    ),
    "ctc": (lambda x, bad: F.ctc_loss(x[:, None], bad[:1], [2], [1]), "Target 3 is out of bounds"),
}


def check_bad_target(test, device, loss):
    function, message = BAD_TARGETS[loss]
    bad = torch.tensor([[3, 0, 0], [1, 0, 0]], device=device)
    with test.assertRaisesRegex(RuntimeError, message):
        function(sample(2, 3).to(device), bad + 0).item()


def ctc_with_gradient(x, targets, steps, lengths, **options):
    losses = F.ctc_loss(x, targets, steps, lengths, reduction="none", **options)
    return losses, torch.autograd.grad(losses, x, torch.ones_like(losses))


class TestLosses(TestCase):
    @parametrize("loss", BAD_TARGETS)
    def test_bad_target(self, device, loss):
        check_bad_target(self, device, loss)

    @parametrize("zero_infinity", [False, True])
    def test_ctc_of_repeated_empty_and_impossible_targets(self, device, zero_infinity):
        def run(x, joined):
            steps, lengths = [6, 4, 2, 0, 0], [3, 0, 2, 0, 1]
            return ctc_with_gradient(
                x, joined, steps, lengths, blank=3, zero_infinity=zero_infinity
            )

        x = sample(6, 5, 4).log_softmax(2).requires_grad_()
        self.assertMatchesCpu(run, device, x, torch.tensor([1, 1, 0, 2, 2, 1]))

    def test_ctc_lengths_cause_no_compile(self, device):
        x = sample(6, 2, 4).log_softmax(2).requires_grad_()
        padded, compiles = torch.tensor([[1, 2, 3], [2, 2, -1]]), []
        for lengths in (([6, 5], [3, 2]), ([3, 4], [1, 2]), ([5, 1], [0, 1])):
            self.assertMatchesCpu(ctc_with_gradient, device, x, padded, *lengths)
            compiles.append(torch.xlite.metrics().compiles)
        self.assertEqual(compiles[0], compiles[-1])

    def test_ctc_refuses_lengths_past_the_end(self, device):
        x, targets = sample(6, 1, 4).to(device), torch.ones(1, 2, dtype=torch.int64, device=device)
        for lengths in (([7], [2]), ([6], [3])):
            with self.assertRaisesRegex(RuntimeError, "Expected (input_lengths|tensor) to have"):
                F.ctc_loss(x, targets, *lengths)


class TestLossesOpByOp(TestCase):
    strict = False

    def test_either_pass_of_ctc(self, device):
        x = sample(6, 2, 4).log_softmax(2).requires_grad_()
        arguments = torch.tensor([1, 2, 3, 2, 2]), [6, 5], [3, 2]
        expected = torch.autograd.grad(F.ctc_loss(x, *arguments), x)
        for forward, backward in itertools.permutations([op_by_op, torch.xlite.strict]):
            ours = put(x, device)
            with forward():
                loss = F.ctc_loss(ours, *put(arguments, device))
                torch.xlite.synchronize()
            with backward():
                self.assertEqual(torch.autograd.grad(loss, ours), expected)

    @parametrize("loss", BAD_TARGETS)
    def test_bad_target(self, device, loss):
        with op_by_op():
            check_bad_target(self, device, loss)


instantiate(TestLosses, globals())
instantiate(TestLossesOpByOp, globals())
