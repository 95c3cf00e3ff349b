"""Programs that are captured on xlite hold only what the CPU can run too."""

import io
import warnings

import torch
import torch.nn.functional as F
from support import TestCase, filled, instantiate, sample
from torch import nn
from torch.export.passes import move_to_device_pass
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing._internal.common_utils import parametrize
from torch.utils import _pytree as pytree


class Attention(nn.Module):
    def forward(self, q):
        return F.scaled_dot_product_attention(q, q, q, is_causal=True)


class Copies(nn.Module):
    """The tracer stays on within `copy_`, which is where these are planned."""

    def forward(self, x):
        y = torch.zeros_like(x)
        y[0] = x[1]
        return y + x.cpu().to(x.device)


MODELS = {
    "convolution": (lambda: nn.Sequential(nn.Conv2d(2, 3, 2), nn.ReLU()), (1, 2, 4, 5)),
    "transposed": (lambda: nn.ConvTranspose1d(2, 3, 2), (1, 2, 4)),
    "attention": (Attention, (1, 2, 3, 4)),
    "lstm": (lambda: nn.LSTM(3, 2), (2, 1, 3)),
    "lstm_cell": (lambda: nn.LSTMCell(3, 2), (2, 3)),
    "gru_cell": (lambda: nn.GRUCell(3, 2), (2, 3)),
    "norms": (lambda: nn.Sequential(nn.BatchNorm1d(2), nn.LayerNorm(3)), (2, 2, 3)),
    "copies": (Copies, (2, 7)),
}


def build(name, device):
    """The model and an example on the device, then another input and the CPU's result for it."""
    make, shape = MODELS[name]
    x = sample(*shape, seed=1)
    return filled(make()).eval().to(device), sample(*shape).to(device), x, filled(make()).eval()(x)


class TestTracing(TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(warnings.catch_warnings())
        warnings.simplefilter("ignore")  # PyTorch deprecates its tracer.

    @parametrize("name", MODELS)
    def test_jit_trace(self, device, name):
        model, example, x, expected = build(name, device)
        traced = torch.jit.trace(model, example, check_trace=False)
        self.assertEqual(traced(x.to(device)), expected, exact_device=False)
        torch.jit.save(traced, file := io.BytesIO())
        file.seek(0)
        if name in ("convolution", "transposed", "attention", "norms"):  # Others name the device.
            self.assertEqual(torch.jit.load(file, map_location="cpu")(x), expected)

    @parametrize("name", MODELS)
    def test_legacy_onnx_export(self, device, name):
        import onnx.reference

        model, example, x, expected = build(name, device)
        torch.onnx.export(model, (example,), file := io.BytesIO(), input_names=["x"], dynamo=False)
        results = onnx.reference.ReferenceEvaluator(file.getvalue()).run(None, {"x": x.numpy()})
        self.assertEqual([*map(torch.tensor, results)], pytree.tree_leaves(expected))

    @parametrize("name", MODELS)
    def test_make_fx_and_export(self, device, name):
        model, example, x, expected = build(name, device)
        graph = make_fx(model)(example)
        exported = move_to_device_pass(torch.export.export(graph, (example,)), "cpu")
        self.assertEqual(exported.module()(x), expected)


instantiate(TestTracing, globals())
