"""Storages: their slices, their clones, and what deterministic mode puts in new ones."""

import jax.numpy as jnp
import torch
import torch.nn.functional as F
from support import TestCase, instantiate, sample
from torch.testing._internal.common_utils import DeterministicGuard, parametrize


class TestStorages(TestCase):
    def test_a_slice_shares_its_bytes(self, device):
        def run(x):
            part = x.untyped_storage()[4:24][4:16]
            view = x.new_empty(0).set_(part)
            view += 1
            x[3] = 7
            part[0] = 1
            return x, view, part.tolist(), view.data_ptr() - x.data_ptr()

        self.assertMatchesCpu(run, device, sample(8), rtol=0, atol=0)

    def test_a_slice_has_bounds(self, device):
        x = sample(8).to(device)
        storage = x.untyped_storage()
        with self.assertRaisesRegex(RuntimeError, "not resizable"):
            x.new_empty(0).set_(storage[4:12], 0, (3,))
        with self.assertRaisesRegex(RuntimeError, "starts at byte 2"):
            x.new_empty(0).set_(storage[2:10])
        stale = storage[4:12]
        storage.resize_(64)
        with self.assertRaisesRegex(RuntimeError, "resized since"):
            stale.tolist()

    def test_byteswap(self, device):
        def run(x):
            x.untyped_storage().byteswap(x.dtype)
            return x

        self.assertMatchesCpu(run, device, torch.arange(3, dtype=torch.int32))

    @parametrize("dtype", [torch.float32, torch.complex64])
    def test_a_lazy_clone_keeps_the_layout_and_is_independent(self, device, dtype):
        def run(x):
            view = x[1:, ::2].conj()
            first, second = view._lazy_clone(), view._lazy_clone()
            first += 1
            x *= 2
            return x, first, second, second.stride(), second.storage_offset()

        self.assertMatchesCpu(run, device, sample(3, 4, dtype=dtype))


class TestDeterministicMode(TestCase):
    def setUp(self):
        super().setUp()
        self.enterContext(DeterministicGuard(True, fill_uninitialized_memory=True))

    @parametrize("dtype", [torch.float32, torch.bfloat16, torch.complex64, torch.int64, torch.bool])
    def test_new_memory_is_filled(self, device, dtype):
        def run(x):
            place = {"dtype": x.dtype, "device": x.device}
            made = torch.empty(2, **place), torch.empty_strided((2, 2), (4, 1), **place)
            liked = (
                torch.empty_like(x),
                x.new_empty(3),
                torch.empty_permuted((2, 3), (1, 0), **place),
            )
            return *made, *liked, x.clone().resize_(5), x.clone().resize_as_(x.new_empty(4))

        self.assertMatchesCpu(run, device, torch.ones(2, dtype=dtype))

    def test_the_fill_can_be_turned_off(self, device):
        with DeterministicGuard(True, fill_uninitialized_memory=False):
            self.assertEqual(torch.empty(2, device=device).tolist(), [0, 0])

    def test_the_fill_overwrites_no_value(self, device):
        def run(x):
            decomposed = F.hardshrink(x), torch.logaddexp2(x, x), torch.renorm(x, 2, 0, 1)
            return torch.empty_like(x).copy_(sample(3, 11)), x.double(), *decomposed

        self.assertMatchesCpu(run, device, sample(3, 11, seed=1))
        self.assertEqual(torch.xlite.from_jax(jnp.arange(3.0)).tolist(), [0, 1, 2])

    def test_an_upload_runs_no_program(self, device):
        self.assertEqual(sample(3).to(device).cpu(), sample(3))
        self.assertEqual(torch.xlite.metrics().executions, 0)


instantiate(TestStorages, globals())
instantiate(TestDeterministicMode, globals())
