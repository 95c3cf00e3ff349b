"""randperm: its forms, its refusals, and that no statistic tells it from a uniform shuffle."""

import math

import numpy as np
import support
import torch
from scipy import sparse, stats
from torch.testing._internal.common_utils import parametrize

from torch_xlite.lowering.rules.random_permutation import LARGEST_SORTED

UNLIKELY = 1e-4


def shuffles(n, count, device):
    return np.stack([torch.randperm(n, device=device).cpu().numpy() for _ in range(count)])


def cycles(order):
    graph = sparse.csr_array((np.ones(len(order)), order, np.arange(len(order) + 1)))
    return sparse.csgraph.connected_components(graph)[0]


class TestRandperm(support.TestCase):
    def setUp(self):
        super().setUp()
        torch.manual_seed(0)

    def assertPermutation(self, order, n):
        self.assertEqual(order.cpu().long().sort().values, torch.arange(n))

    def assertLikely(self, result):
        self.assertGreater(result.pvalue, UNLIKELY)

    def test_holds_each_index_once(self, device):
        for n in (0, 1, 2, 1437, LARGEST_SORTED, 8191, 8192, 2**20 + 1):
            order = torch.randperm(n, device=device)
            self.assertEqual((order.dtype, order.device.type), (torch.int64, "xlite"))
            self.assertPermutation(order, n)

    def test_each_dtype_up_to_its_limit(self, device):
        for dtype, n in [
            (torch.uint8, 256),
            (torch.int8, 128),
            (torch.int16, 32768),
            (torch.int32, 9),
            (torch.bfloat16, 257),
            (torch.float16, 2049),
            (torch.float32, 9),
            (torch.float64, 9),
        ]:
            order = torch.randperm(n, device=device, dtype=dtype)
            self.assertEqual(order.dtype, dtype)
            self.assertPermutation(order, n)

    def test_refuses_what_the_cpu_does(self, device):
        for dtype, n in [
            (torch.int64, -1),
            (torch.uint8, 257),
            (torch.int16, 32769),
            (torch.int32, 2**31 + 1),
            (torch.float16, 2050),
            (torch.float32, 2**24 + 2),
            (torch.bool, 2),
            (torch.complex64, 2),
        ]:
            errors = []
            for where in ("cpu", device):
                with self.assertRaises(RuntimeError) as caught:
                    torch.randperm(n, out=torch.empty(0, dtype=dtype, device=where))
                errors.append((type(caught.exception), str(caught.exception)))
            self.assertEqual(*errors)
            self.assertRaises(RuntimeError, torch.randperm, n, dtype=dtype, device=device)

    def test_out(self, device):
        generator = torch.Generator(device)
        expected = torch.randperm(7, device=device, generator=generator.clone_state())
        table = torch.zeros(7, 2, device=device, dtype=torch.int32)
        for out in (table[:, 1], torch.empty(0, device=device)):
            self.assertIs(torch.randperm(7, out=out, generator=generator.clone_state()), out)
            self.assertEqual(out.cpu().long(), expected)
        self.assertEqual(table.cpu()[:, 0], torch.zeros(7, dtype=torch.int32))

    def test_every_read_sees_the_same_permutation(self, device):
        order = torch.randperm(20, device=device)
        self.assertEqual(sorted(order[i].item() for i in range(20)), list(range(20)))

    def test_every_short_permutation_is_equally_likely(self, device):
        counts = np.unique(shuffles(5, 6000, device), axis=0, return_counts=True)[1]
        self.assertEqual(len(counts), math.factorial(5))
        self.assertLikely(stats.chisquare(counts))

    @parametrize("n", [1437, LARGEST_SORTED + 1, 8191, 8192])
    def test_many_look_like_the_cpus(self, device, n):
        def statistics(orders):
            index, counts = np.arange(n), np.array([cycles(order) for order in orders])
            self.assertTrue((np.sort(orders) == index).all())
            self.assertLikely(stats.binomtest(int(((n - counts) % 2).sum()), len(orders)))  # Parity
            ascents, fixed = (np.diff(orders) > 0).sum(1), (orders == index).sum(1)
            return counts, ascents, fixed, orders @ index, orders[:, 0], orders[:, -1]

        ours = shuffles(n, 1000, device)
        for pair in zip(statistics(ours), statistics(shuffles(n, 1000, "cpu"))):
            self.assertLikely(stats.ks_2samp(*pair, method="asymp"))
        for lag in (1, 2, 64, 128):
            steps = (ours[:, lag:] - ours[:, :-lag]) % n
            self.assertLikely(stats.chisquare(np.bincount(steps.ravel(), minlength=n)[1:]))

    @parametrize("n", [100_000, 1_000_003])
    def test_a_long_one_is_well_mixed(self, device, n):
        (order,) = shuffles(n, 1, device)
        self.assertLess(abs((np.diff(order) > 0).sum() - n / 2), 4 * math.sqrt(n / 12))
        self.assertLess((order == np.arange(n)).sum(), 8)
        self.assertLess(abs(cycles(order) - math.log(n)), 4 * math.sqrt(math.log(n)))
        for lag in (1, 256, 1024):
            steps = (order[lag:] - order[:-lag]) % n
            self.assertLikely(stats.kstest(steps, stats.uniform(0, n).cdf))
            self.assertLikely(stats.chisquare(np.bincount(steps % 1024)))


support.instantiate(TestRandperm, globals())
