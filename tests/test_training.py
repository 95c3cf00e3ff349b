"""Whole models follow the CPU, and their loops stop compiling."""

import copy

import torch
import torch.nn.functional as F
from support import TestCase, forget_programs, instantiate, sample
from torch import nn
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint

from benchmarks import models


def conv(inputs, outputs, kernel, stride=1):
    layer = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(layer, nn.BatchNorm2d(outputs))


class Residual(nn.Module):
    def __init__(self, inputs, outputs, stride):
        super().__init__()
        first, second = conv(inputs, outputs, 3, stride), conv(outputs, outputs, 3)
        self.body = nn.Sequential(first, nn.ReLU(), second)
        self.shortcut = conv(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x):
        return (self.body(x) + self.shortcut(x)).relu()


def resnet():
    body = conv(3, 8, 3), nn.ReLU(), Residual(8, 8, 1), Residual(8, 16, 2)
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 10))


def losses(model, inputs, labels, optimizer, batch):
    optimizer, seen = optimizer(model.parameters()), []
    for step in range(20):
        at = slice(step % 4 * batch, (step % 4 + 1) * batch)
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs[at]).flatten(0, -2), labels[at].flatten())
        loss.backward()
        optimizer.step()
        seen.append(loss.item())
    return seen


class TestTraining(TestCase):
    def assertFollowsCpu(self, device, model, inputs, labels, optimizer):
        moved = copy.deepcopy(model).to(device), inputs.to(device), labels.to(device)
        actual = losses(*moved, optimizer, len(inputs) // 4)
        expected = losses(model, inputs, labels, optimizer, len(inputs) // 4)
        self.assertEqual(actual, expected, rtol=1e-4, atol=1e-4)
        self.assertLess(actual[-1], 0.9 * actual[0])

    def test_gpt(self, device):
        model = models.Transformer(2, 128, 50, 50, causal=True, dropout=0.0)
        tokens = torch.randint(50, (8, 17))
        self.assertFollowsCpu(device, model, tokens[:, :-1], tokens[:, 1:], torch.optim.AdamW)

    def test_resnet(self, device):
        def sgd(parameters):
            return torch.optim.SGD(parameters, lr=0.02, momentum=0.9)

        images, labels = sample(32, 3, 8, 8), torch.randint(4, (32,))
        self.assertFollowsCpu(device, resnet(), images, labels, sgd)

    @parametrize("reads", [False, True])
    def test_a_loop_stops_compiling(self, device, reads):
        model = nn.Sequential(nn.Linear(6, 16), nn.GELU(), nn.Dropout(0.2), nn.Linear(16, 3))
        optimizer = torch.optim.Adam(model.to(device).parameters(), lr=0.01)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=30)
        data, labels = sample(240, 6).to(device), torch.randint(3, (240,)).to(device)
        for step in range(30):
            if step == 2:
                torch.xlite.reset_metrics()
            i = 8 * step
            optimizer.zero_grad()
            loss = F.cross_entropy(model(data[i : i + 8]), labels[i : i + 8])
            loss.backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            schedule.step()
            if reads:
                self.assertGreater(loss.item(), 0)
        metrics = torch.xlite.metrics()
        self.assertEqual((metrics.compiles, metrics.executions), (0, 2 * 28))

    def test_the_first_backward_pass_is_the_same_program_as_the_rest(self, device):
        layer, x = nn.Linear(13, 13).to(device), sample(11, 13).to(device)
        for _ in range(3):
            layer.zero_grad()
            y = layer(x)
            (y.exp() * y.sin() + y).sum().backward()
        self.assertEqual(torch.xlite.metrics().compiles, 1)

    def test_accumulated_batches_run_one_at_a_time(self, device):
        forget_programs()
        weight = torch.ones(3).to(device).requires_grad_()
        for _ in range(5):
            (weight * sample(3).to(device)).sum().backward()
        metrics = torch.xlite.metrics()
        self.assertEqual((metrics.compiles, metrics.executions), (2, 5))
        self.assertEqual(weight.grad.cpu(), 5 * sample(3))

    @parametrize("reentrant", [False, True])
    def test_each_checkpoint_is_recomputed_in_a_program_of_its_own(self, device, reentrant):
        def run(x):
            y = x
            for _ in range(4):
                y = checkpoint(lambda t: t.sin().exp(), y, use_reentrant=reentrant)
            y.sum().backward()
            return x.grad

        self.assertMatchesCpu(run, device, sample(5).requires_grad_())
        self.assertGreaterEqual(torch.xlite.metrics().executions, 4)


instantiate(TestTraining, globals())
