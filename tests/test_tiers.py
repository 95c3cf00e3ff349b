"""Ops run at once until a program would pay, and give the same in either tier."""

import copy
import functools
import itertools
import os
import tempfile
import threading
import time
from unittest import mock

import torch
import torch.nn.functional as F
from support import (
    TestCase,
    deciding,
    filled,
    forget_programs,
    instantiate,
    needs_cpu_backend,
    put,
    replayed,
    sample,
)
from torch import nn
from torch.testing._internal.common_utils import DeterministicGuard, parametrize, set_default_dtype

from torch_xlite import _C
from torch_xlite.backends.cpu import host_products
from torch_xlite.backends.cpu.backend import CpuBackend
from torch_xlite.compiler import costs, ledger, tiers
from torch_xlite.graph.tape import MAX_UNCOLLECTED, tapes

LARGE = 1 << 16


def step(x):
    """Enough work that a program would save some."""
    return (x * 0.5 + 1).tanh_().sum().item()


def address(x):
    """Where the values of a tensor that is on the tape lie."""
    torch.xlite.synchronize()
    return tapes[x.device.index].store.arrays[_C.slot(x)].unsafe_buffer_pointer()


class TestTiers(TestCase):
    strict = False  # strict() turns the first tier off.

    def setUp(self):
        super().setUp()
        needs_cpu_backend()
        forget_programs()

    def tearDown(self):
        self.assertEqual(torch.xlite.metrics().fallbacks, {})
        super().tearDown()

    def counts(self):
        metrics = torch.xlite.metrics()
        torch.xlite.reset_metrics()
        return metrics.compiles, metrics.executions, metrics.interpreted

    def test_a_growing_sequence_compiles_nothing(self, device):
        def run(cache, step):
            totals = []
            for _ in range(200):
                cache = torch.cat([cache, step])
                cache[1:, 0] *= 0.5
                totals.append(cache.softmax(0)[-1].sum().item())
            return cache, totals

        self.assertMatchesCpu(run, device, sample(3, 400), sample(1, 400, seed=1))
        self.assertEqual(self.counts(), (0, 0, 200))

    def test_a_step_that_lasts_is_compiled_once(self, device):
        x = sample(4 * LARGE).to(device)
        totals = [step(x) for _ in range(2 * ledger.REGULAR)]
        compiles, executions, interpreted = self.counts()
        self.assertEqual((compiles, executions + interpreted), (1, len(totals)))
        self.assertGreaterEqual(interpreted, ledger.REGULAR)
        self.assertEqual(totals, [step(x.cpu())] * len(totals), rtol=1e-6, atol=0)
        step(x)
        self.assertEqual(self.counts(), (0, 1, 0))

    def test_with_a_spare_core_the_switch_does_not_depend_on_the_clock(self, device):
        def ways(delay):
            def slowly(*arguments):
                time.sleep(delay)
                return compile_block(*arguments)

            forget_programs()
            with mock.patch.object(tiers, "stored_or_new", slowly), torch.xlite.explain() as report:
                totals = [step(x) for _ in range(3 * ledger.REGULAR)]
            self.assertEqual(totals, [step(x.cpu())] * len(totals), rtol=1e-6, atol=0)
            self.assertEqual(self.counts()[0], 1)
            return [record.way for record in report.records]

        x, compile_block = sample(4 * LARGE).to(device), tiers.stored_or_new
        waiting = ways(0)
        self.enterContext(mock.patch.object(CpuBackend, "has_spare_core", lambda _: True))
        quick, slow = ways(0), ways(1)
        self.assertEqual(quick, slow)
        self.assertGreater(quick.count("run op by op"), waiting.count("run op by op"))
        self.assertEqual(quick[-1], "cached")

    def test_the_switch_does_not_depend_on_the_programs_that_are_there(self, device):
        def first_compiled_step():
            tapes[x.device.index].ledger.reset()
            with torch.xlite.explain() as report:
                for _ in range(2 * ledger.REGULAR):
                    step(x)
            return [record.way for record in report.records].count("run op by op")

        x = sample(4 * LARGE).to(device)
        folder = self.enterContext(tempfile.TemporaryDirectory())
        self.enterContext(mock.patch.dict(os.environ, XLITE_CACHE_DIR=folder))
        first = first_compiled_step()
        forget_programs()
        self.assertEqual(first_compiled_step(), first)
        self.assertEqual(torch.xlite.metrics().disk_cache_hits, 1)

    def test_a_tiny_step_with_a_read_is_never_compiled(self, device):
        x = sample(4).to(device)
        with torch.xlite.explain() as report:
            for _ in range(4 * ledger.REGULAR):
                step(x)
        self.assertEqual(self.counts()[:2], (0, 0))
        self.assertIn("4 ops run op by op: 4 had new shapes", str(report))
        self.assertIn("a program would save nothing (255 times)", str(report))

    def test_a_loop_with_no_read_is_compiled(self, device):
        self.enterContext(mock.patch.object(costs, "SAVED_BY_TENSOR", 1e-3))
        x = torch.zeros(4, device=device)
        for index in range(3000):
            x = x.flip(0) + index
        self.assertEqual(x.tolist(), [sum(range(3000))] * 4)
        compiles, executions, _ = self.counts()
        self.assertTrue(0 < compiles <= 4 and executions > 20)

    def test_blocks_that_last_are_compiled_as_a_whole(self, device):
        def run(x):
            for weight in weights[x.device.type]:
                x = (x * weight).flip(0)
            return x.cpu()

        self.enterContext(mock.patch.object(costs, "SAVED_BY_TENSOR", costs.PRICE_OF_TENSOR / 2))
        host, executions = sample(LARGE), []
        weights = {"cpu": [sample(1, seed=seed).sign() for seed in range(101)]}
        weights["xlite"] = put(weights["cpu"], device)
        for _ in range(14):
            self.assertEqual(run(host.to(device)), run(host))
            executions.append(self.counts()[1])
        self.assertTrue(max(executions) >= 99 and executions[-1] == 1, executions)
        with torch.xlite.strict():
            run(host.to(device))
        self.assertGreaterEqual(self.counts()[1], 99)

    def test_the_ops_around_one_that_changes_are_compiled(self, device):
        def run(x, row):
            for length in range(2, 2 * ledger.REGULAR):
                x = (x * 0.5 + 1).tanh_()
                x = (x - row[:length].mean()).abs()
                x[0].item()
            return x

        self.assertMatchesCpu(run, device, sample(4 * LARGE), sample(200))
        compiles, executions, _ = self.counts()
        self.assertTrue(0 < compiles <= 2 and executions > ledger.REGULAR / 2)

    def test_tapes_that_never_return_stop_being_recorded(self, device):
        x = sample(4 * LARGE).to(device)
        for _ in range(2 * ledger.REGULAR):
            step(x)
        with mock.patch.object(costs, "MISS", 5e-3), torch.xlite.explain() as report:
            for count in range(2, 30):
                y = x * 0.5
                for _ in range(count):
                    y.tanh_()
                y.sum().item()
        recorded = [record for record in report.records if record.program is not None]
        self.assertTrue(0 < len(recorded) < 20, len(recorded))

    def test_deterministic_mode_never_changes_the_tier(self, device):
        x = sample(4 * LARGE).to(device)
        for _ in range(2 * ledger.REGULAR):
            step(x)
        self.counts()
        with DeterministicGuard(True):
            self.assertEqual(len({step(x) for _ in range(2 * ledger.REGULAR)}), 1)
        self.assertEqual(self.counts()[:2], (0, 0))

    def test_strict_compiles_every_shape(self, device):
        with torch.xlite.strict():
            for size in range(2, 8):
                self.assertEqual(torch.ones(size, device=device).sum().item(), size)
        self.assertEqual(self.counts(), (6, 6, 0))

    def test_what_strict_has_left_pending_is_compiled(self, device):
        with torch.xlite.strict():
            x = torch.ones(3, device=device) + 1
        self.assertEqual((x.tolist(), self.counts()), ([2, 2, 2], (1, 1, 0)))

    def test_training_across_the_switch(self, device):
        layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
        model = filled(nn.Sequential(nn.Embedding(11, 8), layer, nn.Linear(8, 11)))

        def run(tokens):
            net = copy.deepcopy(model).to(tokens.device)
            optimizer, losses = torch.optim.SGD(net.parameters(), lr=0.01, momentum=0.9), []
            for length in [9] * 10 + [3, 9, 4, 9]:
                optimizer.zero_grad()
                logits = net(tokens[:, :length])
                loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1 : length + 1].flatten())
                loss.backward()
                optimizer.step()
                losses.append(loss.detach())
            return losses, list(net.parameters())

        with mock.patch.multiple(costs, SAVED_BY_TENSOR=costs.PRICE_OF_TENSOR / 2):
            self.assertMatchesCpu(run, device, torch.arange(24).view(2, 12) % 11)
        compiles, executions, _ = self.counts()
        self.assertTrue(2 <= compiles <= 4 and executions >= 8, (compiles, executions))

    @parametrize("dtype", [torch.float32, torch.bfloat16])
    def test_a_small_write_is_in_place_in_every_tier(self, device, dtype):
        def write(table, value):
            table[5] = value
            table.index_add_(0, index, torch.ones(1, 16, dtype=dtype, device=device))

        index = torch.tensor([7]).to(device)
        with torch.xlite.strict():
            table = torch.zeros(LARGE, 16, dtype=dtype, device=device)
            write(table, 0)
            before = address(table)
        write(table, 1)
        with replayed():
            write(table, 2)
            torch.xlite.synchronize()
        with torch.xlite.strict():
            write(table, 3)
            self.assertEqual(address(table), before)
        self.assertEqual(table[:8, 0].tolist(), [0, 0, 0, 0, 0, 3, 0, 4])

    def test_the_first_tier_never_writes_an_array_of_the_users(self, device):
        x = torch.ones(LARGE, device=device)
        array = torch.xlite.to_jax(x)
        y = torch.xlite.from_jax(array)
        self.assertEqual((x.add_(1)[0].item(), y.add_(2)[0].item(), float(array[0])), (2, 3, 1))

    def test_a_deleted_tensor_is_freed_at_once(self, device):
        with torch.xlite.strict():
            x = torch.ones(12345, device=device)
            torch.xlite.synchronize()
        x.add_(1)
        arrays = tapes[x.device.index].backend.device.client.live_arrays
        self.assertEqual(sum(array.shape == x.shape for array in arrays()), 1)
        del x
        self.assertEqual(sum(array.shape == (12345,) for array in arrays()), 0)

    def test_the_tapes_deleted_tensors_are_freed_with_no_flush(self, device):
        with torch.xlite.strict():
            x = torch.ones(1 << 23, device=device)
            torch.xlite.synchronize()
        slot, arrays = _C.slot(x), tapes[x.device.index].store.arrays
        del x
        self.assertIn(slot, arrays)
        for _ in range(MAX_UNCOLLECTED + 1):
            torch.ones(2, device=device)
        self.assertNotIn(slot, arrays)

    def test_threads_in_different_tiers_share_a_tensor(self, device):
        def work(at_once):
            local.at_once = at_once
            sums.extend((weights * 2).sum().item() for _ in range(300))

        weights, local, sums = torch.ones(LARGE, device=device), threading.local(), []
        with deciding(lambda: local.at_once, lambda: True):
            threads = [threading.Thread(target=work, args=(flag,)) for flag in (True, False, True)]
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        self.assertEqual(sums, [2 * LARGE] * 900)

    @parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
    def test_products_by_other_kernels(self, device, dtype):
        def products(a, b, bias):
            layouts = itertools.product(
                (a, a[:1], a.t().contiguous().t()), (b, b.t().contiguous().t())
            )
            plain = [(x @ y, torch.addmm(bias, x, y)) for x, y in layouts]
            stacked = a.view(2, -1, 400) @ b.expand(2, -1, -1).contiguous()
            return plain, stacked, torch.addmm(bias, a, b, beta=2), a[:, ::2] @ b[::2], a[:0] @ b

        # Sums of these are exact in any order.
        inputs = [sample(*shape).sign().to(dtype) for shape in ((24, 400), (400, 400), (400,))]
        halves, choices = (torch.bfloat16, torch.float16), {"has_wide_vectors": lambda: True}
        choices |= {"has_slow_mkl": lambda: True, "slow_halves": lambda: halves}
        with mock.patch.multiple(host_products, **choices):
            kernel = host_products.find(torch.ops.aten.mm.default)
            self.assertEqual(kernel.function(inputs[:2], None)[0], inputs[0] @ inputs[1])
            self.assertMatchesCpu(products, device, *inputs, rtol=0, atol=0)
            misfits = (x.to(device) for x in inputs[1::-1])
            self.assertRaisesRegex(RuntimeError, "cannot be multiplied", torch.mm, *misfits)

    def test_recurrent_layers_of_new_sizes_compile_nothing(self, device):
        def run(layer, x):
            layer, x = copy.deepcopy(layer).to(x.device), x.requires_grad_()
            y = layer(x)[0]
            return y, torch.autograd.grad(y.square().sum(), [x, *layer.parameters()])

        for size in (2, 3):
            layers = (
                nn.LSTM(size, 4, 2, bidirectional=True, proj_size=2),
                nn.GRU(size, 4, bias=False),
            )
            for layer in (*layers, nn.RNN(size, 4), nn.LSTMCell(size, 4), nn.GRUCell(size, 4)):
                x = sample(size + 1, size)
                self.assertMatchesCpu(functools.partial(run, filled(layer)), device, x)
        self.assertEqual(self.counts()[:2], (0, 0))

    def test_the_callers_modes_do_not_reach_the_kernels(self, device):
        for size in range(2, 8):
            x = sample(size, size)
            with torch.autocast("cpu"), torch.device(device):
                product = x.to(device) @ x.to(device)
                torch.xlite.synchronize()
            self.assertEqual(product.cpu(), x @ x)

    def test_the_default_dtype_is_that_of_the_call(self, device):
        with replayed():
            with set_default_dtype(torch.float64):
                third = torch.tensor([1], device=device) / 3
            self.assertEqual(third.tolist(), [1 / 3], rtol=0, atol=0)

    def test_a_flag_set_after_a_call_does_not_reach_it(self, device):
        self.addCleanup(torch.use_deterministic_algorithms, False)
        self.addCleanup(torch.set_flush_denormal, False)
        with replayed():
            x = torch.zeros(3, device=device)
            x.put_(torch.tensor([1]).to(device), torch.tensor([2.0]).to(device))
            torch.use_deterministic_algorithms(True)
            self.assertEqual(x.sum().item(), 2)
            tiny = (x * 1e-40).view(torch.int32)
            torch.set_flush_denormal(True)
            self.assertGreater(tiny[1].item(), 0)
        self.assertGreater((x * 1e-40).view(torch.int32)[1].item(), 0)

    def test_a_kernel_that_returns_its_argument_makes_no_alias(self, device):
        with replayed():
            x = torch.ones(3).to(device).add_(1)
            same = x.abs().add_(1)
            with mock.patch.object(torch.ops.aten.abs.default, "_op", lambda x: x):
                torch.xlite.synchronize()
            self.assertEqual((x.tolist(), same.tolist()), ([2] * 3, [3] * 3))


instantiate(TestTiers, globals())
