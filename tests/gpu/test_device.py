"""What only a real GPU can show. `make test-gpu` runs this, and the tests for any backend."""

import pytest
import torch
import torch.nn.functional as F
from support import put, sample

from torch_xlite.backends.gpu.backend import GpuBackend
from torch_xlite.graph.tape import tapes


def test_the_device_is_a_gpu_whose_allocator_counts():
    assert isinstance(tapes[0].backend, GpuBackend)
    before = torch.xlite.mem_get_info()[0]
    kept = torch.ones(1 << 28, dtype=torch.uint8, device="xlite")
    torch.xlite.synchronize()
    assert torch.xlite.memory_reserved() >= kept.nbytes <= before - torch.xlite.mem_get_info()[0]


@pytest.mark.parametrize("causal", [False, True])
def test_cudnn_attention(causal):
    def attend(*inputs):
        output = F.scaled_dot_product_attention(*inputs, is_causal=causal, enable_gqa=True)
        return [x.float().cpu() for x in (output, *torch.autograd.grad(output.sum(), inputs))]

    inputs = [sample(2, heads, 200, 64, seed=heads + i) for i, heads in enumerate((8, 2, 2))]
    inputs = [x.bfloat16().requires_grad_() for x in inputs]
    expected = attend(*(x.detach().float().requires_grad_() for x in inputs))
    for actual, exact in zip(attend(*put(inputs, "xlite")), expected):
        torch.testing.assert_close(actual, exact, rtol=0, atol=2**-6 * exact.abs().max().item())


@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_follows_the_flag(precision):
    a = sample(512, 512)
    torch.set_float32_matmul_precision(precision)
    try:
        error = ((a.to("xlite") @ a.to("xlite")).cpu() - a.double() @ a.double()).abs().max()
    finally:
        torch.set_float32_matmul_precision("highest")
    assert (error > 1e-3) == (precision == "high")
