"""A stretch that a tape repeats is compiled once, and gives what the whole program would."""

import copy

import pytest
import torch
from support import TestCase, filled, forget_programs, instantiate, sample
from torch import nn
from torch.testing._internal.common_utils import parametrize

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
    assert blocks.repeats(text, shortest=32) == expected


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

        model = filled(nn.Sequential(*(layer() for _ in range(72)))).double()
        self.assertMatchesCpu(run, device, sample(128, 128).double(), rtol=1e-6, atol=1e-6)
        self.assertLessEqual(self.compiled_ops(), 72 * 8 / 8)

    @parametrize("options", [{"foreach": True}, {"fused": True}], name_fn=lambda each: min(each))
    def test_an_optimizer_compiles_a_few_parameters(self, device, options):
        def run(*weights):
            optimizer = torch.optim.AdamW(weights, amsgrad=True, **options)
            for step in range(2):
                for index, weight in enumerate(weights):
                    if step or index % 4:  # So that their counts of steps differ.
                        weight.grad = grads[index].to(weight.device)
                optimizer.step()
            return weights

        shapes = [(300, 300), (300,)] * 48
        weights, grads = ([sample(*s, seed=i + k) for i, s in enumerate(shapes)] for k in (0, 99))
        self.assertMatchesCpu(run, device, *weights)
        graphs = [graph for graph in cache.programs.graphs() if len(blocks.split(graph)) == 1]
        updates = sum(len(s.mutated) for graph in graphs for s in graph.signatures)
        self.assertLess(updates, 4 * len(weights))

    def test_elements_that_share_a_tensor_keep_their_order(self, device):
        def run(*tensors):
            torch._foreach_mul_(tensors, 2)
            torch._foreach_add_(tensors, [1.0] * 40)
            return torch._foreach_sub(tensors, tensors[::-1])

        self.assertMatchesCpu(run, device, *(sample(256, 256, seed=i) for i in range(40)))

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
