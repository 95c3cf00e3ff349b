"""Dtypes, transfers, copies, printing and autograd."""

import copy
import io
import re

import torch
from support import TestCase, filled, instantiate, sample
from torch import nn
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_dtype import all_types_and_complex_and

COMMON = all_types_and_complex_and(torch.half, torch.bfloat16, torch.bool)
RARE = (torch.uint16, torch.uint32, torch.uint64, torch.complex32, torch.float8_e4m3fn)


def printed(tensor):
    """The printed form without the device and white space."""
    return re.sub(r",device='[^']*'", "", re.sub(r"\s", "", repr(tensor)))


class TestTensors(TestCase):
    @dtypes(*COMMON, *RARE)
    def test_every_dtype_is_kept(self, device, dtype):
        host = torch.arange(6).view(2, 3).to(dtype)
        x = host.to(device)
        self.assertEqual(x[1, 2].item(), host[1, 2].item())
        for actual, expected in [(x, host), (x.t().contiguous(), host.t().contiguous())]:
            self.assertEqual(actual.dtype, dtype)
            self.assertEqual(actual.cpu().view(torch.uint8), expected.view(torch.uint8))
        self.assertEqual(x.to(torch.complex128).cpu(), host.to(torch.complex128))

    def test_int64_is_exact(self, device):
        values = [-(2**25) - 1, 2**40 + 3, -(2**60) - 9]
        wide = torch.tensor(values, device=device)
        self.assertEqual(wide.abs().tolist(), [abs(v) for v in values])
        self.assertEqual((wide + 2**35).tolist(), [v + 2**35 for v in values])
        self.assertEqual((wide // 7).tolist(), [v // 7 for v in values])
        self.assertEqual(wide.sum().item(), sum(values))

    def test_float64_is_exact(self, device):
        x = torch.ones(1, dtype=torch.float64, device=device)
        self.assertEqual((x + 2**-50).item(), 1 + 2**-50, rtol=0, atol=0)

    @dtypes(torch.bfloat16, torch.float16)
    def test_scalars_do_not_widen_16_bit_floats(self, device, dtype):
        def run(narrow, half):
            return narrow**2.0, narrow * half, narrow * half.reshape(1)

        self.assertMatchesCpu(run, device, torch.tensor([1, 2, 4], dtype=dtype), torch.tensor(0.5))

    def test_host_and_device_share_no_memory(self, device):
        host = torch.arange(256.0)
        moved = host.to(device)
        doubled = moved * 2
        host.fill_(-1)
        self.assertEqual(doubled.cpu(), torch.arange(256.0) * 2)
        moved.cpu().fill_(-2)
        self.assertEqual(moved.cpu(), torch.arange(256.0))

    def test_copies_broadcast_cast_and_follow_strides(self, device):
        def run(target):
            target[:, ::2].copy_(torch.tensor([1, 2]))
            target.t()[1].copy_(sample(6)[::2].double())
            target[2, 3].copy_(torch.tensor(True))
            back = torch.zeros(4, 2, 3, dtype=torch.float64)
            back[:, 1].copy_(target.t())
            return target, back.tolist()

        self.assertMatchesCpu(run, device, sample(3, 4))

    def test_deepcopy_keeps_sharing_and_is_independent(self, device):
        base = torch.arange(6.0, device=device)
        twin, window = copy.deepcopy([base, base[2:4]])
        window.add_(10)
        self.assertEqual((base.tolist(), twin.tolist()), ([*range(6)], [0, 1, 12, 13, 4, 5]))

    def test_a_loaded_tensor_runs_the_same_program_as_the_original(self, device):
        x, stream = sample(3, 4).to(device), io.BytesIO()
        torch.save(x, stream)
        stream.seek(0)
        loaded, copied = torch.load(stream), copy.deepcopy(x)
        torch.xlite.synchronize()
        expected = (x * 2).cpu()
        torch.xlite.reset_metrics()
        for each in (loaded, copied):
            self.assertEqual((each * 2).cpu(), expected)
        self.assertEqual(torch.xlite.metrics().compiles, 0)

    def test_printing(self, device):
        host = torch.tensor([[0.0, 0.25], [3.0, -1.5]])
        x = host.to(device)
        self.assertEqual(printed(x[1, 1]), "tensor(-1.5000)")
        self.assertEqual(printed(x[:, 1]), printed(host[:, 1]))
        self.assertEqual(f"{x[0, 1]:.2f}", "0.25")
        self.assertEqual(repr(x.long()[1]), f"tensor([ 3, -1], device='{device}')")

    def test_tied_weights_stay_tied_after_moving(self, device):
        def run(tokens):
            model = filled(nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False)))
            model[1].weight = model[0].weight
            model.to(tokens.device)
            self.assertIs(model[0].weight, model[1].weight)
            model(tokens).square().sum().backward()
            return model[0].weight.grad

        self.assertMatchesCpu(run, device, torch.tensor([1, 4]))

    def test_inference_mode(self, device):
        def run(x):
            layer = filled(nn.Linear(4, 3)).to(x.device)
            with torch.inference_mode():
                out, row = layer(x).relu_(), layer.weight.t()[1]
            self.assertTrue(out.is_inference() and not out.requires_grad)
            return out, row

        self.assertMatchesCpu(run, device, sample(2, 4))

    def test_gradient_of_a_gradient(self, device):
        def run(x):
            net = filled(nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 1))).to(x.device)
            (slope,) = torch.autograd.grad(net(x).sum(), x, create_graph=True)
            return torch.autograd.grad(slope.square().sum(), [net[0].weight, net[2].weight])

        self.assertMatchesCpu(run, device, sample(2, 3).requires_grad_())

    def test_autograd_notices_a_write_to_a_saved_tensor(self, device):
        y = torch.ones(2, device=device, requires_grad=True).exp()
        y[0] = 1
        self.assertRaisesRegex(RuntimeError, "modified by an inplace operation", y.sum().backward)


instantiate(TestTensors, globals())
