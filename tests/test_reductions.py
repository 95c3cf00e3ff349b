"""Reductions, scans, sorting and selection."""

from math import inf, nan

import support
import torch
from support import sample
from torch.testing._internal.common_utils import parametrize

OVER_DIMS = ["sum", "nansum", "mean", "amax", "var", "std", "any", "count_nonzero", "logsumexp"]


class TestReductions(support.TestCase):
    @parametrize("name", OVER_DIMS)
    def test_negative_and_several_dims(self, device, name):
        def reduce(x):
            return [getattr(x, name)(dim) for dim in (-1, -3, (0, -1), (2, 1, 0))]

        self.assertMatchesCpu(reduce, device, sample(2, 3, 5).transpose(0, 1))

    def test_empty_list_of_dims(self, device):
        def reduce(x):
            return x.sum(()), x.amin(()), x.mean((), keepdim=True), x.any(()), x.all(())

        self.assertMatchesCpu(reduce, device, sample(2, 3).relu())

    def test_no_elements(self, device):
        def reduce(x):
            over_none = x.sum(1), x.prod(1), x.mean(1), x.var(1), x.all(1), x.norm(dim=1)
            return over_none, x.logsumexp(1), x.median(), x.amax(0), x.argmin(0), x.cumsum(1)

        self.assertMatchesCpu(reduce, device, torch.empty(2, 0))
        with self.assertRaisesRegex(IndexError, "non-zero size"):
            torch.empty(2, 0, device=device).amax(1)

    def test_product_over_no_elements(self, device):
        x = torch.empty(0, 64)
        self.assertMatchesCpu(lambda x: (x.t()[:8] @ x, x.t() @ x), device, x)

    def test_nan_wins_extremes_of_any_length(self, device):
        def extremes(x):
            return x.max(), x.min(), x.amax(1), x.amin(0), x.argmax(1), x.min(1), x.cummax(1)

        for length in (3, 5000):
            x = torch.ones(3, length)
            x[0, 1] = x[1, -1] = nan
            self.assertMatchesCpu(extremes, device, x)

    def test_half_types_add_up_in_float32(self, device):
        def totals(*vectors):
            return [(x.sum(), x.mean(), x.cumsum(0)[-1], x.norm()) for x in vectors]

        vectors = (torch.full([1000], 0.1, dtype=dtype) for dtype in (torch.bfloat16, torch.half))
        self.assertMatchesCpu(totals, device, *vectors)

    def test_large_reductions_keep_their_precision(self, device):
        def totals(x):
            tall, wide = x.view(-1, 4), x.view(4, -1)
            return x.sum(), x.var(), tall.mean(0), wide.sum(1), x.cumsum(0)[-1], x.norm()

        x = sample(1 << 22) + 100
        actual = [total.double() for total in totals(x.to(device))]
        self.assertEqual(actual, totals(x.double()), rtol=1e-6, atol=0)

    def test_counts_past_the_integers_of_float32(self, device):
        size = 2**24 + 3
        ones = torch.ones(size, dtype=torch.bool, device=device)
        self.assertEqual([ones.sum().item(), ones.count_nonzero().item()], [size, size])


class TestSorting(support.TestCase):
    def test_sort_is_stable_with_nans_last(self, device):
        def sort(*vectors):
            return [x.sort(stable=True, descending=flag) for x in vectors for flag in (False, True)]

        x = torch.tensor([1, nan, 0.0, -inf, -nan, -0.0, 1, inf, -2, 0.0])
        dtypes = torch.bfloat16, torch.float32, torch.float64
        self.assertMatchesCpu(sort, device, *map(x.to, dtypes))

    def test_sort_of_extreme_integers(self, device):
        limits = {dtype: torch.iinfo(dtype) for dtype in (torch.uint8, torch.int32, torch.int64)}
        vectors = [torch.tensor([1, i.max, i.min, 2], dtype=dtype) for dtype, i in limits.items()]
        self.assertMatchesCpu(lambda *xs: [x.sort(descending=True) for x in xs], device, *vectors)

    def test_topk_ranks_every_nan_highest_and_zeros_alike(self, device):
        for dtype in (torch.float32, torch.float64):
            x = torch.tensor([1, nan, 3, -nan, 2], dtype=dtype, device=device)
            zeros = torch.tensor([-0.0, 0.0], dtype=dtype, device=device)
            found = x.topk(3), x.topk(3, largest=False), zeros.topk(1)
            self.assertEqual([each.indices.tolist() for each in found], [[1, 3, 2], [0, 4, 2], [0]])

    def test_long_rows(self, device):
        def select(x):
            return x.sort(stable=True), x.topk(50), x.kthvalue(777), x.median(1), x.t().argsort(0)

        x = torch.randperm(10_000, generator=torch.Generator().manual_seed(0)).view(2, -1) - 5e3
        self.assertMatchesCpu(select, device, x)

    def test_medians_and_mode(self, device):
        def select(x):
            return x.median(1), x.nanmedian(1), x.median(), x.nanmedian(), x[:1].mode(1)

        x = torch.tensor([[4, 1, 4, 1, 9], [3, nan, 2, nan, 8], [nan] * 5])
        self.assertMatchesCpu(select, device, x)

    def test_searchsorted(self, device):
        def search(edges, x):
            reverse = torch.arange(len(edges), device=x.device).flip(0)
            return (
                [torch.searchsorted(edges, x, right=right) for right in (False, True)],
                torch.searchsorted(edges.flip(0), x, sorter=reverse),
                torch.bucketize(2, edges, out_int32=True),
            )

        edges, x = torch.tensor([-inf, 0, 2, 2, 5]), torch.tensor([nan, -0.0, 2, inf, -inf, 3])
        self.assertMatchesCpu(search, device, edges, x)

    def test_isin_of_few_and_of_many(self, device):
        def isin(x, members):
            return torch.isin(x, members), torch.isin(x, members[:3], invert=True), torch.isin(x, 0)

        x, members = (sample(2, 500) * 300).round()
        x[:2], members[:2] = torch.tensor([nan, -0.0]), torch.tensor([nan, 0.0])
        self.assertMatchesCpu(isin, device, x, members)


support.instantiate(TestReductions, globals())
support.instantiate(TestSorting, globals())
