"""What is recorded, when it runs, and what makes a new program."""

from unittest import mock

import torch
from support import TestCase, forget_programs, instantiate, sample

from torch_xlite import _C
from torch_xlite.compiler import cache
from torch_xlite.graph import tape
from torch_xlite.graph.tape import tapes
from torch_xlite.ir import signature


def buffer_of(tensor):
    torch.xlite.synchronize()
    return tapes[tensor.device.index].store.arrays[_C.slot(tensor)].unsafe_buffer_pointer()


class TestTape(TestCase):
    def setUp(self):
        super().setUp()
        forget_programs()

    def assertCounts(self, compiles, executions):
        metrics = torch.xlite.metrics()
        self.assertEqual((metrics.compiles, metrics.executions), (compiles, executions))

    def test_a_chain_of_ops_and_views_is_one_execution(self, device):
        def run(x):
            y = (x.t() * 2).reshape(2, 6)[:, 1:].exp()
            y[0].add_(x[0, :1])
            return y.unfold(1, 2, 2).sum(-1).softmax(0)

        result = run(sample(3, 4).to(device))
        self.assertCounts(0, 0)
        self.assertEqual(result.cpu(), run(sample(3, 4)))
        self.assertEqual(result.cpu(), run(sample(3, 4)))
        self.assertCounts(1, 1)

    def test_moving_a_model_compiles_nothing(self, device):
        model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
        model.to(device, memory_format=torch.channels_last).cpu()
        self.assertCounts(0, 0)

    def test_new_scalars_compile_nothing(self, device):
        def run(x, a):
            y = torch.add(x * a, x, alpha=a + 2).clamp(max=a) / torch.tensor(a + 7.0)
            return y.masked_fill(x > a, a) + torch.full_like(x, a).lerp(x, a / 1e6)

        for scalar in (0.5, -3.0, 0.0, 1e5, 1.0):
            self.assertMatchesCpu(run, device, sample(5), scalar)
        self.assertCounts(1, 5)

    def test_a_flag_that_is_set_to_its_default_changes_no_signature(self, device):
        torch.backends.mkldnn.matmul.fp32_precision = "none"
        unset = signature.flags()
        torch.set_float32_matmul_precision("highest")
        self.assertEqual(signature.flags(), unset)

    def test_equal_scalars_keep_their_own_places(self, device):
        for a, b in [(2, 2), (2, 2**62 + 1), (-5, 3)]:
            self.assertEqual(
                (torch.ones(1, dtype=torch.int64, device=device) * a + b).item(), a + b
            )
        self.assertCounts(1, 3)

    def test_new_offsets_compile_nothing(self, device):
        host, written = sample(6, 20), torch.zeros(6, 20)
        data, cache = host.to(device), written.to(device)
        for i in range(4):
            for source, target in ((host, written), (data, cache)):
                target[:, i] = source[i : i + 2, 3 * i : 3 * i + 6].sum(0)
            self.assertEqual(cache.cpu(), written)
        self.assertCounts(1, 4)

    def test_a_moving_range_compiles_nothing(self, device):
        for start in range(4):
            self.assertEqual(
                torch.arange(start, start + 2, device=device).tolist(), [start, start + 1]
            )
        self.assertCounts(1, 4)

    def test_a_loop_with_no_read_settles_on_a_few_programs(self, device):
        def run(x, steps):
            for _ in range(steps):
                x = (x * 0.5 + 1).sqrt().neg().abs().mul(1.0).add(0.25)
            return x.cpu()

        with mock.patch.object(tape, "MAX_OPS", 32):
            self.assertEqual(run(sample(3).abs().to(device), 200), run(sample(3).abs(), 200))
        metrics = torch.xlite.metrics()
        self.assertLessEqual(metrics.compiles, 5)
        self.assertGreaterEqual(metrics.executions, 200 * 7 // 64)

    def test_uploads_do_not_pile_up(self, device):
        total = torch.zeros(1024, device=device)
        with mock.patch.object(tape, "MAX_UPLOADED_BYTES", 1 << 14):
            for _ in range(100):
                total += torch.ones(1024).to(device)
                self.assertLess(len(tapes[total.device.index].entries), 10)
        self.assertEqual(total.cpu(), torch.full((1024,), 100.0))

    def test_an_update_in_place_keeps_its_buffer(self, device):
        a, b = torch.zeros(4096, device=device), torch.ones(4096, device=device)
        before = buffer_of(a), buffer_of(b)
        b.add_(a).mul_(3)
        a.view(64, 64).add_(2)
        self.assertEqual((buffer_of(a), buffer_of(b)), before)
        self.assertEqual((a[7].item(), b[7].item()), (2, 3))

    def test_a_deleted_tensor_leaves_the_store(self, device):
        x = torch.ones(4, device=device)
        slot, store = _C.slot(x), tapes[x.device.index].store
        torch.xlite.synchronize()
        self.assertIn(slot, store.arrays)
        del x
        torch.xlite.synchronize()
        self.assertNotIn(slot, store.arrays)

    def test_an_upload_does_not_overtake_pending_ops(self, device):
        buffer = torch.ones(3).to(device)
        doubled = buffer * 2
        buffer.copy_(torch.full((3,), 5.0))
        self.assertEqual((doubled.tolist(), buffer.tolist()), ([2] * 3, [5] * 3))

    def test_the_least_recently_used_programs_are_unloaded(self, device):
        def run(size):
            self.assertEqual(torch.ones(size, device=device).sum().item(), size)

        with mock.patch.object(cache, "MAX_MAPPINGS", 100):
            for size in range(3, 20):
                run(size)
                run(2)
            self.assertLess(len(cache.programs), 10)
        self.assertCounts(18, 34)

    def test_blocking_runs_each_op_at_once(self, device):
        x = torch.tensor([0, 1], device=device)
        with torch.xlite.blocking():
            y = x + x
            self.assertCounts(1, 1)
            with self.assertRaisesRegex(RuntimeError, "ZeroDivisionError"):
                x // y


instantiate(TestTape, globals())
