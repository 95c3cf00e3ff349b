"""A stretch that a tape repeats is compiled once, and gives what the whole program would."""

import copy

import pytest
import torch
from support import TestCase, filled, forget_programs, instantiate, sample
from torch import nn

from torch_xlite.compiler import blocks, cache
from torch_xlite.compiler.blocks import Repeat


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("xy" + "abacad" * 10 + "abz", [Repeat(2, 6, 62)]),
        ("a" * 50 + "x" + "bbbc" * 20, [Repeat(0, 1, 50), Repeat(51, 4, 80)]),
        (("ab" * 5 + "c") * 9, [Repeat(0, 11, 99)]),
        ("abcdefghij" * 7, []),
        ("", []),
    ],
)
def test_repeats(text, expected):
    assert blocks.repeats(text) == expected


class TestBlocks(TestCase):
    def setUp(self):
        super().setUp()
        forget_programs()

    def compiled_ops(self):
        graphs = cache.programs.graphs()
        return sum(len(g.signatures) for g in graphs if len(blocks.split(g)) == 1)

    def test_a_loop_compiles_its_body(self, device):
        def run(x, table):
            for index in range(1000):
                x = (x.roll(1) + table[index % 7]) * 0.5
                table[index % 5] = x
            return x, table

        self.assertMatchesCpu(run, device, sample(4), sample(7, 4), rtol=0, atol=0)
        self.assertLessEqual(self.compiled_ops(), 4 * blocks.MIN_OPS)

    def test_a_deep_model_compiles_its_layer(self, device):
        def layer():
            return nn.Sequential(nn.Linear(128, 128), nn.LayerNorm(128), nn.Tanh())

        def run(x):
            net = copy.deepcopy(model).to(x.device)
            loss = net(x).square().mean()
            return loss, torch.autograd.grad(loss, list(net.parameters()))

        model = filled(nn.Sequential(*(layer() for _ in range(24)))).double()
        self.assertMatchesCpu(run, device, sample(128, 128).double(), rtol=1e-6, atol=1e-6)
        self.assertLessEqual(self.compiled_ops(), 24 * 8 / 4)

    def test_a_failure_in_one_block_reaches_what_depends_on_it_in_the_others(self, device):
        table, index = torch.ones(300).to(device), torch.tensor([0]).to(device)
        total, count = torch.zeros(1).to(device), torch.zeros(1).to(device)
        for _ in range(400):
            picked = table[index.add_(1)]
            total += picked
            count += 1
        self.assertRaisesRegex(IndexError, "index 300 is out of bounds", count.item)
        self.assertEqual((total.item(), count.item(), index.item()), (299, 400, 400))
        self.assertRaises(IndexError, picked.item)


instantiate(TestBlocks, globals())
