"""An op's result is rounded once, and every reader sees that value, however XLA fuses."""

import jax
import torch
import torch.nn.functional as F
from support import TestCase, instantiate, sample
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize

EXACTLY = {"rtol": 0, "atol": 0}
FUNCTIONS = """acos acosh asin asinh atan atanh cos cosh deg2rad digamma erf erfc erfinv exp exp2
    expm1 lgamma log log10 log1p log2 logit reciprocal rsqrt sigmoid sin sinc sinh sqrt square tan
    tanh""".split()  # noqa: SIM905


class TestRounding(TestCase):
    @parametrize("size", [7, 40_001])
    @dtypes(torch.float32, torch.float64, torch.bfloat16)
    def test_chains_of_arithmetic_are_the_cpus_bit_for_bit(self, device, dtype, size):
        def run(a, b, c):
            return a * b + c, c - a * 0.7, a**2 - b**2, (a * b + b * c) / (c * a - 1), a * b - b * a

        inputs = [sample(size, seed=seed).to(dtype) for seed in range(3)]
        self.assertMatchesCpu(run, device, *inputs, **EXACTLY)

    def test_a_product_keeps_the_sign_of_its_zero(self, device):
        x = torch.tensor([0.0, -0.0, 1e-30, -1e-30])
        self.assertMatchesCpu(lambda x: ((x * 1e-30).signbit(), (x * -1).signbit()), device, x)

    @dtypes(torch.float32, torch.float64, torch.bfloat16, torch.float16)
    def test_adding_zeros_makes_a_negative_zero_positive(self, device, dtype):
        x = -torch.zeros(4, dtype=dtype)
        self.assertMatchesCpu(lambda x: (torch.zeros_like(x) + x).signbit(), device, x)

    def test_a_number_times_its_conjugate_is_real(self, device):
        z = sample(100, dtype=torch.complex64).to(device)
        self.assertFalse((z * z.conj()).imag.cpu().any())

    def test_a_point_is_at_distance_zero_from_itself(self, device):
        points = sample(200, 3).to(device) * 0.7
        distances = (points[:, None] - points[None]).norm(dim=-1)
        del points
        self.assertFalse(distances.diagonal().cpu().any())

    def test_nothing_lies_below_the_minimum(self, device):
        y = sample(500).to(device) * 1.7
        roots = (y - y.min()).sqrt()
        del y
        self.assertEqual(roots.min().item(), 0, **EXACTLY)

    def test_large_scaled_logits(self, device):
        def run(x):
            q = x.view(1, 4, 16, 100) * 1e4
            attended = F.scaled_dot_product_attention(q, q, q)
            return (x * 1e9).softmax(-1), (x * 1e9).logsumexp(-1), attended

        self.assertMatchesCpu(run, device, sample(64, 100))

    @dtypes(torch.float32, torch.float64)
    def test_a_function_equals_its_stored_value(self, device, dtype):
        functions = {name: getattr(torch, name) for name in FUNCTIONS}
        functions |= {"gelu": F.gelu, "silu": F.silu, "softplus": F.softplus, "mish": F.mish}
        functions |= {"prod": lambda x: x.view(-1, 2).prod(1), "pow": lambda x: x**1.7}
        functions |= {"modulus": lambda x: torch.complex(x, x + 1).abs()}
        x = torch.cat([sample(300, dtype=dtype) * scale for scale in (0.01, 1, 30)]).to(device)
        stored = {name: f(x) for name, f in functions.items()}
        torch.xlite.synchronize()
        gaps = {name: f(x) - stored[name] for name, f in functions.items()}
        self.assertEqual([name for name, gap in gaps.items() if gap.cpu().nan_to_num().any()], [])

    def test_products_in_loops_and_branches(self, device):
        def looped(a, b):
            def gap(x):
                return x + (a * a - b * b)

            zeros = a - a
            scanned, _ = jax.lax.scan(lambda x, _: (gap(x), None), zeros, length=2)
            _, repeated = jax.lax.while_loop(
                lambda s: s[0] < a[0] ** 2, lambda s: (s[0] + 1, gap(s[1])), (zeros[0], zeros)
            )
            return scanned, repeated, jax.lax.cond(a[0] > 0, gap, lambda x: -gap(x), zeros)

        results = torch.xlite.call_jax(looped, sample(50).to(device), sample(50).to(device))
        self.assertFalse(torch.stack(results).cpu().any())


instantiate(TestRounding, globals())
