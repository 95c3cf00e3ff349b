"""Each of the CPU backend's kernels against the portable rule, at a size where it is chosen."""

import functools
from unittest import mock

import torch
import torch.nn.functional as F
from support import TestCase, filled, forget_programs, instantiate, put, run_script, sample
from torch.testing._internal.common_utils import parametrize

from torch_xlite.backends.cpu import host_products, winograd
from torch_xlite.backends.cpu.backend import CpuBackend
from torch_xlite.runtime import modes


def whole(*shape, seed=0, dtype=torch.float32):
    """Values whose sums are exact in any order, with many ties."""
    return (2 * sample(*shape, seed=seed)).round().to(dtype)


def with_gradients(function):
    def call(*inputs):
        y = function(*(x.requires_grad_() for x in inputs))
        return y, torch.autograd.grad(y, inputs, y.detach().sign())

    return call


def update(x):
    x[1:-1, 2:] = x[2:, 1:-1] * 2
    return x


def recur(x):
    return filled(torch.nn.LSTM(4, 3)).to(x.device)(x)


def attend(q, k, v):
    hidden = torch.arange(k.shape[2], device=k.device) % 7 > 0
    options = {"enable_gqa": True, "scale": 0.2}
    masked = F.scaled_dot_product_attention(q, k, v, hidden[None], **options)
    return masked + F.scaled_dot_product_attention(q, k, v, is_causal=True, **options)


QUERIES = [sample(1, heads, 2048, 4, seed=seed).double() for seed, heads in enumerate((4, 2, 2))]
IMAGES = whole(4, 8, 24, 24), whole(8, 8, 3, 3, seed=1)
WIDE = whole(3, 128, 24, 23), whole(130, 128, 3, 3, seed=1)
# Coordinates in sixteenths make the weights of the neighbours exact.
POINTS = whole(2, 4, 16, 16), (8 * sample(2, 70, 70, 2)).round() / 16
ROWS = whole(40, 1001)
SPECIAL = (
    *("gammaln", "digamma", "erfc", "erfinv", "erfcx", "ndtri", "log_ndtr", "airy_ai"),
    *(f"bessel_{kind}{order}" for kind in "jy" for order in (0, 1)),
    *(f"{scaled}modified_bessel_k{order}" for scaled in ("", "scaled_") for order in (0, 1)),
)

CASES = {
    "aten_convolution": (lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], padding=1), *IMAGES),
    "aten_convolution_backward": (with_gradients(F.conv2d), *IMAGES),
    "widened_convolution": (F.conv1d, *(x[:2, :2, 0].bfloat16() for x in IMAGES)),
    "convolution_by_patches": (with_gradients(F.conv2d), whole(1, 8, 5, 5), IMAGES[1]),
    "winograd_convolution": (lambda x, w: F.conv2d(x, w, w[:, 0, 0, 0], padding=(1, 2)), *WIDE),
    "winograd_backward": (with_gradients(F.conv2d), *WIDE),
    "convolution_by_stencil": (lambda x, w: F.conv2d(x, w[:, :1], groups=8), *IMAGES),
    "aten_grid_sample": (lambda x, at: F.grid_sample(x, at, align_corners=False), *POINTS),
    "aten_grid_sample_backward": (
        with_gradients(lambda x, at: F.grid_sample(x, at, align_corners=False)),
        *POINTS,
    ),
    "aten_roll": (lambda x: x.roll(-3, 1), ROWS),
    "aten_scatter_add": (lambda x: x.scatter_add(1, x.abs().long(), x), whole(400, 400)),
    "aten_update": (update, whole(600, 600)),
    "aten_trigonometry": (lambda x: (x.sin(), x.cos(), x.tan(), x.atan2(x.t())), sample(400, 400)),
    "aten_special_function": (
        lambda x: [getattr(torch.special, name)(x.abs() / 9) for name in SPECIAL],
        sample(400, 400),
    ),
    "aten_order": (lambda x: (x.double().sort(1), x.flatten().long().sort()), ROWS),
    "aten_first": (lambda x: (x.topk(7), x.double().topk(5, largest=False)), ROWS),
    "aten_kth": (lambda x: x.kthvalue(300), ROWS),
    "aten_middle": (lambda x: (x.median(1), x.log().nanmedian(1)), ROWS),
    "aten_accumulate": (
        lambda x: (x.cumsum(1), (x / 99).exp().cumprod(0), x.logcumsumexp(1)),
        ROWS,
    ),
    "aten_running_extreme": (lambda x: (x.cummax(1), x.cummin(0)), ROWS),
    "aten_row": (F.linear, whole(1, 256).sign().bfloat16(), whole(300, 256).sign().bfloat16()),
    "aten_attention": (attend, *QUERIES),
    "aten_attention_backward": (with_gradients(attend), *QUERIES),
    "gates_apart": (recur, sample(5, 2, 4)),
}


class TestKernels(TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(mock.patch.object(winograd, "MIN_PRODUCTS", 1))

    def tearDown(self):
        forget_programs()
        super().tearDown()

    def test_every_kernel_has_a_case(self, device):
        others = CpuBackend.patterns.names() | {"medium_precision", "narrowed_product"}
        self.assertEqual(set(CASES), CpuBackend.switches() - others)

    @parametrize("name", CASES)
    def test_against_the_portable_rule(self, device, name):
        def run(disabled):
            forget_programs()
            with mock.patch.object(modes, "disabled", disabled), torch.xlite.explain() as report:
                results = put(function(*put(inputs, device)), "cpu")
                return results, "".join(report.stablehlo(r.program) for r in report.records)

        function, *inputs = CASES[name]
        (ours, chosen), (portable, _) = run(set()), run({"all"})
        self.assertEqual(ours, portable)
        self.assertTrue(chosen != run({name})[1], "The kernel was not chosen")

    @parametrize("mask", [None, (128, 128), (4, 1, 1, 128), (1, 4, 128, 128), (1, 1, 128, 128)])
    def test_short_attention_in_pieces(self, device, mask):
        def run(disabled):
            forget_programs()
            with mock.patch.object(modes, "disabled", disabled):
                return put(with_gradients(function)(*put(inputs, device)), "cpu")

        bias = mask and sample(*mask).to(device)
        function = functools.partial(
            F.scaled_dot_product_attention, attn_mask=bias, enable_gqa=True
        )
        inputs = [sample(4, heads, 128, 8, seed=seed) for seed, heads in enumerate((4, 2, 2))]
        ours = run(set())
        self.assertEqual(len(torch.xlite.metrics().library_calls), 2)
        self.assertEqual(ours, run({"all"}))

    def test_winograd_keeps_infinities_and_is_as_exact_as_the_cpu(self, device):
        x, weight = sample(*WIDE[0].shape), sample(*WIDE[1].shape, seed=1)
        convolve = functools.partial(F.conv2d, padding=1)
        exact, ours = convolve(x.double(), weight.double()), convolve(*put((x, weight), device))
        self.assertLess((ours.cpu() - exact).std(), 1.5 * (convolve(x, weight) - exact).std())
        self.assertFalse(torch.xlite.metrics().library_calls)
        x, weight = WIDE[0].clone(), WIDE[1].abs() + 1
        x[0, 0, 5, 5], x[1, 1, 0, 9] = torch.inf, torch.nan
        self.assertMatchesCpu(convolve, device, x, weight)

    @parametrize("slow_halves", [(), (torch.bfloat16,)])
    def test_medium_precision_follows_the_flag_at_the_call(self, device, slow_halves):
        a, b = sample(64, 70), sample(70, 80, seed=1)
        exact, narrow = a @ b, a.bfloat16().float() @ b.bfloat16().float()
        a, b = put((a, b), device)
        forget_programs()
        with mock.patch.object(host_products, "slow_halves", lambda: slow_halves):
            before = a @ b
            torch.set_float32_matmul_precision("medium")
            try:
                during = a @ b
            finally:
                torch.set_float32_matmul_precision("highest")
            results = put((before, during, a @ b), "cpu")
        self.assertEqual(results, (exact, exact if slow_halves else narrow, exact))

    @parametrize("slow_halves", [(), (torch.bfloat16,)])
    def test_bfloat16_products_are_widened_where_they_are_slow(self, device, slow_halves):
        a, b = (whole(64, 70, seed=seed).bfloat16() for seed in range(2))
        forget_programs()
        slow = mock.patch.object(host_products, "slow_halves", lambda: slow_halves)
        with slow, torch.xlite.explain() as report:
            self.assertMatchesCpu(F.linear, device, a, b, rtol=0, atol=0)
            (line,) = (x for x in report.stablehlo(0).splitlines() if "dot_general" in x)
        self.assertEqual("bf16" in line, not slow_halves)

    def test_library_calls_are_counted(self, device):
        x = ROWS.to(device)
        for _ in range(2):
            x.roll(1, 1).cpu()
        x[0].roll(1, 0).cpu()
        self.assertEqual(torch.xlite.metrics().library_calls, {"aten.roll.default": 2})


def test_the_portable_backend_has_no_kernel_and_no_uncompiled_tier():
    script = """
        import torch, torch_xlite
        for size in range(40_000, 40_005):
            assert torch.arange(size, device="xlite").roll(1, 0)[0].item() == size - 1
        metrics = torch.xlite.metrics()
        print(metrics.compiles, metrics.interpreted, len(metrics.library_calls))
    """
    assert run_script(script, XLITE_BACKEND="portable").split() == ["5", "0", "0"]


instantiate(TestKernels, globals())
