"""Ops that are large enough to go to ATen's kernels inside the program."""

import math

import support
import torch
from support import sample
from torch.testing._internal.common_device_type import dtypes


class TestAlongRows(support.TestCase):
    @dtypes(torch.float64, torch.int64, torch.bfloat16)
    def test_ranks(self, device, dtype):
        x = (100 * sample(5, 101, 67)).to(dtype)
        if dtype.is_floating_point:
            x[0, ::7], x[1, :, 3] = math.nan, math.nan

        def ranks(x):
            values = [x.topk(3, 1), x.topk(2, largest=False), x.kthvalue(9, 1), x.median(1)]
            ordered = tuple(x.sort(dim=1, descending=True, stable=True))
            return (
                ordered,
                [found.values for found in values],
                x.nanmedian(),
                x.flatten().argsort(stable=True),
            )

        self.assertMatchesCpu(ranks, device, x)

    @dtypes(torch.float32, torch.int8)
    def test_scans(self, device, dtype):
        def scans(x):
            sums = x.cumsum(1), x.flatten().cumsum(0), x.cumsum(-1, dtype=dtype)
            return sums, x.sign().cumprod(0), tuple(x.cummax(1)), tuple(x.cummin(2))

        self.assertMatchesCpu(scans, device, (30 * sample(5, 101, 67)).round().to(dtype))

    @dtypes(torch.float32, torch.float16)
    def test_special_functions_and_rolls(self, device, dtype):
        def run(x):
            special = x.t().lgamma(), (x / 9).erfinv()
            return special, x.roll(-3, 1), x.flatten().roll(5, 0), x.t().topk(4).values

        self.assertMatchesCpu(run, device, sample(1031, 131, dtype=dtype))

    def test_dtypes_that_a_kernel_lacks(self, device):
        def run(x):
            updated = x.clone()
            updated[100:] = x[:-100]
            return [y.contiguous().view(torch.uint8) for y in (x.roll(1, -1), updated)]

        names = "float8_e5m2 float8_e4m3fn float8_e5m2fnuz uint16 uint64 bool complex64"
        values = sample(1200, 1000).abs().round()
        tensors = [values.to(getattr(torch, name)) for name in names.split()]
        self.assertMatchesCpu(lambda *each: list(map(run, each)), device, *tensors)

    def test_scatter_add(self, device):
        def run(x, index):
            return x.scatter_add(-1, index, x.flip(0))

        x = (9 * sample(3, 401, 347)).round()
        self.assertMatchesCpu(run, device, x, x.abs().long())
        with self.assertRaisesRegex(RuntimeError, r"index -\d+ is out of bounds"):
            run(x.to(device), x.to(device).long()).cpu()

    def test_the_callers_settings_do_not_reach_the_kernel(self, device):
        x, w = sample(4, 8, 32, 32), sample(8, 8, 3, 3)
        threads, y = torch.get_num_threads(), torch.conv2d(x.to(device), w.to(device))
        with torch.autocast("cpu"):
            y = y.cpu()
        self.assertEqual(y, torch.conv2d(x, w), atol=1e-4, rtol=0)
        self.assertEqual(torch.get_num_threads(), threads)


support.instantiate(TestAlongRows, globals())
