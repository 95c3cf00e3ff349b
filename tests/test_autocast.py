"""torch.autocast, and training with it."""

import torch
import torch.nn.functional as F
from support import TestCase, filled, instantiate, put, sample
from torch import nn
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize
from torch.utils.checkpoint import checkpoint

HALVES = torch.bfloat16, torch.float16


class TestAutocast(TestCase):
    @dtypes(*HALVES)
    def test_each_list_of_ops(self, device, dtype):
        host = sample(1, 1, 4, 4).sigmoid()
        wide, narrow = host.to(device), host.to(dtype).to(device)
        lowered = [
            lambda x: x @ x,
            lambda x: F.linear(x, x[0, 0], x[0, 0, 0]),
            lambda x: F.conv2d(x, x),
            lambda x: F.scaled_dot_product_attention(x, x, x),
        ]
        widened = [
            torch.exp,
            torch.sum,
            lambda x: x.softmax(-1),
            lambda x: F.layer_norm(x, [4]),
            lambda x: F.mse_loss(x, x.mT),
            lambda x: F.binary_cross_entropy(x, x.mT),
        ]
        with torch.autocast("xlite", dtype):
            actual = [op(wide) for op in lowered] + [op(narrow) for op in widened]
            self.assertEqual(torch.addcmul(narrow, narrow, wide).dtype, torch.float32)
            self.assertEqual(narrow.relu().dtype, dtype)
            self.assertEqual(narrow.sum(dtype=dtype).dtype, dtype)
            self.assertEqual((wide.double() @ wide.double()).dtype, torch.float64)
            self.assertEqual((host @ host).dtype, torch.float32)
        expected = [op(host.to(dtype)) for op in lowered]
        expected += [op(host.to(dtype).float()) for op in widened]
        self.assertEqual(put(actual, "cpu"), expected)

    def test_it_does_not_leak_into_other_calls(self, device):
        x = sample(5, 5).to(device)
        with torch.autocast("xlite"):
            inside = x @ x
            with torch.autocast("xlite", enabled=False):
                disabled = x @ x
        self.assertEqual(inside.dtype, torch.float16)
        self.assertEqual(put([disabled, x @ x], "cpu"), [sample(5, 5) @ sample(5, 5)] * 2)

    def test_checkpoints_recompute_in_the_same_dtype(self, device):
        layer, x = filled(nn.Linear(3, 3)).to(device), sample(2, 3).to(device)
        with torch.autocast("xlite", torch.bfloat16):
            plain = layer(x).tanh()
        with torch.autocast("xlite", torch.bfloat16):
            saving = checkpoint(lambda x: layer(x).tanh(), x, use_reentrant=False)
        grads = [torch.autograd.grad(y.sum(), layer.weight)[0].cpu() for y in (plain, saving)]
        self.assertEqual(grads[0].dtype, torch.float32)
        self.assertEqual(*grads, rtol=0, atol=0)

    @dtypes(*HALVES)
    @parametrize("fused", [False, True])
    def test_scaled_training_follows_the_cpu(self, device, dtype, fused):
        def train(device):
            kind = torch.device(device).type
            model = filled(nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 2))).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, fused=fused)
            # float16 overflows at this scale, so its first steps are skipped.
            scaler = torch.amp.GradScaler(kind, init_scale=2.0**17, growth_interval=100)
            for step in range(8):
                if step == 7:
                    torch.xlite.reset_metrics()
                optimizer.zero_grad()
                with torch.autocast(kind, dtype):
                    loss = model(sample(6, 4).to(device)).float().square().mean()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            self.assertEqual(torch.xlite.metrics().compiles, 0)
            return scaler.get_scale(), model[0].weight.cpu()

        (expected_scale, expected), (scale, actual) = train("cpu"), train(device)
        self.assertEqual(scale, expected_scale)
        self.assertEqual(scale < 2**17, dtype == torch.float16)
        self.assertGreater((actual - filled(nn.Linear(4, 8)).weight).abs().max(), 0.02)
        self.assertEqual(actual, expected, rtol=0, atol=1e-3)


instantiate(TestAutocast, globals())
