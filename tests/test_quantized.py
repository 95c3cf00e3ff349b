"""torchao's quantized layers give the CPU's answers, with no float copy of their weights."""

import contextlib
import copy

import pytest
import torch
from support import filled, put, sample
from torch import nn

pytestmark = pytest.mark.filterwarnings("ignore")

KINDS = ["int8", "int8_groups", "int4", "dynamic"]
TIERS = pytest.mark.parametrize(
    "tier", [contextlib.nullcontext, torch.xlite.strict], ids=["first", "strict"]
)


def quantized(kind, layer):
    from torchao import quantization as q
    from torchao.quantization.granularity import PerGroup

    configs = {
        "int8": q.Int8WeightOnlyConfig,
        "int8_groups": lambda: q.Int8WeightOnlyConfig(granularity=PerGroup(32)),
        "int4": lambda: q.IntxWeightOnlyConfig(torch.int4, PerGroup(32), q.MappingType.ASYMMETRIC),
        "dynamic": q.Int8DynamicActivationInt8WeightConfig,
    }
    q.quantize_(layer, configs[kind]())
    return layer


@TIERS
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer(kind, dtype, tier):
    layer = quantized(kind, filled(nn.Linear(64, 24, dtype=dtype)))
    with tier(), torch.no_grad():
        moved = copy.deepcopy(layer).to("xlite")
        for rows in (1, 3, 50):
            x = sample(1, rows, 64, dtype=dtype)
            expected = layer(x)
            atol = 4 * torch.finfo(dtype).eps * expected.abs().max().item()
            torch.testing.assert_close(moved(x.to("xlite")).cpu(), expected, rtol=0, atol=atol)


@pytest.mark.parametrize("kind", KINDS)
def test_decoding_makes_no_float_copy(kind):
    layer, x = quantized(kind, nn.Linear(512, 512, device="xlite")), sample(1, 512).to("xlite")
    torch.xlite.reset_peak_memory_stats()
    with torch.no_grad():
        layer(x).cpu()
    assert torch.xlite.max_memory_allocated() - torch.xlite.memory_allocated() < 512 * 512


def test_gradients_pass_through_a_quantized_layer():
    layer, x = quantized("int8", filled(nn.Linear(32, 8))), sample(2, 32).requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    (actual,) = torch.autograd.grad(layer.to("xlite")(x := put(x, "xlite")).sum(), x)
    torch.testing.assert_close(actual.cpu(), expected)
