"""Each distribution against SciPy's. The seeds are fixed, so a test that passes always does."""

import math

import numpy as np
import support
import torch
import torch.nn.functional as F
from scipy import special, stats
from torch import distributions, nn
from torch.testing._internal.common_device_type import dtypes

N = 50_001
UNLIKELY = 1e-4
NAN, INF = math.nan, math.inf


def host(tensor):
    return tensor.detach().cpu().double().numpy()


def rows(values, device, dtype=torch.float32):
    """A row of N copies for each value."""
    return torch.tensor(values, dtype=dtype)[:, None].repeat(1, N).to(device)


class Statistical(support.TestCase):
    def setUp(self):
        super().setUp()
        torch.manual_seed(0)

    def assertFollows(self, sample, law):
        """Kolmogorov-Smirnov for a density, and chi-square on up to 50 bins for counts."""
        sample = host(sample).ravel()
        if hasattr(law, "pdf"):
            result = stats.kstest(sample, law.cdf)
        else:
            self.assertTrue((law.pmf(sample) > 0).all())
            edges = np.unique(law.ppf(np.linspace(0.001, 0.999, 50)))
            edges = edges[law.cdf(edges) < 1]
            seen = np.bincount(np.searchsorted(edges, sample), minlength=len(edges) + 1)
            result = stats.chisquare(seen, np.diff([0, *law.cdf(edges), 1]) * sample.size)
        self.assertGreater(result.pvalue, UNLIKELY, f"{law.dist.name}{law.args}")

    def assertUnrelated(self, first, second):
        cells = [stats.rankdata(host(x)) * 8 // (x.numel() + 1) for x in (first, second)]
        table = stats.contingency.crosstab(*cells).count
        self.assertGreater(stats.chi2_contingency(table).pvalue, UNLIKELY)


class TestContinuous(Statistical):
    @dtypes(torch.float32, torch.float64)
    def test_fills(self, device, dtype):
        def empty():
            return torch.empty(N, device=device, dtype=dtype)

        for sample, law in [
            (torch.rand(N, device=device, dtype=dtype), stats.uniform()),
            (empty().uniform_(-3, 5), stats.uniform(-3, 8)),
            (torch.randn(N, device=device, dtype=dtype), stats.norm()),
            (empty().normal_(2, 0.5), stats.norm(2, 0.5)),
            (empty().exponential_(4), stats.expon(0, 0.25)),
            (empty().cauchy_(1, 3), stats.cauchy(1, 3)),
            (empty().log_normal_(1, 0.5), stats.lognorm(0.5, 0, math.e)),
        ]:
            self.assertEqual(sample.dtype, dtype)
            self.assertFollows(sample, law)

    def test_float64_has_more_bits_than_a_word(self, device):
        low_bits = host(torch.rand(N, device=device, dtype=torch.float64)) * 2**45 % 1 * 256
        self.assertFollows(torch.from_numpy(low_bits), stats.randint(0, 256))

    def test_normal_tails(self, device):
        z = host(torch.randn(4_000_000, device=device))
        for limit in (3, 4, 4.5):
            for beyond in (z > limit, z < -limit):
                result = stats.binomtest(int(beyond.sum()), z.size, stats.norm.sf(limit))
                self.assertGreater(result.pvalue, UNLIKELY)

    def test_normal_with_tensor_parameters(self, device):
        mean, std = torch.tensor([[-1.0], [4.0]], device=device), rows([2.0, 0.5], device)
        for sample, means, stds in [
            (torch.normal(mean, std), (-1, 4), (2, 0.5)),
            (torch.normal(3.0, std), (3, 3), (2, 0.5)),
            (torch.normal(std, 3.0, out=torch.empty_like(std)), (2, 0.5), (3, 3)),
        ]:
            for row, *parameters in zip(sample.cpu(), means, stds, strict=True):
                self.assertFollows(row, stats.norm(*parameters))

    @dtypes(torch.complex64, torch.complex128)
    def test_complex_parts_are_independent(self, device, dtype):
        mean = torch.full((N,), 5, device=device, dtype=dtype)
        deviation = math.sqrt(0.5)
        for z, real, imag in [
            (torch.rand_like(mean), stats.uniform(), stats.uniform()),
            (torch.randn_like(mean), stats.norm(0, deviation), stats.norm(0, deviation)),
            (torch.normal(mean, 2), stats.norm(5, 2 * deviation), stats.norm(0, 2 * deviation)),
        ]:
            z = z.cpu()
            self.assertFollows(z.real, real)
            self.assertFollows(z.imag, imag)
            self.assertUnrelated(z.real, z.imag)

    def test_neighbours_calls_and_seeds_are_independent(self, device):
        first, second = torch.rand(N, device=device), torch.rand(N, device=device)
        torch.manual_seed(1)
        reseeded, first = torch.rand(N, device=device), first.cpu()
        for pair in [(first[1:], first[:-1]), (first, second), (first, reseeded)]:
            self.assertUnrelated(*pair)

    @dtypes(torch.float16, torch.bfloat16, torch.float32)
    def test_uniform_never_reaches_the_open_end(self, device, dtype):
        narrow = 1 + 4 * torch.finfo(dtype).eps
        for low, high in [(0, 1), (-2, -1), (1, narrow)]:
            sample = host(torch.empty(N, device=device, dtype=dtype).uniform_(low, high))
            self.assertGreaterEqual(sample.min(), low)
            self.assertLess(sample.max(), high)
            self.assertEqual(sample.mean(), (low + high) / 2, atol=0.01, rtol=0)
        self.assertEqual(torch.empty(N, device=device, dtype=dtype).uniform_(3, 3).cpu().std(), 0)

    def test_complex_half_never_reaches_the_open_end(self, device):
        parts = host(torch.view_as_real(torch.rand(N, device=device, dtype=torch.complex32)))
        self.assertEqual(parts.max(), 1 - 2**-11, atol=0, rtol=0)

    def test_gamma(self, device):
        shapes = [0.1, 0.9, 1.0, 2.5, 300.0, 1e7]
        for row, shape in zip(torch._standard_gamma(rows(shapes, device)).cpu(), shapes):
            self.assertFollows(row, stats.gamma(shape))
        extremes = torch._standard_gamma(rows([0, 1e-20, INF] * 2, device)).cpu()
        tiny = torch.finfo(torch.float32).tiny
        self.assertEqual(extremes, rows([tiny, tiny, INF] * 2, "cpu"), atol=0, rtol=0)

    def test_dirichlet(self, device):
        alphas = [0.5, 2.0, 7.0]
        sample = torch._sample_dirichlet(rows(alphas, device).t()).cpu()
        self.assertEqual(sample.sum(1), torch.ones(N))
        for column, alpha in zip(sample.t(), alphas):
            self.assertFollows(column, stats.beta(alpha, sum(alphas) - alpha))

        corners = torch._sample_dirichlet(rows([1e-7] * 3, device).t()).cpu()
        self.assertTrue(((corners > 0) & (corners < 1)).all())
        self.assertEqual(corners.amax(1).mean(), 1, atol=1e-3, rtol=0)
        self.assertFollows(corners.argmax(1), stats.randint(0, 3))

    def test_gamma_gradient_holds_the_quantile(self, device):
        alpha, q = np.meshgrid([0.1, 1, 3.5, 200], [0.001, 0.3, 0.9, 0.9999])
        x, above, below = (special.gammaincinv(alpha * s, q) for s in (1, 1 + 1e-6, 1 - 1e-6))
        actual = torch._standard_gamma_grad(*(torch.tensor(a, device=device) for a in (alpha, x)))
        self.assertEqual(host(actual), (above - below) / (2e-6 * alpha), atol=0, rtol=1e-5)

    def test_beta_gradient_holds_the_quantile(self, device):
        a, b, q = np.meshgrid([0.3, 1, 2, 45.5, 3000], [0.7, 1, 3, 900], [0.001, 0.3, 0.6, 0.99])
        x, above, below = (special.betaincinv(a * s, b, q) for s in (1, 1 + 1e-5, 1 - 1e-5))
        actual = torch._dirichlet_grad(*(torch.tensor(v, device=device) for v in (x, a, a + b)))
        self.assertEqual(host(actual) * (1 - x), (above - below) / (2e-5 * a), atol=0, rtol=1e-4)


class TestDiscrete(Statistical):
    def test_randint(self, device):
        for sample, low, high in [
            (torch.randint(7, (N,), device=device), 0, 7),
            (torch.randint(-5, 1000, (N,), device=device, dtype=torch.int16), -5, 1000),
            (torch.randint(-3, 4, (N,), device=device, dtype=torch.bfloat16), -3, 4),
            (torch.empty(N, device=device, dtype=torch.bool).random_(), 0, 2),
            (torch.empty(N, device=device, dtype=torch.uint8).random_(), 0, 256),
            (torch.empty(N, device=device, dtype=torch.int8).random_(-100, None), -100, 128),
            (torch.empty(N, device=device, dtype=torch.float16).random_(), 0, 2049),
        ]:
            self.assertFollows(sample, stats.randint(low, high))
            self.assertEqual((host(sample).min(), host(sample).max()), (low, high - 1))

    def test_wide_ranges_have_no_bias(self, device):
        """At three quarters of a power of two, a modulo or a short product favours some values."""
        for low, high in [(0, 3 << 30), (-(2**63), 2**62), (-(2**63), None), (0, None)]:
            sample = torch.empty(N, device=device, dtype=torch.int64).random_(low, high).cpu()
            self.assertFollows(sample, stats.uniform(float(low), float((high or 2**63) - low)))
            self.assertFollows(sample % 48, stats.randint(0, 48))

    def test_rounding_keeps_integers_in_range(self, device):
        low, high = 2**24 + 1, 2**24 + 12
        with self.assertWarnsRegex(UserWarning, "out of bounds"):
            sample = torch.empty(N, device=device).random_(low, high)
        self.assertEqual((host(sample).min(), host(sample).max()), (low + 1, high - 2))

    def test_bernoulli(self, device):
        chances = [0.01, 0.5, 0.9]
        for sample in [
            torch.bernoulli(rows(chances, device)),
            rows(chances, device).bernoulli_(torch.tensor(chances, device=device)[:, None]),
            [torch.empty(N, device=device, dtype=torch.bool).bernoulli_(p) for p in chances],
        ]:
            for row, p in zip(sample, chances):
                self.assertFollows(row, stats.bernoulli(p))
        self.assertEqual(torch.bernoulli(rows([0, 1, 0], device)), rows([0, 1, 0], "cpu"))

    @dtypes(torch.float32, torch.int64)
    def test_geometric(self, device, dtype):
        for p in (0.9, 0.2, 1e-5):
            sample = torch.empty(N, device=device, dtype=dtype).geometric_(p)
            self.assertFollows(sample, stats.geom(p))

    def test_poisson(self, device):
        rates = [0.05, 1.0, 9.9, 10.0, 37.5, 1e6]
        *samples, zeros = torch.poisson(rows([*rates, 0], device)).cpu()
        for row, rate in zip(samples, rates):
            self.assertFollows(row, stats.poisson(rate))
        self.assertEqual(zeros, torch.zeros(N))

    def test_binomial(self, device):
        cases = [(1, 0.3), (19, 0.5), (20, 0.5), (100, 0.97), (1000, 0.75), (10**6, 2e-6)]
        certain = [(0, 0.5), (7, 0), (7, 1)]
        sample = torch.binomial(*(rows(x, device) for x in zip(*cases, *certain))).cpu()
        for row, case in zip(sample, cases):
            self.assertFollows(row, stats.binom(*case))
        self.assertEqual(sample[len(cases) :], rows([0, 0, 7], "cpu"))

    @dtypes(torch.float32, torch.bfloat16)
    def test_multinomial(self, device, dtype):
        weights = torch.tensor([0, 4, 1, 0, 2, 3, 0], dtype=dtype)
        law = stats.rv_discrete(values=(range(7), host(weights) / 10))()
        many = weights.repeat(N, 1).to(device)
        self.assertFollows(torch.multinomial(weights.to(device), N, replacement=True), law)
        self.assertFollows(torch.multinomial(many, 3, replacement=True), law)
        self.assertFollows(torch.multinomial(many, 1), law)

        p = host(weights) / 10
        pairs = np.outer(p / (1 - p), p) * (1 - np.eye(7))
        first, second, *rest = torch.multinomial(many, 4).cpu().t()
        law_of_pairs = stats.rv_discrete(values=(range(49), pairs.ravel()))()
        self.assertFollows(7 * first + second, law_of_pairs)
        self.assertEqual(first + second + sum(rest), torch.full((N,), 1 + 2 + 4 + 5))

    def test_multinomial_with_weights_whose_sum_overflows(self, device):
        weights = torch.tensor([1e308] * 3, dtype=torch.float64).to(device)
        self.assertFollows(torch.multinomial(weights, N, replacement=True), stats.randint(0, 3))


class TestLayers(Statistical):
    @dtypes(torch.float32, torch.bfloat16)
    def test_dropout_scales_what_it_keeps(self, device, dtype):
        x = torch.ones(N, device=device, dtype=dtype, requires_grad=True)
        for p in (0.1, 0.75):
            y = F.dropout(x, p)
            self.assertEqual(torch.autograd.grad(y, x, torch.ones_like(y))[0], y)
            self.assertEqual(y.cpu().unique(), torch.tensor([0, 1 / (1 - p)], dtype=dtype))
            self.assertFollows(y.cpu() != 0, stats.bernoulli(1 - p))

    def test_dropout_with_a_certain_outcome(self, device):
        x = torch.tensor([[1, -2, NAN], [INF, 0, 3]]).t()
        for p, train in [(0, True), (1, None), (0.5, False)]:
            self.assertMatchesCpu(torch.native_dropout, device, x, p, train, exact_stride=True)
        self.assertMatchesCpu(torch.native_dropout, device, torch.ones(0, 2), 0.5, True)

    def test_channel_dropouts_drop_whole_channels(self, device):
        for dims, dropout in enumerate([F.dropout1d, F.dropout2d, F.dropout3d], start=1):
            y = dropout(torch.ones(50, 100, *[2] * dims, device=device), 0.25).cpu().flatten(2)
            self.assertEqual(y.amin(2), y.amax(2))
            self.assertFollows(y[..., 0] != 0, stats.bernoulli(0.75))

    def test_alpha_dropouts_keep_mean_and_variance(self, device):
        x = support.sample(200, 250, 2).to(device)
        for dropout in (F.alpha_dropout, F.feature_alpha_dropout):
            y = dropout(x, 0.2, training=True).cpu()
            self.assertEqual((y.mean().item(), y.std().item()), (0, 1), atol=0.02, rtol=0)
            self.assertEqual((y == y.flatten().mode()[0]).float().mean(), 0.2, atol=0.01, rtol=0)

    def test_rrelu(self, device):
        x = rows([-2.0, 3.0], device).requires_grad_()
        for inplace in (False, True):
            y = F.rrelu(x.clone(), 0.1, 0.4, training=True, inplace=inplace)
            slopes = torch.autograd.grad(y, x, torch.ones_like(y))[0].cpu()
            self.assertEqual(y, x.cpu() * slopes)
            self.assertFollows(slopes[0], stats.uniform(0.1, 0.3))
            self.assertEqual(slopes[1], torch.ones(N))

        state = torch.xlite.get_rng_state()
        self.assertMatchesCpu(F.rrelu, device, support.sample(9))
        self.assertMatchesCpu(F.rrelu_, device, support.sample(9))
        self.assertEqual(torch.xlite.get_rng_state(), state)

    def test_initializers(self, device):
        for initialize, law in [
            (nn.init.xavier_uniform_, stats.uniform(-0.1, 0.2)),
            (nn.init.kaiming_normal_, stats.norm(0, 0.1)),
            (nn.init.trunc_normal_, stats.truncnorm(-2, 2)),
        ]:
            self.assertFollows(initialize(torch.empty(400, 200, device=device)), law)
        sparse = nn.init.sparse_(torch.empty(10, 3, device=device), 0.5)
        self.assertEqual((sparse.cpu() == 0).sum(0), torch.full((3,), 5))

    def test_torch_distributions(self, device):
        two, three = torch.tensor(2.0, device=device), torch.tensor(3.0, device=device)
        for ours, law in [
            (distributions.Normal(two, three), stats.norm(2, 3)),
            (distributions.Laplace(two, three), stats.laplace(2, 3)),
            (distributions.StudentT(three), stats.t(3)),
            (distributions.Categorical(torch.ones(6, device=device)), stats.randint(0, 6)),
        ]:
            self.assertFollows(ours.sample((N,)), law)

    def test_rsample_gives_the_gradient_of_the_mean(self, device):
        a, b = (torch.tensor(x, device=device, requires_grad=True) for x in (2.0, 3.0))
        for family in (distributions.Gamma, distributions.Beta):
            actual = torch.autograd.grad(family(a, b).rsample((N,)).mean(), (a, b))
            expected = torch.autograd.grad(family(a, b).mean, (a, b))
            self.assertEqual(actual, expected, atol=0, rtol=0.02)


class TestBadParameters(support.TestCase):
    def test_numbers_raise_at_the_call_as_on_the_cpu(self, device):
        for name, good, bad in [
            ("uniform_", (2, 3), (3, 2)),
            ("uniform_", (2, 3), (-3e38, 3e38)),
            ("normal_", (0, 1), (0, -1)),
            ("normal_", (0, 1), (0, NAN)),
            ("log_normal_", (0, 1), (0, 0)),
            ("cauchy_", (0, 1), (0, 0)),
            ("exponential_", (1,), (0,)),
            ("geometric_", (0.5,), (1,)),
            ("bernoulli_", (0.5,), (1.5,)),
            ("bernoulli_", (0.5,), (NAN,)),
            ("random_", (5, 6), (5, 5)),
            ("random_", (5,), (0,)),
        ]:
            with self.assertRaises(RuntimeError) as expected:
                getattr(torch.empty(3), name)(*bad)
            fill = getattr(torch.empty(3, device=device), name)
            fill(*good)
            state = torch.xlite.get_rng_state()
            with self.assertRaises(RuntimeError) as actual:
                fill(*bad)
            self.assertEqual(str(actual.exception), str(expected.exception))
            self.assertEqual(torch.xlite.get_rng_state(), state)

    def test_tensors_that_cannot_take_the_draw(self, device):
        x = torch.ones(5, device=device)
        integers = x.to(torch.int8)
        for call, message in [
            (lambda: x.expand(3, 5).normal_(), "more than one element"),
            (integers.uniform_, "not implemented for 'Char'"),
            (lambda: integers.random_(200), "out of bounds for signed char"),
            (lambda: torch.native_dropout(integers, 0.5, True), "can't be cast"),
            (lambda: torch.native_dropout(x, 1.5, True), r"to be in \[0, 1\]"),
            (lambda: torch.multinomial(x, 6), "without replacement"),
        ]:
            self.assertRaisesRegex(RuntimeError, message, call)

    def test_a_bad_deviation_raises_at_the_call(self, device):
        for value in (-1.0, NAN):
            std = torch.tensor([0.0, value]).to(device)
            for mean in (0, std.new_zeros(3, 2), std.new_zeros(0, 2)):
                self.assertRaisesRegex(RuntimeError, "std >= 0", torch.normal, mean, std)
                self.assertRaisesRegex(RuntimeError, "std >= 0", torch.normal, mean, std * 2)
        self.assertEqual(torch.normal(3, torch.zeros(2, device=device)).tolist(), [3, 3])

    def test_tensor_parameters_raise_when_read(self, device):
        for draw, message, refused in [
            (torch.bernoulli, "p_in >= 0", (-1, 2, NAN)),
            (torch.poisson, "Poisson rate", (-1, NAN)),
            (torch._standard_gamma, "concentration", (-1, NAN)),
            (lambda x: torch.binomial(torch.ones_like(x), x), "probability", (-1, 2, NAN)),
            (lambda x: torch.multinomial(x, 1), "probabilit", (-1, NAN, INF, 0)),
            (lambda x: torch.multinomial(x, 5, True), "invalid multinomial", (-1, NAN, INF, 0)),
        ]:
            for value in refused:
                with self.assertRaisesRegex(RuntimeError, message):
                    draw(torch.tensor([0.0, value]).to(device)).cpu()
            self.assertTrue(draw(torch.tensor([0.0, 1.0]).to(device)).cpu().isfinite().all())


for test_class in (TestContinuous, TestDiscrete, TestLayers, TestBadParameters):
    support.instantiate(test_class, globals())
del test_class
