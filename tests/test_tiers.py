"""Shapes that never settle run op by op, and give what a compiled program gives."""

import copy
from unittest import mock

import torch
import torch.nn.functional as F
from support import TestCase, filled, forget_programs, instantiate, op_by_op, put, sample
from torch import nn
from torch.testing._internal.common_utils import set_default_dtype

from torch_xlite.compiler import tiers


class TestTiers(TestCase):
    strict = False  # strict() turns this tier off.

    def setUp(self):
        super().setUp()
        forget_programs()

    def tearDown(self):
        self.assertEqual(torch.xlite.metrics().fallbacks, {})
        super().tearDown()

    def test_a_growing_sequence_stops_compiling(self, device):
        def run(cache, step):
            totals = []
            for _ in range(20):
                cache = torch.cat([cache, step])
                cache[1:, 0] *= 0.5
                totals.append(cache.softmax(0)[-1].sum().item())
            return cache, totals

        self.assertMatchesCpu(run, device, sample(3, 4), sample(1, 4, seed=1))
        metrics = torch.xlite.metrics()
        self.assertEqual((metrics.compiles, metrics.interpreted), (3, 17))

    def test_a_long_tape_of_new_shapes_is_compiled_once_they_return(self, device):
        compiles = []
        for size in (2, 3, 4, 3):
            x = torch.zeros(size).to(device)
            for _ in range(tiers.LONG):
                x = x + 1
            self.assertEqual(x.tolist(), [tiers.LONG] * size)
            compiles.append(torch.xlite.metrics().compiles)
        self.assertEqual(compiles, [1, 1, 1, 2])

    def test_the_ops_between_those_that_change_are_compiled_once(self, device):
        def step(x, cache):
            for _ in range(2):
                for _ in range(tiers.LONG // 4):
                    x = (x + x.flip(0)).tanh_()
                cache = torch.cat([cache, x[None]])
                x[1:] -= cache.mean(0)[:-1]
            return x, cache

        def run(x, cache):
            for index in range(12):
                if index == 6:
                    torch.xlite.reset_metrics()
                x, cache = step(x, cache)
                x.tolist()
            return x, cache

        start = sample(4), sample(3, 4, seed=1)
        expected = run(*put(start, "cpu"))
        self.assertEqual(run(*put(start, device)), expected)
        metrics = torch.xlite.metrics()
        self.assertEqual((metrics.compiles, metrics.executions, metrics.interpreted), (0, 12, 12))

    def test_a_failure_in_one_part_reaches_what_depends_on_it_in_the_others(self, device):
        for size in range(8, 1, -1):
            table, other = torch.arange(float(size)).to(device), torch.zeros(1).to(device)
            picked = table[torch.tensor([1]).to(device) + 1]
            for _ in range(tiers.LONG):
                picked, other = picked + 1, other + 1
            if size > 2:
                self.assertEqual(picked.item(), tiers.LONG + 2)
        for _ in range(2):
            self.assertRaisesRegex(IndexError, "out of bounds", picked.item)
        self.assertEqual(other.item(), tiers.LONG)

    def test_strict_compiles_every_shape(self, device):
        with torch.xlite.strict():
            for size in range(2, 8):
                self.assertEqual(torch.ones(size, device=device).sum().item(), size)
        self.assertEqual(torch.xlite.metrics().interpreted, 0)

    def test_a_shape_that_recurs_is_compiled(self, device):
        for size in [2, 3, 4] + [5] * (tiers.RECURRENCES + 10):
            self.assertEqual(torch.ones(size, device=device).sum().item(), size)
        metrics = torch.xlite.metrics()
        self.assertEqual((metrics.compiles, metrics.interpreted), (4, tiers.RECURRENCES))

    def test_shapes_that_are_each_used_long_enough_are_all_compiled(self, device):
        for size in range(2, 9):
            for _ in range(tiers.COMPILE_COST + 1):
                self.assertEqual(torch.ones(size, device=device).sum().item(), size)
        self.assertEqual(torch.xlite.metrics().interpreted, 0)

    def test_training_on_changing_lengths(self, device):
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        model = filled(nn.Sequential(nn.Embedding(11, 8), layer, nn.Linear(8, 11)))

        def run(tokens):
            net = copy.deepcopy(model).to(tokens.device)
            optimizer, losses = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9), []
            for length in range(3, 10):
                optimizer.zero_grad()
                logits = net(tokens[:, :length])
                loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1 : length + 1].flatten())
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            return losses, list(net.parameters())

        self.assertMatchesCpu(run, device, torch.arange(24).view(2, 12) % 11)
        self.assertEqual(torch.xlite.metrics().interpreted, 4)

    def test_draws_do_not_depend_on_the_tier(self, device):
        def draws():
            torch.manual_seed(7)
            for size in (2, 3, 4, 5, 140_000):
                x = torch.ones(size, 2, device=device).t()
                yield (F.dropout(x, 0.3) + torch.randint(9, (size,), device=device)).cpu()

        mixed = list(draws())
        self.assertEqual(torch.xlite.metrics().interpreted, 2)
        with torch.xlite.strict():
            self.assertEqual(mixed, list(draws()), rtol=0, atol=0)

    def test_a_failed_op_loses_only_what_depends_on_it(self, device):
        for size in range(3, 9):
            table = torch.arange(float(size)).to(device)
            picked = (
                table.index_select(0, torch.tensor([1], device=device) + 2 * (size - 7) ** 3) + 1
            )
            table.mul_(2)
            if size == 7:
                self.assertEqual(picked.tolist(), [2])
            elif size == 8:
                self.assertEqual(picked.tolist(), [4])
            else:
                for _ in range(2):
                    self.assertRaisesRegex(IndexError, "index out of range", picked.tolist)
            self.assertEqual(table.cpu(), 2 * torch.arange(float(size)))
        self.assertGreater(torch.xlite.metrics().interpreted, 0)

    def test_the_callers_modes_do_not_reach_the_kernels(self, device):
        for size in range(2, 8):
            x = sample(size, size)
            with torch.autocast("cpu"), torch.device(device):
                product = x.to(device) @ x.to(device)
                torch.xlite.synchronize()
            self.assertEqual(product.cpu(), x @ x)
        self.assertEqual(torch.xlite.metrics().interpreted, 3)

    def test_the_default_dtype_is_that_of_the_call(self, device):
        with op_by_op():
            with set_default_dtype(torch.float64):
                third = torch.tensor([1], device=device) / 3
            self.assertEqual(third.tolist(), [1 / 3], rtol=0, atol=0)

    def test_a_flag_set_after_a_call_does_not_reach_it(self, device):
        self.addCleanup(torch.use_deterministic_algorithms, False)
        self.addCleanup(torch.set_flush_denormal, False)
        with op_by_op():
            x = torch.zeros(3, device=device)
            x.put_(torch.tensor([1]).to(device), torch.tensor([2.0]).to(device))
            torch.use_deterministic_algorithms(True)
            self.assertEqual(x.sum().item(), 2)
            tiny = (x * 1e-40).view(torch.int32)
            torch.set_flush_denormal(True)
            self.assertGreater(tiny[1].item(), 0)

    def test_a_kernel_that_returns_its_argument_makes_no_alias(self, device):
        x = torch.ones(3).to(device).add_(1)
        same = x.abs().add_(1)
        with op_by_op(), mock.patch.object(torch.ops.aten.abs.default, "_op", lambda x: x):
            self.assertEqual((x.tolist(), same.tolist()), ([2] * 3, [3] * 3))


instantiate(TestTiers, globals())
