"""Views, aliasing and writes through them."""

import torch
from support import TestCase, instantiate, sample
from torch.testing._internal.common_device_type import dtypes
from torch.testing._internal.common_utils import parametrize

VIEWS = {
    "whole": lambda x: x,
    "transposed": lambda x: x.permute(2, 0, 1),
    "row": lambda x: x[2],
    "box": lambda x: x[1:3, 2:, 1:5],
    "column": lambda x: x[:, :, 4],
    "element": lambda x: x[3, 1, 2],
    "even_steps": lambda x: x[::2, :, 1::3],
    "uneven_steps": lambda x: x[:, ::2, ::4],
    "diagonal": lambda x: x.diagonal(1, 1, 2),
    "refolded": lambda x: x.view(-1)[7:67].view(6, 10),
    "straddling": lambda x: x.view(-1)[7:67].view(6, 10)[:, :8].t(),
    "empty": lambda x: x[2:2],
}


class TestViews(TestCase):
    @parametrize("view", VIEWS)
    @dtypes(torch.float32, torch.int64, torch.complex64)
    def test_reads_and_writes(self, device, dtype, view):
        def run(base):
            window = VIEWS[view](base)
            before = window.clone()
            window.mul_(3)
            torch.add(before, window, out=window)
            return before, window, base

        self.assertMatchesCpu(run, device, torch.arange(120).view(4, 5, 6).to(dtype))

    def test_overlapping_reads(self, device):
        def run(x):
            return (
                x.unfold(0, 4, 2) + 0,
                x[2:5].expand(2, 3) + 0,
                x.as_strided((3, 3), (1, 1), 2) + 0,
            )

        self.assertMatchesCpu(run, device, torch.arange(10.0))

    def test_view_and_base_stay_linked_after_being_read(self, device):
        base = torch.arange(6.0, device=device)
        grid = base.view(2, 3)
        self.assertEqual(grid.tolist(), [[0, 1, 2], [3, 4, 5]])
        grid[1, 0] = -7
        self.assertEqual(base.tolist(), [0, 1, 2, -7, 4, 5])
        base[::2].mul_(10)
        self.assertEqual(grid.tolist(), [[0, 1, 20], [-7, 40, 5]])

    def test_in_place_arithmetic_writes_through_a_transposed_view(self, device):
        def run(base, top, bottom):
            window = base[:, 1:4].t()
            window.addcdiv_(top, bottom, value=0.5)
            window.addcmul_(top, bottom, value=-2)
            return base

        bottom = sample(3, 4, seed=2).abs() + 1
        self.assertMatchesCpu(run, device, sample(4, 5), sample(3, 4, seed=1), bottom)

    @dtypes(torch.uint8, torch.int16, torch.int32, torch.int64, torch.bfloat16, torch.complex64)
    def test_views_as_another_dtype(self, device, dtype):
        def run(base):
            other = base.view(dtype)
            before = other.clone().view(torch.uint8)
            other[1] = 1
            return before, base.view(torch.int32)

        self.assertMatchesCpu(run, device, sample(4, 6))

    def test_a_bool_view_leaves_other_bytes_alone(self, device):
        def run(base):
            base.view(torch.bool)[2] = True
            return base

        self.assertMatchesCpu(run, device, torch.tensor([7, 200, 0, 9], dtype=torch.uint8))

    def test_integers_written_into_bfloat16_keep_their_bits(self, device):
        def run(x):
            x.view(torch.int16)[1:] = -1
            x[0] = 2
            return x.view(torch.int16)

        self.assertMatchesCpu(run, device, torch.ones(4, dtype=torch.bfloat16))

    def test_a_chain_of_bfloat16_updates_through_a_transposed_view(self, device):
        def run(x):
            x.mT.mul_(3).add_(2)
            x.view(27, 80)[:, 3] = 1
            return x

        self.assertMatchesCpu(run, device, sample(27, 40, 2, dtype=torch.bfloat16))

    def test_real_and_imaginary_parts(self, device):
        def run(z):
            z.real.mul_(2)
            z.conj().imag[0].add_(1)
            return z, torch.view_as_complex(torch.view_as_real(z) * 2)

        self.assertMatchesCpu(run, device, sample(3, 2, dtype=torch.complex64))

    def test_conjugate_views_are_honoured(self, device):
        def run(z):
            return z.mH @ z, z.conj().imag, z.conj().clone(), z.conj()

        self.assertMatchesCpu(run, device, sample(3, 2, dtype=torch.complex64))

    def test_channels_last_is_kept(self, device):
        host = sample(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
        result = host.to(device) * 2
        self.assertEqual(result.stride(), host.stride())
        self.assertEqual(result.cpu(), host * 2)

    def test_resizing_keeps_the_prefix_and_the_views(self, device):
        base = torch.arange(4.0, device=device)
        view = base[1:3]
        base.resize_(8)
        view.add_(10)
        self.assertEqual(base.tolist(), [0, 11, 12, 3, 0, 0, 0, 0])

    def test_set_and_data_share_storage(self, device):
        base = torch.arange(6.0, device=device)
        alias = torch.empty(0, device=device).set_(base.untyped_storage(), 2, (2,), (2,))
        other = torch.zeros(1, device=device)
        other.data = base[:2]
        alias.neg_()
        other.add_(100)
        self.assertEqual(base.tolist(), [100, 101, -2, 3, -4, 5])

    def test_storages_have_disjoint_addresses(self, device):
        a, b = torch.empty(1000, device=device), torch.empty(1000, device=device)
        self.assertGreaterEqual(abs(a.data_ptr() - b.data_ptr()), a.nbytes)
        self.assertEqual(a[10:].data_ptr() - a.data_ptr(), 40)

    def test_a_freed_storage_is_refused(self, device):
        x = torch.ones(4, device=device)
        x.untyped_storage().resize_(0)
        with self.assertRaisesRegex(RuntimeError, "out of bounds for its storage"):
            x + 1


instantiate(TestViews, globals())
