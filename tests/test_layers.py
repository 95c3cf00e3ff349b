"""Attention, normalization, embeddings and the classification loss."""

import torch
import torch.nn.functional as F
from support import TestCase, instantiate, sample
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize


def with_gradients(function):
    """The function's result, and its gradient for each floating argument that asks for one."""

    def run(*args):
        out = function(*args)
        leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
        seed = sample(*out.shape, seed=9).to(out.device, out.dtype)
        return out, torch.autograd.grad(out, leaves, seed)

    return run


def leaf(*shape, seed=0, dtype=torch.float32):
    return sample(*shape, seed=seed, dtype=dtype).requires_grad_()


class TestLayers(TestCase):
    @parametrize("queries,keys", [(5, 7), (300, 300), (260, 140), (1, 9)])
    @parametrize("causal", [False, True])
    def test_attention(self, device, queries, keys, causal):
        def attend(q, k, v):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)

        q, k, v = leaf(2, 4, queries, 8), leaf(2, 2, keys, 8, seed=1), leaf(2, 2, keys, 8, seed=2)
        self.assertMatchesCpu(with_gradients(attend), device, q, k, v)

    @parametrize("shape", [(3, 5), (2, 1, 1, 5), (1, 2, 3, 5), (2, 3, 5)])
    def test_attention_with_a_bias(self, device, shape):
        def attend(q, k, v, bias):
            return F.scaled_dot_product_attention(q, k, v, bias, scale=0.3)

        q, k, v = leaf(2, 2, 3, 4), leaf(2, 2, 5, 4, seed=1), leaf(2, 2, 5, 4, seed=2)
        self.assertMatchesCpu(with_gradients(attend), device, q, k, v, sample(*shape, seed=3))

    def test_attention_gives_zeros_for_a_fully_masked_query(self, device):
        allowed = torch.tensor([[1, 0, 1], [0, 0, 0], [1, 1, 0]], dtype=torch.bool)
        q, k, v = (leaf(1, 2, 3, 4, seed=seed) for seed in range(3))
        attend = with_gradients(F.scaled_dot_product_attention)
        self.assertMatchesCpu(attend, device, q, k, v, allowed)

    @dtypes(torch.float32, torch.float64)
    def test_layer_norm(self, device, dtype):
        def norm(x, weight, bias):
            return F.layer_norm(x, (3, 4), weight, bias)

        x, weight = leaf(2, 5, 3, 4, dtype=dtype), leaf(3, 4, seed=1, dtype=dtype)
        self.assertMatchesCpu(with_gradients(norm), device, x, weight, weight.detach() * 2)

    @parametrize("reduction", ["none", "mean", "sum"])
    @parametrize("extra", [(), (2, 3)])
    def test_cross_entropy(self, device, reduction, extra):
        def loss(x, target, weight):
            return F.cross_entropy(x, target, weight, ignore_index=-100, reduction=reduction)

        target = torch.tensor([2, -100, 0, 4]).view(4, *[1] * len(extra)).expand(4, *extra)
        x, weight = leaf(4, 5, *extra), sample(5, seed=1).abs()
        self.assertMatchesCpu(with_gradients(loss), device, x, target.contiguous(), weight)

    @parametrize("by_frequency", [False, True])
    def test_embedding(self, device, by_frequency):
        def look_up(indices, table):
            return F.embedding(indices, table, padding_idx=1, scale_grad_by_freq=by_frequency)

        indices = torch.tensor([[0, 1, 3], [3, 3, 2]])
        self.assertMatchesCpu(with_gradients(look_up), device, indices, leaf(5, 4))

    @parametrize("name", ["relu", "leaky_relu", "gelu", "silu", "tanh", "sigmoid"])
    def test_activation(self, device, name):
        self.assertMatchesCpu(with_gradients(getattr(F, name)), device, leaf(50))


instantiate(TestLayers, globals())
