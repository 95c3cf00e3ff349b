"""Making tensors, and the kinds of tensor that xlite does not have."""

import numpy as np
import support
import torch
from torch.testing._internal.common_utils import parametrize

MAKERS = {
    "from_data": lambda **on: [
        torch.tensor([[1, 2.5], [True, -1]], **on),
        torch.tensor(2**63 - 1, **on),
        torch.tensor([], **on),
        torch.as_tensor(np.arange(6, dtype=np.int16).reshape(2, 3).T, **on),
        torch.scalar_tensor(1j, dtype=torch.complex128, **on),
    ],
    "filled": lambda **on: [
        torch.zeros(2, 0, 3, **on),
        torch.ones((), dtype=torch.bool, **on),
        torch.full([2], 2**53 + 1, **on),
        torch.full([2], -1, dtype=torch.uint8, **on),
        torch.full([2], -torch.inf, dtype=torch.bfloat16, **on),
        torch.eye(2, 3, dtype=torch.int8, **on),
    ],
    "like": lambda **on: [
        torch.zeros_like(torch.ones(2, 3, 4, **on).permute(2, 0, 1)),
        torch.ones_like(torch.empty(2, 3, 4, 5, **on), memory_format=torch.channels_last),
        torch.full_like(torch.ones(3, 1), 7, dtype=torch.int32, **on),
    ],
    "ranges": lambda **on: [
        torch.arange(5, **on),
        torch.arange(0, **on),
        torch.arange(1, -1, -0.3, **on),
        torch.arange(2**60, 2**60 + 3, **on),
        torch.arange(0, 1000, 7, dtype=torch.float16, **on),
        torch.tril_indices(4, 3, -1, **on),
        torch.triu_indices(3, 4, 1, dtype=torch.int32, **on),
    ],
    "spaces": lambda **on: [
        torch.linspace(-1, 2, 7, **on),
        torch.linspace(3, 9, 1, **on),
        torch.linspace(0, 10, 4, dtype=torch.int64, **on),
        torch.linspace(1j, 2, 3, **on),
        torch.logspace(0, 3, 4, dtype=torch.int32, **on),
        torch.logspace(-2, 2, 5, base=2, **on),
        torch.hann_window(8, **on),
    ],
}


class TestCreation(support.TestCase):
    @parametrize("kind", MAKERS)
    def test_matches_cpu(self, device, kind):
        made = MAKERS[kind](device=device)
        self.assertEqual({x.device for x in made}, {torch.device(device)})
        self.assertEqual(made, MAKERS[kind](device="cpu"), exact_stride=True)

    def test_ends_of_linspace_are_exact(self, device):
        ends = torch.linspace(0.1, 0.7, 1001, device=device)[::1000]
        self.assertEqual(ends, torch.tensor([0.1, 0.7]), rtol=0, atol=0)

    def test_new_numbers_compile_nothing(self, device):
        for start in (2, 3, 4):
            made = torch.arange(start, start + 3, device=device)
            made = made + torch.linspace(start, 10, 3, device=device)
            made = made + torch.full([3], start, device=device)
            self.assertEqual(made.tolist(), [3 * start, 2.5 * start + 6, 2 * start + 12])
            self.assertEqual(torch.xlite.metrics().compiles, 1)

    def test_bad_arguments_raise_at_the_call(self, device):
        with self.assertRaisesRegex(RuntimeError, "step must be nonzero"):
            torch.arange(0, 1, 0, device=device)
        with self.assertRaisesRegex(RuntimeError, "without overflow"):
            torch.full([2], 300, dtype=torch.uint8, device=device)
        with self.assertRaisesRegex(RuntimeError, "negative"):
            torch.zeros(-1, device=device)


def dense(device):
    return torch.eye(2, device=device)


REFUSED = {
    "strided nested": [
        lambda device: torch.nested.nested_tensor([dense("cpu")], device=device),
        lambda device: torch.nested.as_nested_tensor([dense(device), dense(device)[:1]]),
        lambda device: torch.nested.nested_tensor([dense("cpu")]).to(device),
    ],
    "quantized": [
        lambda device: torch.quantize_per_tensor(dense(device), 0.1, 0, torch.qint8),
        lambda device: torch.quantize_per_tensor(dense("cpu"), 0.1, 0, torch.qint8).to(device),
        lambda device: torch.empty(2, dtype=torch.qint8, device=device),
    ],
}


class TestRefusals(support.TestCase):
    strict = False  # Or the refusal could be that of the CPU fallback.

    @parametrize("kind", REFUSED)
    def test_other_kinds_of_tensor_are_refused(self, device, kind):
        for number, make in enumerate(REFUSED[kind]):
            text = f"xlite does not support {kind} tensors"
            with self.assertRaisesRegex(NotImplementedError, text, msg=f"case {number}"):
                make(device).to_dense() * 2  # PyTorch makes a few without asking the backend.


support.instantiate(TestCreation, globals())
support.instantiate(TestRefusals, globals())
