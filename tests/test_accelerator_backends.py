"""What an accelerator's backend does, run on the CPU or only lowered. It needs no plugin."""

import math
from unittest import mock

import jax
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from conformance.calls import DENSE
from op_graphs import graphs_of_entry
from support import on_backend, put, run_script, sample

from torch_xlite.backends.gpu.backend import GpuBackend
from torch_xlite.backends.portable import Backend
from torch_xlite.compiler import build
from torch_xlite.graph.tape import tapes
from torch_xlite.lowering.rules import attention

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.parametrize("op", DENSE[::25], ids=lambda op: op.formatted_name)
def test_a_slice_lowers_for_cuda_and_tpu(op):
    device = jax.devices()[0]
    for graph in graphs_of_entry(op):
        for backend, platform in (GpuBackend(0, device), "cuda"), (Backend(0, device), "tpu"):
            traced = []
            with mock.patch.object(backend, "lower", lambda _, t, __, into=traced: into.append(t)):
                build.lower(graph, backend)
            with backend.settings():
                function = jax.jit(lambda *x, b=backend, t=traced: b.rounding().run(t[0], *x))
                module = function.trace(*traced[0].in_avals).lower(lowering_platforms=(platform,))
            assert "lapack" not in module.as_text() and "xlite_" not in module.as_text()


SIMPLIFIED = {
    "quotients": lambda x, y: (x / 3, x / y / y, x / (y / x), x / y.sqrt(), x.rsqrt(), x / y[:1]),
    "masks": lambda x, y: ((x > 1) * (y * math.inf), F.dropout(x / 0, 1.0)),
    "products": lambda x, y: (x * x - y * y, (x * x).sqrt(), x * 3 * 7, x.neg() * 0 + 0),
    "inverses": lambda x, y: ((x * 200).exp().log().isinf(), (x - 1).sqrt().log().isnan()),
}


@pytest.mark.parametrize("name", SIMPLIFIED)
def test_the_gpus_answers_survive_the_simplifier(name):
    class Unfused(GpuBackend):
        def options(self, program):  # The CPU's pipeline would drop the barriers first.
            return super().options(program) | {"xla_disable_hlo_passes": "cse_barrier_expander"}

    x, y = sample(999).abs(), sample(999, seed=1).abs()
    with on_backend(Unfused):
        actual = put(SIMPLIFIED[name](*put((x, y), "xlite")), "cpu")
    exact = mock.patch.object(torch.Tensor, "sqrt", lambda x: torch.from_numpy(np.sqrt(x.numpy())))
    with exact:  # MKL's roots are not always the nearest.
        expected = SIMPLIFIED[name](x, y)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32, torch.int64])
def test_the_gpus_integer_convolution_wraps_as_the_cpus(dtype):
    limits, generator = torch.iinfo(dtype), torch.Generator().manual_seed(0)
    x, weight = (
        torch.randint(limits.min, limits.max, shape, dtype=dtype, generator=generator)
        for shape in ((2, 4, 7, 7), (6, 2, 3, 3))
    )
    with on_backend(GpuBackend):
        actual = F.conv2d(*put((x, weight), "xlite"), stride=2, groups=2).cpu()
    assert torch.equal(actual, F.conv2d(x, weight, stride=2, groups=2))


def test_the_gpus_products_follow_the_flag_at_their_call():
    def precision():
        with torch.xlite.explain() as report:
            (x @ x).cpu()
        return "HIGHEST" in report.stablehlo(0)

    with on_backend(GpuBackend):
        x = sample(30, 30).to("xlite")
        assert precision()
        torch.set_float32_matmul_precision("high")
        try:
            assert not precision()
        finally:
            torch.set_float32_matmul_precision("highest")
        assert precision()


@pytest.fixture
def moved():
    """On the portable backend, the sizes of what comes to the host."""
    sizes, get = [], Backend.get
    counted = mock.patch.object(Backend, "get", lambda b, x: sizes.append(x.nbytes) or get(b, x))
    with on_backend(Backend), counted:
        torch.xlite.reset_metrics()
        yield sizes


def test_a_read_moves_only_its_elements(moved):
    table = sample(1000, 1000)
    x = table.to("xlite")
    for row in (3, 500):
        assert torch.equal(x[row].expand(2, -1).cpu(), table[row].expand(2, -1))
        assert x[row, 7].item() == table[row, 7].item()
    assert moved == [4000, 4] * 2
    assert torch.xlite.metrics().compiles <= 2


def test_a_copy_between_devices_does_not_come_to_the_host(moved):
    x = sample(30, 20).to("xlite:0").t()[1:]
    y = x.to("xlite:1", torch.float64)
    x.add_(1)
    torch.xlite.synchronize(1)
    assert moved == []
    assert torch.equal(y.cpu(), sample(30, 20).t()[1:].double())


def test_a_read_leaves_no_copy_on_the_host():
    with on_backend(GpuBackend), mock.patch.object(tapes[0].backend, "copies_uploads", True):
        x = sample(9).to("xlite") + 1
        assert torch.equal(x.cpu(), sample(9) + 1)
        assert all(array._npy_value is None for array in tapes[0].store.arrays.values())


@pytest.mark.parametrize(("pinned", "non_blocking"), [(True, True), (True, False), (False, True)])
def test_only_pinned_memory_is_lent_to_an_upload(pinned, non_blocking):
    source, given = sample(999).pin_memory() if pinned else sample(999), []

    class Copying(GpuBackend):
        def put(self, host):
            given.append(host.ctypes.data)
            return super().put(host.copy())

    with on_backend(Copying), mock.patch.object(tapes[0].backend, "copies_uploads", True):
        x = source.to("xlite", non_blocking=non_blocking)
        torch.xlite.synchronize()
        assert (given == [source.data_ptr()]) == (pinned and non_blocking)
        source.zero_()
        assert torch.equal(x.cpu(), sample(999))


def test_ops_that_keep_coming_in_other_orders_get_programs_of_their_own(moved):
    steps = [torch.sin, torch.cos, torch.tanh, torch.neg, torch.sigmoid]
    order = torch.randint(5, (60, 12), generator=torch.Generator().manual_seed(0)).tolist()

    def run(x, choices):
        for choice in choices:
            x = steps[choice](x)
        return x.cpu()

    for count, choices in enumerate(order):
        if count == 30:
            torch.xlite.reset_metrics()
        torch.testing.assert_close(run(sample(5).to("xlite"), choices), run(sample(5), choices))
    assert (torch.xlite.metrics().compiles, torch.xlite.metrics().interpreted) == (0, 30)
    for _ in range(300):  # One that stays is compiled whole.
        run(sample(5).to("xlite"), order[-1])
    assert torch.xlite.metrics().compiles == 1


def test_a_step_does_not_wait_for_indices_that_the_host_has_checked(moved):
    model = torch.nn.Embedding(9, 4).to("xlite")
    tokens = torch.tensor([1, 2, 3]).to("xlite")
    for indices, checks in (tokens, 0), (tokens + 0, 2):
        F.cross_entropy(model(indices), indices).backward()
        assert len(tapes[0].executor.in_flight.program.checks) == checks


@pytest.mark.parametrize("options", [{"is_causal": True}, {"attn_mask": sample(150, 150) > -1}, {}])
def test_attention_in_a_loop(options):
    def attend(q, k, v, options):
        output = F.scaled_dot_product_attention(q, k, v, enable_gqa=True, **options)
        return output, *torch.autograd.grad(output, (q, k, v), q.detach())

    inputs = [
        sample(2, heads, 150, 8, seed=seed).requires_grad_() for seed, heads in enumerate((4, 2, 2))
    ]
    with mock.patch.multiple(attention, MAX_SCORES=1, MIN_LOOPED=41), on_backend(Backend):
        with torch.xlite.explain() as report:
            actual = put(attend(*put((*inputs, options), "xlite")), "cpu")
        assert "stablehlo.while" in report.stablehlo(0)
    torch.testing.assert_close(actual, attend(*inputs, options))


def test_a_program_for_the_cpu_starts_no_jax_though_there_is_a_plugin(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    source = f"""
        import sys; sys.path.append({str(tmp_path)!r})
        import jax, torch, torch_xlite
        torch.ones(2, requires_grad=True).sum().backward()
        print(torch_xlite.backends._has_plugins(), jax._src.xla_bridge.backends_are_initialized())
    """
    assert run_script(source).split() == ["True", "False"]
