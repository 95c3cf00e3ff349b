"""The forms that programs are given for XLA's CPU backend, at sizes where those apply."""

import numpy as np
import torch
from support import TestCase, instantiate, sample
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize

from torch_xlite import _C
from torch_xlite.graph.tape import tapes

NAN = float("nan")


def whole_numbers(*shape, seed=0, dtype=torch.float32):
    """Values whose sums are exact in any order."""
    return (2 * sample(*shape, seed=seed)).round().to(dtype)


class TestCpuForms(TestCase):
    @parametrize("shape", [(3, 9001), (9001, 3), (67, 5, 131), (2, 64, 3, 4200)])
    def test_reductions_in_stages(self, device, shape):
        def run(x):
            everything = x.sum(), x.amax(), (x > -7).all()
            ends = x.sum((0, -1)), x.amin((0, -1), keepdim=True)
            return everything, ends, [(x.sum(d), x.argmax(d), x.argmin(d)) for d in (0, 1, -1)]

        self.assertMatchesCpu(run, device, whole_numbers(*shape), rtol=0, atol=0)

    @dtypes(torch.bfloat16, torch.float16)
    def test_small_writes_into_a_large_table(self, device, dtype):
        def run(table, rows, index):
            for _ in range(3):
                table[3] = rows[0]
                table.index_add_(0, index.abs(), rows)
                table.index_put_((index, index.flip(0)), rows[:, 0], accumulate=True)
                table[:, 5:].index_put_((index,), rows[0, 5:], accumulate=True)
                table.scatter_add_(0, index.abs()[:, None], rows)
                table[0, 0].item()
            return table, table[:9] @ rows.t().sign(), table.t().index_add(1, index.abs(), rows.t())

        table, rows = whole_numbers(1 << 15, 16, dtype=dtype), whole_numbers(4, 16, dtype=dtype)
        self.assertMatchesCpu(run, device, table, rows, torch.tensor([7, -2, 7, 2]), rtol=0, atol=0)

    def test_long_sums_stay_accurate(self, device):
        x = torch.full((2_000_003, 2), 0.1)
        sums = x.to(device).sum(), x.to(device).sum(0)
        self.assertEqual(sums, (x.double().sum().float(), x.double().sum(0).float()))

    @parametrize("place", [0, 5000, 9000])
    def test_one_nan_among_many_wins(self, device, place):
        x = torch.ones(2, 9001)
        x[1, place] = x[1, 9000] = NAN

        def run(x):
            columns = x.t().contiguous()
            return x.max(), x.amin(1), x.argmax(1), x.argmin(1), columns.max(0), x.softmax(1)

        self.assertMatchesCpu(run, device, x)

    @parametrize("sizes", [(1, 70, 90), (90, 70, 1), (4, 70, 90), (90, 40, 50), (40, 300, 90)])
    @parametrize("batch", [(), (3,)])
    @dtypes(torch.float32, torch.bfloat16)
    def test_products_of_every_orientation(self, device, dtype, sizes, batch):
        def run(a, b):
            lefts, rights = (a, a.mT.contiguous().mT), (b, b.mT.contiguous().mT)
            return [left @ right for left in lefts for right in rights]

        rows, inner, columns = sizes
        a = whole_numbers(*batch, rows, inner, dtype=dtype)
        b = whole_numbers(*batch, inner, columns, seed=1, dtype=dtype)
        self.assertMatchesCpu(run, device, a, b, rtol=0, atol=0)

    @dtypes(torch.float32, torch.bfloat16)
    def test_products_that_transpose_in_stripes(self, device, dtype):
        def run(a, b):
            return a.T @ a, b.T @ a[:, :600], a.T @ b[:, :3]

        a, b = whole_numbers(1030, 1024, dtype=dtype), whole_numbers(1030, 2048, dtype=dtype)
        self.assertMatchesCpu(run, device, a, b, rtol=0, atol=0)

    def test_a_window_that_is_read_as_it_is_written(self, device):
        def run(u, cache):
            for step in range(3):
                u[1:-1, 1:-1] = u[:-2, 1:-1] + u[2:, 1:-1] - u[1:-1, :-2]
                cache.index_copy_(1, torch.tensor([step], device=u.device), u[:8, None])
            return u, cache, cache @ u

        u, cache = whole_numbers(64, 64), torch.zeros(8, 5, 64)
        self.assertMatchesCpu(run, device, u, cache, rtol=0, atol=0)

    @parametrize("side", [6, 48])
    def test_indexed_updates_computed_from_their_own_target(self, device, side):
        def run(x, order):
            x.index_copy_(0, order[:1], x.t().sum(1).flip(0)[None])
            x.index_add_(0, order, x.t().flip(1) + 1)
            x[order] = x.sum(0) - x.t()
            return x.scatter_(1, order.expand(side, side), x.flip(0) * 2)

        x, order = whole_numbers(side, side), torch.arange(side).roll(1)
        self.assertMatchesCpu(run, device, x, order, rtol=0, atol=0)

    @dtypes(torch.float32, torch.bfloat16, torch.complex64, torch.bool)
    def test_large_windows_are_written_in_pieces(self, device, dtype):
        def run(u):
            before = u.clone()
            u[1:-1, 2:] = u[2:, :-2].flip(0)
            u[:, :, 1:] = before[:, :, :-1]
            u.view(-1)[5:-8] = u.view(-1)[13:].clone()
            return u, before

        self.assertMatchesCpu(run, device, whole_numbers(301, 67, 65, dtype=dtype), rtol=0, atol=0)

    def test_every_bfloat16_is_widened_and_rounded_to(self, device):
        def run(bits):
            wide = bits.view(torch.bfloat16).float().view(torch.int32)
            near = wide[:, None] + torch.tensor([0, 1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]).to(wide)
            moved = torch.cat([bits.view(torch.bfloat16).flip(0)] * 2).view(2, -1).t()
            return wide, near.view(torch.float32).bfloat16(), moved.contiguous().view(torch.int16)

        bits = torch.arange(-(2**15), 2**15, dtype=torch.int16)
        self.assertMatchesCpu(run, device, bits, rtol=0, atol=0)

    def test_parts_of_bfloat16_arrays(self, device):
        def run(x, index):
            x[3:9, 1:] = x[10:16, :-1]
            return x, x[index], x[5:].t() * 2

        self.assertMatchesCpu(run, device, sample(40, 64).bfloat16(), torch.tensor([7, 0, -1]))

    @dtypes(torch.float32, torch.float64)
    def test_large_trigonometric_functions(self, device, dtype):
        def run(x):
            return (2 * x).sin() + 1, x.t().cos(), x.tan(), x.atan2(x.flip(0)), x.atan2(x[0])

        self.assertMatchesCpu(run, device, sample(1031, 131, dtype=dtype))

    def test_a_long_vector_of_prime_length(self, device):
        def run(x):
            y = (x[1:-1] * x[2:]).exp().clamp(max=3)
            return y, y.amax(), y.double().sum()

        self.assertMatchesCpu(run, device, sample(100_005))

    def test_a_large_result_takes_the_buffer_of_a_dead_tensor_but_not_of_a_shared_one(self, device):
        def address(tensor):
            torch.xlite.synchronize()
            array = tapes[tensor.device.index].store.arrays[_C.slot(tensor)]
            return array.unsafe_buffer_pointer()

        host = whole_numbers(600, 600)
        x = host.to(device)
        y = x + 1
        first = address(y)
        y = x + 2
        self.assertEqual(address(y), first)
        shared = torch.xlite.to_jax(y)
        y = x + 3
        self.assertEqual((y.cpu(), np.array(shared)), (host + 3, (host + 2).numpy()))

    def test_spare_buffers_are_reused_and_leak_nothing_into_results(self, device):
        def run(x, w):
            for _ in range(3):
                x = (x @ w).clamp(-2, 2)
            return x.sum(0)

        def addresses():
            idle = tapes[torch.device(device).index].backend.pool._idle
            return {buffer.unsafe_buffer_pointer() for same in idle.values() for buffer in same}

        torch.xlite.empty_cache()
        seen = []
        for seed in range(3):
            x, w = whole_numbers(4096, 128, seed=seed), whole_numbers(128, 128, seed=seed + 5)
            self.assertMatchesCpu(run, device, x, w, rtol=0, atol=0)
            seen.append(addresses())
        self.assertTrue(seen[0] and seen[0] == seen[1] == seen[2])
        torch.xlite.empty_cache()
        self.assertEqual(addresses(), set())


instantiate(TestCpuForms, globals())
