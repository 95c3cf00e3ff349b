"""Ties, signed zeros and complex infinities come out the same compiled and op by op."""

import itertools
from math import inf, nan

import support
import torch
from support import op_by_op, put
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize
from torch.utils import _pytree as pytree


def tied(rows, length, dtype):
    """Few values, with both zeros among them, and NaNs in the last two rows."""
    choices = torch.randint(5, (rows, length), generator=torch.Generator().manual_seed(0))
    x = torch.tensor([0.0, -0.0, 1, -1, 2])[choices]
    if dtype.is_floating_point:
        x[-2, 3], x[-2, 20], x[-1, 2:] = nan, -nan, nan
    return x.to(dtype)


def in_parts(tree):
    """The real parts of all results with their signs, since comparisons take -0 for 0."""
    leaves = pytree.tree_leaves(put(tree, "cpu"))
    parts = [torch.view_as_real(x) if x.is_complex() else x for x in leaves]
    return [(x, x.signbit() & ~x.isnan()) for x in parts]


def complex_pairs(dtype, parts):
    z = torch.tensor(list(itertools.starmap(complex, itertools.product(parts, parts))), dtype=dtype)
    return z.repeat_interleave(len(z)), z.repeat(len(z))


class TestTierAgreement(support.TestCase):
    strict = False  # strict() turns one of the tiers off.

    def assertTiersGive(self, expected, function, device, *args, rtol=0):
        """Both tiers give these results, or where those are None, the same ones."""
        with torch.xlite.strict():
            compiled = in_parts(function(*put(args, device)))
        with op_by_op():
            interpreted = in_parts(function(*put(args, device)))
        self.assertEqual(torch.xlite.metrics().fallbacks, {})
        self.assertEqual(interpreted, compiled, rtol=rtol, atol=0)
        if expected is not None:
            self.assertEqual(compiled, in_parts(expected), rtol=rtol, atol=0)

    @parametrize("length", [50, 9000])
    @dtypes(torch.float32, torch.bfloat16, torch.float64, torch.int64)
    def test_the_earlier_of_equal_elements_comes_first(self, device, dtype, length):
        def select(x):
            out = x.new_empty(0), x.new_empty(0, dtype=torch.int64)
            largest = x.topk(20), x.topk(20, sorted=False), torch.topk(x, 20, out=out)
            return largest, x.t().topk(20, 0, largest=False), x.sort()

        x = tied(4, length, dtype)
        x[0, :-12] = 0  # So the choice ends among the ties of a second value.
        rising, falling = (x.sort(stable=True, descending=flag) for flag in (False, True))
        expected = [[y[:, :20] for y in falling]] * 3, [y[:, :20].t() for y in rising], rising
        self.assertTiersGive(expected, select, device, x)

    @parametrize("length", [50, 9000])
    def test_selection_by_rank(self, device, length):
        x = tied(4, length, torch.float32)
        value = x.kthvalue(length // 2, keepdim=True).values
        first = torch.isclose(x, value, equal_nan=True).int().argmax(1)
        expected = x[range(4), first], first
        self.assertTiersGive(expected, lambda x: x.kthvalue(length // 2), device, x)

        def select(x):
            return x.mode(1), x.median(1), x.nanmedian(1), x[0].median(), x[2].nanmedian()

        self.assertTiersGive(None, select, device, x)

    def test_an_extreme_with_a_place_is_the_element_in_that_place(self, device):
        def extremes(low, high):
            return low.max(1), high.min(0, keepdim=True), low.cummax(1), high.cummin(1)

        x = tied(8, 50, torch.float32)
        args = x.clamp(max=0), x.relu()
        self.assertTiersGive(extremes(*args), extremes, device, *args)

    def test_an_extreme_alone_ranks_zero_above_minus_zero(self, device):
        def extremes(x):
            return x.amax(1), x.amin(1), x.aminmax(dim=1), x[1].max(), x[2].min()

        x = torch.zeros(4, 37)
        x[1, :-1] = x[2, 5] = x[3] = -0.0
        high, low = torch.tensor([[0.0, 0.0, 0.0, -0.0], [0.0, -0.0, -0.0, -0.0]])
        self.assertTiersGive((high, low, low, high, high[1], low[2]), extremes, device, x)

    def test_a_choice_between_equal_operands_gives_the_first(self, device):
        def choose(x, y):
            functions = torch.maximum, torch.minimum, torch.fmax, torch.fmin, torch.clamp_min
            return [f(x, y) for f in functions], x.clamp(y, y), x.clone().clamp_max_(y)

        x, y = tied(4, 203, torch.float32)[:2] * 0
        self.assertTiersGive([x] * 7, choose, device, x, y)

    @dtypes(torch.complex64, torch.complex128)
    def test_complex_arithmetic_has_the_infinities_of_the_cpu(self, device, dtype):
        def compute(z, w):
            sums = z + w, z - w, z.add(w, alpha=2), 1 - z, z.clone().sub_(w)
            return sums, z * w, z / w, z / 2, [z**p for p in (2, 3, 0.5, -0.5, -1, -2)]

        args = complex_pairs(dtype, [0.0, -0.0, 1, -2, inf, -inf, nan])  # Their products are exact.
        self.assertTiersGive(compute(*args), compute, device, *args, rtol=1e-6)

    def test_complex_powers_have_the_infinities_of_the_cpu(self, device):
        args = complex_pairs(torch.complex128, [0.0, 0.3, -2.7, inf, -inf, nan])
        self.assertTiersGive(torch.pow(*args), torch.pow, device, *args, rtol=1e-12)

    def test_a_complex_result_does_not_depend_on_the_place_of_its_operands(self, device):
        def compute(z, w):
            return z * w, z.clone().mul_(w), z.square(), z**3, -z, z * z.conj()

        z, w = complex_pairs(torch.complex64, [0.0, -0.0, 1, -2.5, 1e30, inf, -inf, nan])
        spaced = torch.stack([z, w], 1)  # ATen does not vectorize over gaps.
        self.assertTiersGive(compute(z, w)[:1], lambda x: compute(*x.t())[:1], device, spaced)
        self.assertTiersGive(None, lambda x: compute(*x.t()), device, spaced)
        self.assertTiersGive(None, compute, device, z, w)


support.instantiate(TestTierAgreement, globals())
