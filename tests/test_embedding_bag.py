"""Embedding bags, and the ops that set the norms of weights."""

import torch
import torch.nn.functional as F
from support import TestCase, filled, instantiate, op_by_op, sample
from torch import nn
from torch.testing._internal.common_utils import parametrize


class TestEmbeddingBag(TestCase):
    @parametrize("mode", ["sum", "mean", "max"])
    def test_empty_bags_padding_and_ties(self, device, mode):
        def run(table, indices, offsets):
            options = {"mode": mode, "padding_idx": 2, "include_last_offset": True}
            bags = F.embedding_bag(indices, table, offsets, **options)
            return bags, torch.autograd.grad(bags, table, sample(5, 3).to(table.device))

        table = sample(5, 3)
        table[0], table[4, 0] = table[1], torch.nan
        indices, offsets = torch.tensor([1, 0, 2, 2, 4, 3, 3, 4]), torch.tensor([0, 0, 3, 4, 6, 8])
        self.assertMatchesCpu(run, device, table.requires_grad_(), indices, offsets)

    def test_bad_indices_and_offsets(self, device):
        for indices, offsets, message in (
            ([0, 5], [0, 1], "found idx to be 5"),
            ([0, 1], [1, 1], r"offsets\[0\] has to be 0"),
            ([0, 1], [0, 3], "greater than input's length"),
            ([0, 1], [0, 2, 1], "must not decrease"),
        ):
            indices, offsets = (torch.tensor(x, device=device) for x in (indices, offsets))
            with self.assertRaisesRegex(RuntimeError, message):
                F.embedding_bag(indices, sample(5, 3).to(device), offsets).cpu()

    def test_max_norm_shrinks_each_used_row_once(self, device):
        def run(table, indices):
            return F.embedding(indices, table, max_norm=1.5, norm_type=3), table

        self.assertMatchesCpu(run, device, sample(5, 3), torch.tensor([0, 1, 1, 4, 0]))

    @parametrize("name,dim", [("weight", 0), ("weight", 1), ("bias", 0)])
    def test_weight_norm(self, device, name, dim):
        def run(x):
            layer = filled(nn.utils.parametrizations.weight_norm(nn.Linear(3, 4), name, dim))
            output = layer.to(x.device)(x)
            return output, torch.autograd.grad(output.sin().sum(), list(layer.parameters()))

        self.assertMatchesCpu(run, device, sample(2, 3))


class TestEmbeddingBagInBothTiers(TestCase):
    strict = False

    @parametrize("tier", [torch.xlite.strict, op_by_op], name_fn=lambda tier: tier.__name__)
    def test_gradient_scaled_by_frequency(self, device, tier):
        # The CPU's bags divide by the count of another index, so its embedding is the reference.
        table, indices = sample(5, 3).requires_grad_(), torch.tensor([[4, 4, 1], [4, 0, 1]])
        F.embedding(indices, table, scale_grad_by_freq=True).sum(1).square().sum().backward()
        ours = table.detach().to(device).requires_grad_()
        with tier():
            bags = F.embedding_bag(indices.to(device), ours, scale_grad_by_freq=True, mode="sum")
            bags.square().sum().backward()
            self.assertEqual(ours.grad, table.grad)


instantiate(TestEmbeddingBag, globals())
instantiate(TestEmbeddingBagInBothTiers, globals())
