"""Bad input raises PyTorch's error, at the call where it can, and the device goes on working."""

import torch
import torch.nn.functional as F
from support import TestCase, instantiate, sample
from torch.testing._internal.common_utils import parametrize


def ones(where):
    return lambda *shape, dtype=torch.float32: torch.ones(shape, dtype=dtype, device=where)


def overlapping(x):
    x[1:].add_(x[:-1])


BAD_CALLS = {
    "broadcast": lambda t: t(2, 3) + t(4),
    "matmul_shapes": lambda t: t(2, 3) @ t(4, 5),
    "matmul_dtypes": lambda t: t(2, 3) @ t(3, 5, dtype=torch.float64),
    "large_matmul_dtypes": lambda t: t(2048, 2048) @ t(2048, 5, dtype=torch.float64),
    "large_matmul_shapes": lambda t: t(2048, 2048) @ t(2047, 5),
    "conv_channels": lambda t: F.conv2d(t(1, 3, 5, 5), t(2, 4, 3, 3)),
    "dim": lambda t: t(2, 3).amax(2),
    "empty_max": lambda t: t(0).max(),
    "cat": lambda t: torch.cat([t(2, 3), t(2, 4)]),
    "in_place_promotion": lambda t: t(2, dtype=torch.int64).add_(0.5),
    "in_place_broadcast": lambda t: t(2).add_(t(3, 2)),
    "integer_softmax": lambda t: t(2, dtype=torch.int64).softmax(0),
    "float_and": lambda t: t(2) & t(2),
    "float_index": lambda t: t(2).index_select(0, t(1)),
    "fill_overflow": lambda t: t(2, dtype=torch.uint8).fill_(300),
    "expanded_write": lambda t: t(1).expand(3).add_(1),
    "expanded_copy": lambda t: t(1).expand(3).copy_(torch.ones(3)),
    "upload_shape": lambda t: t(3).copy_(torch.ones(4)),
    "overlapping_write": lambda t: overlapping(t(5)),
    "out_dtype": lambda t: torch.add(t(2), t(2), out=t(2, dtype=torch.int32)),
    "view": lambda t: t(2, 3).t().view(6),
    "item": lambda t: t(2).item(),
    "negative_size": lambda t: t(-1),
}


class TestErrors(TestCase):
    def test_large_products_make_the_cpus_checks(self, device):
        n, k = 2000, 1100
        for op, shapes, options in [
            (torch.addmm, [(2, 1, 1), (n, k), (k, n)], {}),
            (torch.addmm, [(1, n, n), (n, k), (k, n)], {"beta": 0}),
            (torch.addmm, [(k,), (n, k), (k, n)], {"beta": 0}),
            (torch.addmm, [(n, 5), (n, k), (k, 1)], {}),
            (torch.addmm, [(n,), (n, k), (k, n)], {"alpha": 1j}),
            (torch.addmv, [(1, 1), (n, k), (k,)], {}),
            (torch.addmv, [(3,), (1, n * k), (n * k,)], {}),
            (torch.baddbmm, [(1, 1, 1, 1), (1, n, k), (1, k, n)], {}),
            (torch.baddbmm, [(2, 1, 1), (1, n, k), (1, k, n)], {}),
            (torch.bmm, [(1, n, k), (2, k, n)], {}),
            (torch.mv, [(n, k), (1,)], {}),
            (torch.mv, [(2, n, k), (k,)], {}),
            (torch.dot, [(n, k), (n, k)], {}),
        ]:
            with self.assertRaises(RuntimeError) as expected:
                op(*map(torch.empty, shapes), **options)
            with self.assertRaises(RuntimeError) as actual:
                op(*(torch.empty(shape, device=device) for shape in shapes), **options)
            self.assertEqual(str(actual.exception), str(expected.exception))

    def assertWorks(self, device):
        self.assertEqual((torch.ones(2, device=device) + 1).tolist(), [2, 2])

    @parametrize("case", BAD_CALLS)
    def test_bad_call(self, device, case):
        with self.assertRaises(Exception) as expected:
            BAD_CALLS[case](ones("cpu"))
        for _ in range(2):
            with self.assertRaises(type(expected.exception)) as actual:
                BAD_CALLS[case](ones(device))
            self.assertEqual(*(str(e.exception).splitlines()[0] for e in (actual, expected)))
        self.assertEqual(torch.xlite.metrics().executions, 0)
        self.assertWorks(device)

    def test_an_earlier_good_call_hides_no_check(self, device):
        small, x = torch.ones(2, dtype=torch.uint8, device=device), torch.ones(8, device=device)
        small.fill_(200)
        self.assertRaisesRegex(RuntimeError, "without overflow", small.fill_, 300)
        x[:3].add_(x[4:7])
        self.assertRaisesRegex(RuntimeError, "single memory location", x[:3].add_, x[1:4])
        self.assertEqual((small.tolist(), x.tolist()), ([200] * 2, [2] * 3 + [1] * 5))

    def test_mixed_devices(self, device):
        x, host = torch.ones(2, device=device), torch.ones(2)
        for call in (lambda: x + host, lambda: host @ x, lambda: torch.tensor(1.0).add_(x[0])):
            self.assertRaisesRegex(RuntimeError, "Expected all tensors to be on the same", call)
        self.assertEqual((torch.tensor(2.0) * x).tolist(), [2, 2])

    def test_an_absurd_allocation(self, device):
        self.assertRaises(torch.OutOfMemoryError, torch.empty, 2**50, device=device)
        huge = torch.ones(1, device=device).expand(2**25, 2**25)
        self.assertRaises(torch.OutOfMemoryError, huge.exp)
        self.assertWorks(device)

    def test_uploaded_indices_are_checked_at_the_call(self, device):
        table, ids = sample(4, 3).to(device), torch.tensor([0, 3, 4, -1, 2], device=device)
        self.assertRaisesRegex(IndexError, "index out of range", F.embedding, ids[1:3], table)
        self.assertRaisesRegex(IndexError, "Target -1 is out", F.cross_entropy, table[:2], ids[3:])
        self.assertEqual(torch.xlite.metrics().executions, 0)
        self.assertEqual(F.embedding(ids[:2], table).cpu(), sample(4, 3)[[0, 3]])

    def test_indices_written_since_the_upload_are_not_judged_by_it(self, device):
        table, ids = sample(4, 3).to(device), torch.tensor([9, 1], device=device)
        for _ in range(2):
            self.assertEqual(F.embedding(ids.clamp_(max=3), table).cpu(), sample(4, 3)[[3, 1]])

    @parametrize("index", [4, -1, 2**32 + 1])
    def test_a_computed_index_loses_only_what_depends_on_it(self, device, index):
        table = sample(4, 3).to(device)
        rows = F.embedding(torch.tensor([0, index], device=device) * 1, table)
        total, unrelated = rows.sum(), table + 1
        with self.assertRaisesRegex(IndexError, "(?s)index out of range.*aten.embedding"):
            torch.xlite.synchronize()
        self.assertEqual(unrelated.cpu(), sample(4, 3) + 1)
        rows[0] = 1
        for lost in (rows, total, total * 2):
            self.assertRaisesRegex(IndexError, "index out of range", lost.cpu)
        self.assertEqual(rows.zero_().cpu(), torch.zeros(2, 3))

    def test_a_bad_label_leaves_the_weights_intact(self, device):
        model = torch.nn.Linear(3, 4).to(device)
        optimizer, x = torch.optim.Adam(model.parameters()), sample(2, 3).to(device)

        def step(labels):
            optimizer.zero_grad()
            F.cross_entropy(model(x), labels).backward()
            optimizer.step()

        step(torch.tensor([0, 1], device=device))
        before, bad = model.weight.detach().cpu(), torch.tensor([0, 4], device=device)
        for labels in (bad, bad + 0):
            self.assertRaisesRegex(IndexError, "Target 4 is out of bounds", step, labels)
            self.assertEqual(model.weight.cpu(), before, rtol=0, atol=0)
        step(torch.tensor([0, 1], device=device))
        self.assertNotEqual(model.weight.cpu(), before)


instantiate(TestErrors, globals())
