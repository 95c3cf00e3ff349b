"""Long sums, constant data, extreme scales, and functions that must stay within their range."""

import support
import torch
import torch.nn.functional as F
from support import sample
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize
from torch.utils import _pytree as pytree

NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[2:]),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "group": lambda x: F.group_norm(x, 2),
    "instance": F.instance_norm,
}


def tenths(*shape):
    return torch.full(shape, 0.1)


def with_gradient(function):
    def run(x, grad):
        y = function(x.requires_grad_())
        return y.detach(), *torch.autograd.grad(y, x, grad)

    return run


class AccuracyCase(support.TestCase):
    def assertNearDouble(self, function, device, *args, rtol, atol=0):
        """The function gives on the device what it gives on the CPU in double precision."""
        wide = [x.to(torch.promote_types(x.dtype, torch.float64)) for x in args]
        actual = pytree.tree_leaves(support.put(function(*support.put(args, device)), "cpu"))
        expected = pytree.tree_leaves(function(*wide))
        self.assertEqual(actual, expected, rtol=rtol, atol=atol, exact_dtype=False)


class TestSums(AccuracyCase):
    @dtypes(torch.half, torch.float)
    def test_saturated_attention_gives_its_queries_no_gradient(self, device, dtype):
        q = 60 * F.normalize(sample(1, 1, 9, 4), dim=-1)
        q, v, grad = (x.to(device, dtype) for x in (q, sample(1, 1, 9, 4, seed=1), q.flip(2) / 7))
        attend = with_gradient(lambda x: F.scaled_dot_product_attention(x, q.detach(), v))
        self.assertEqual(attend(q, grad)[1].abs().max().item(), 0, rtol=0, atol=0)

    def test_attention_with_large_scores_loses_no_gradient_of_its_values(self, device):
        q, k, v = (30 * sample(1, 1, 9, 4, seed=seed).to(device) for seed in range(3))
        attend = with_gradient(lambda x: F.scaled_dot_product_attention(q, k[:, :, :1] + k / 99, x))
        self.assertEqual(attend(v, torch.ones_like(v))[1].sum().item(), 36, rtol=2e-7, atol=0)

    def test_a_short_row_is_summed_as_exactly_as_a_long_one(self, device):
        support.needs_cpu_backend()
        self.assertNearDouble(lambda x: x.sum(1), device, sample(500, 30).abs(), rtol=6e-8)

    def test_tiny_products_have_the_bits_of_the_cpu(self, device):
        a, b = sample(100, 3, 3), sample(100, 3, 2, seed=1)
        self.assertMatchesCpu(torch.bmm, device, a, b, rtol=0, atol=0)

    def test_the_tail_of_gelu_in_double_precision(self, device):
        x = torch.linspace(-9, -5, 1000, dtype=torch.float64)
        self.assertNearDouble(
            lambda x: F.gelu(x, approximate="tanh"), device, x, rtol=0, atol=1e-15
        )

    def test_a_sum_of_equal_terms_that_are_picked_one_by_one(self, device):
        def means(x):
            index = torch.arange(len(x), device=x.device) % 6
            return F.cross_entropy(x, index), x[index].mean(), F.pad(x, (0, 1), value=0.1).mean()

        self.assertNearDouble(means, device, tenths(43690, 6), rtol=3e-7)

    def test_sums_of_equal_terms(self, device):
        def totals(x):
            return x.sum(), x.sum(1), x.t().mean(0), x.view(-1, 4).sum(0), x.norm(1)

        self.assertNearDouble(totals, device, tenths(50, 4000), rtol=5e-7)

    @parametrize("length", [4000, 300_007])
    def test_products_of_two_vectors(self, device, length):
        def products(x):
            z = torch.complex(x[0], x[1])
            return x[0] @ x[1], x[:1] @ x[1:].t(), torch.einsum("ij,ij->i", x, x), z.vdot(z).real

        self.assertNearDouble(products, device, tenths(2, length), rtol=2e-6)

    def test_long_products_of_a_matrix_and_a_vector(self, device):
        def products(wide, tall):
            x = wide[0]
            return (
                wide @ x,
                x @ tall,
                tall.t() @ x,
                x @ wide.t(),
                wide[:, None] @ tall.expand(3, -1, -1),
            )

        wide = tenths(3, 100_003) * torch.arange(1, 4)[:, None]
        self.assertNearDouble(products, device, wide, wide.t().contiguous()[:, :2], rtol=2e-6)

    def test_a_dot_product_passes_the_integers_of_float32(self, device):
        for dtype in (torch.float32, torch.bfloat16):
            ones = torch.ones(5 << 22, dtype=dtype, device=device)
            self.assertEqual((ones @ ones).item(), 5 << 22, rtol=0, atol=0)

    def test_the_mean_of_large_losses(self, device):
        def loss(x):
            return F.multi_margin_loss(x, x.new_zeros(len(x), dtype=torch.int64))

        x = torch.tensor([0, 1e36]).repeat(2000, 1)
        self.assertNearDouble(loss, device, x, rtol=2e-7)


class TestMoments(AccuracyCase):
    @dtypes(torch.float32, torch.float64, torch.complex64)
    def test_constant_data_has_no_variance(self, device, dtype):
        row = sample(50, dtype=dtype) * 1000
        table = row.repeat(1000, 1).to(device)
        found = *torch.var_mean(table, 0), table.t().std(1), table[:, 7].var()
        zeros = torch.zeros_like(row.real)
        self.assertEqual(found, (zeros, row, zeros, zeros[0]), rtol=0, atol=0)

    def test_deviations_of_huge_and_tiny_data(self, device):
        x = (sample(4, 3000) + 2) * torch.tensor([[1e-25], [1e17], [1e25], [1e36]])
        self.assertNearDouble(lambda x: (torch.std_mean(x, 1), x[1].var()), device, x, rtol=2e-7)

    @parametrize("name", NORMS)
    def test_constant_data_is_normalized_to_zero(self, device, name):
        x, grad = torch.full((3, 4, 25, 21), 12345.678), sample(3, 4, 25, 21)
        run = with_gradient(NORMS[name])
        y, gradient = run(x.to(device), grad.to(device))
        self.assertEqual(y, torch.zeros_like(x), rtol=0, atol=0)
        self.assertEqual(gradient, run(x.double(), grad.double())[1].float(), rtol=1e-5, atol=1e-4)

    @parametrize("name", NORMS)
    def test_an_outlier_in_the_first_place_costs_the_others_no_precision(self, device, name):
        x = sample(2, 4, 100, 101).abs() + 1
        x[..., 0, 0] = 1e6
        self.assertNearDouble(NORMS[name], device, x, rtol=5e-6)

    def test_an_infinite_batch_has_an_infinite_running_mean(self, device):
        def run(x, mean, variance):
            return F.batch_norm(x, mean, variance, training=True), mean

        self.assertMatchesCpu(run, device, torch.full((4, 2, 3), torch.inf), *torch.ones(2, 2))


class TestScans(AccuracyCase):
    @dtypes(torch.float32, torch.float64)
    def test_running_results_have_the_bits_of_the_cpu(self, device, dtype):
        def scans(p):
            return p.cumsum(1), p.t().cumsum(0), (1 - p).cumprod(1), p.flatten().cumsum(0)

        p = (sample(8, 1000, dtype=dtype) * 5).softmax(1)
        self.assertMatchesCpu(scans, device, p, rtol=0, atol=0)

    def test_a_running_product_passes_through_the_limits_of_float32(self, device):
        x = torch.tensor([[1e30, 1e30, 1e-30, 1e-30], [0, 1, 1e30, 1e30]])
        self.assertMatchesCpu(lambda x: x.cumprod(1), device, x, rtol=0, atol=0)

    @parametrize("length", [1000, 5000])
    @dtypes(torch.float32, torch.float64)
    def test_a_running_sum_of_logarithms_never_falls(self, device, dtype, length):
        x = sample(8, length, dtype=dtype) * 8 + 40
        self.assertGreaterEqual(x.to(device).logcumsumexp(1).diff().min().item(), 0)
        self.assertNearDouble(lambda x: x.logcumsumexp(1), device, x, rtol=2e-7)


class TestRanges(AccuracyCase):
    def test_distribution_functions_rise_from_their_lower_limit_to_one(self, device):
        x = torch.linspace(-20, 20, 40_001).to(device)
        lower = {torch.erf: -1, torch.tanh: -1, torch.special.ndtr: 0, torch.sigmoid: 0}
        for y, low in [(function(x), low) for function, low in lower.items()]:
            self.assertTrue(low <= y.min().item() and y.max().item() <= 1)
            self.assertGreaterEqual(y.diff().min().item(), 0)

    def test_gelu_of_a_negative_number_is_not_positive(self, device):
        x = torch.cat([torch.linspace(-10, 0, 100_001), -torch.logspace(1, 12, 100)]).to(device)
        for approximate in ("none", "tanh"):
            self.assertLessEqual(F.gelu(x, approximate=approximate).max().item(), 0)

    def test_logarithms_near_one_in_double_precision(self, device):
        x = torch.linspace(-0.9, 0.9, 2000, dtype=torch.float64)
        self.assertNearDouble(lambda x: (x.log1p(), x.atanh()), device, x, rtol=2e-15)


for case in (TestSums, TestMoments, TestScans, TestRanges):
    support.instantiate(case, globals())
del case
