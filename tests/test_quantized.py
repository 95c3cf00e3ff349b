"""torchao's quantized layers give the CPU's answers, with no float copy of their weights."""

import contextlib
import copy
from unittest import mock

import pytest
import torch
from support import filled, peak_growth, put, sample
from torch import nn

from torch_xlite.backends.cpu import host_products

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
@pytest.mark.parametrize("outputs", [24, 80])
@pytest.mark.parametrize("kind", KINDS)
def test_a_layer(kind, outputs, dtype, tier):
    layer = quantized(kind, filled(nn.Linear(64, outputs, dtype=dtype)))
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
    with torch.no_grad():
        assert peak_growth(lambda: layer(x).cpu())[1] < 512 * 512


@TIERS
def test_packed_int4_weights_follow_a_write(tier):
    layer, x = quantized("int4", filled(nn.Linear(64, 16).bfloat16())), sample(1, 64).bfloat16()
    pack = mock.patch.object(host_products, "int4_levels", wraps=host_products.int4_levels)
    with tier(), torch.no_grad(), pack as packed:
        packed.__name__, moved = "int4_levels", copy.deepcopy(layer).to("xlite")
        for part in ("qdata", "scale", "zero_point"):
            for each in (layer, moved):
                getattr(each.weight, part).data[:8].zero_().add_(1)
            torch.xlite.synchronize()
            packed.reset_mock()
            expected = layer(x)
            for _ in range(3):
                atol = 2**-5 * expected.abs().max().item()
                torch.testing.assert_close(moved(x.to("xlite")).cpu(), expected, rtol=0, atol=atol)
            assert packed.call_count == 1 or (part != "qdata" and packed.call_count == 0)


@TIERS
def test_dynamic_quantization_of_zeros_and_of_a_nan(tier):
    layer, x = quantized("dynamic", filled(nn.Linear(32, 8).bfloat16())), torch.zeros(2, 32)
    x[1, 3] = torch.nan
    with tier(), torch.no_grad():
        actual = copy.deepcopy(layer).to("xlite")(x.to("xlite", torch.bfloat16)).cpu()
        torch.testing.assert_close(actual, layer(x.bfloat16()), equal_nan=True)


def test_gradients_pass_through_a_quantized_layer():
    layer, x = quantized("int8", filled(nn.Linear(32, 8))), sample(2, 32).requires_grad_()
    (expected,) = torch.autograd.grad(layer(x).sum(), x)
    (actual,) = torch.autograd.grad(layer.to("xlite")(x := put(x, "xlite")).sum(), x)
    torch.testing.assert_close(actual.cpu(), expected)
