"""Dtypes that op_db lists for CUDA and not for the CPU, against the CPU in a wider one."""

import itertools

import pytest
import support
import torch
from conformance.samples import map_sample, moved, pull_back, tensors_in
from torch.testing._internal.common_methods_invocations import op_db

pytestmark = pytest.mark.filterwarnings("ignore")

QUICK = {"histc", "abs", "trace", "sigmoid", "nanmean", "fft.rfft", "nn.functional.avg_pool3d"}
HALVES = {torch.float16: torch.float32, torch.complex32: torch.complex64}
WIDER = {torch.bool: {torch.bool: torch.uint8}, torch.bfloat16: {torch.bfloat16: torch.float32}}
WIDER |= dict.fromkeys(HALVES, HALVES)

CASES = [
    pytest.param(
        op, dtype, id=f"{op.full_name}-{dtype}", marks=[] if op.name in QUICK else pytest.mark.slow
    )
    for op in op_db
    if op.dtypes and op.name != "to_sparse"  # The others exist only on CUDA, or are sparse.
    for dtype in sorted(
        {*op.dtypesIfCUDA} - {*op.dtypes} | {*op.backward_dtypesIfCUDA} - {*op.backward_dtypes},
        key=str,
    )
    if dtype in op.dtypesIfCUDA
]

TIERS = {"compiled": torch.xlite.strict, "op by op": support.op_by_op}


def results(op, samples):
    """For each sample, its outputs and then its gradients."""
    outputs = [tensors_in(op(each.input, *each.args, **each.kwargs)) for each in samples]
    inputs = [x for each in samples for x in tensors_in(each) if x.requires_grad]
    return tensors_in(outputs), pull_back(outputs, inputs) if inputs else ()


def shrunk(leaf):
    is_tensor = torch.is_tensor(leaf)
    return (leaf.detach() * 0.125).requires_grad_(leaf.requires_grad) if is_tensor else leaf


def on_cpu(op, samples, wider):
    def widen(leaf):
        if not torch.is_tensor(leaf):
            return wider.get(leaf, leaf) if isinstance(leaf, torch.dtype) else leaf
        return leaf.detach().to(widen(leaf.dtype)).requires_grad_(leaf.requires_grad)

    if op.name in ("nansum", "nanmean"):  # The CPU has these for no complex dtype.
        return results(without_nans(op.name), [map_sample(widen, each) for each in samples])
    return results(op, [map_sample(widen, each) for each in samples])


def without_nans(name):
    def reduce(x, dim=None, keepdim=False):
        total = torch.where(x.isnan(), 0, x).sum(dim, keepdim)
        return total if name == "nansum" else total / (~x.isnan()).sum(dim, keepdim)

    return reduce


@pytest.mark.parametrize("tier", TIERS)
@pytest.mark.parametrize(("op", "dtype"), CASES)
def test_results_and_gradients(op, dtype, tier):
    inexact = dtype.is_floating_point or dtype.is_complex
    gradients = inexact and op.supports_autograd and dtype in op.backward_dtypesIfCUDA
    samples = list(op.sample_inputs("cpu", dtype, gradients))
    if op.name == "nn.functional.rrelu":  # Random streams differ between devices.
        samples = [each for each in samples if not each.kwargs.get("training")]
    if op.name in ("logaddexp", "pow"):  # PyTorch's gradients would overflow float16 on the way.
        samples = [map_sample(shrunk, each) for each in samples]
    samples = samples[:: -(-len(samples) // 3)]
    wider = WIDER.get(dtype, {} if inexact else {dtype: torch.float64})
    narrower = {wide: narrow for narrow, wide in wider.items()}

    expected = itertools.chain(*on_cpu(op, samples, wider))
    torch.xlite.reset_metrics()
    with TIERS[tier]():
        found = results(op, [moved(op, each, "xlite") for each in samples])
        actual = [x.cpu() for x in itertools.chain(*found)]
    assert not torch.xlite.metrics().fallbacks

    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.dtype == narrower.get(theirs.dtype, theirs.dtype)
        wide, rounded = ours.to(theirs.dtype), theirs.detach().to(ours.dtype).to(theirs.dtype)
        # Composites and gradients round after each of their few steps.
        rtol = 8 * torch.finfo(ours.dtype).eps if inexact else 0
        finite = rounded[rounded.isfinite()]
        atol = rtol * finite.abs().max().item() if finite.numel() else 0
        torch.testing.assert_close(wide, rounded, rtol=0, atol=atol, equal_nan=True)


class TestForms(support.TestCase):
    def test_in_place_out_and_foreach(self, device):
        x = torch.complex(*support.sample(2, 5).half())
        expected = x.cfloat().exp().chalf().cdouble()
        y = x.to(device)
        for actual in (
            y.clone().exp_(),
            torch.exp(y, out=y.new_empty(0)),
            torch.exp(y, out=y.new_empty(5, dtype=torch.complex128)),
            torch._foreach_exp([y, y])[1],
        ):
            self.assertEqual(actual.cpu().cdouble(), expected, rtol=0, atol=0)
        self.assertEqual((y.real / 1j).dtype, torch.complex32)

    def test_a_transform_of_float16(self, device):
        x = torch.tensor([1, 2, 3, 4], dtype=torch.float16).to(device)
        with torch.inference_mode():
            for out in (None, x.new_empty(0, dtype=torch.complex32)):
                found = torch.fft.rfft(x, out=out)
                self.assertEqual(found.dtype, torch.complex32)
                self.assertEqual(found.cpu().cfloat().tolist(), [10, -2 + 2j, -2])

    def test_random_slopes_reach_the_gradient(self, device):
        x = torch.full((64,), -1.0, dtype=torch.float16).to(device).requires_grad_()
        y = torch.rrelu(x, 0.1, 0.4, training=True)
        y.sum().backward()
        self.assertEqual(x.grad.cpu(), -y.detach().cpu())
        self.assertGreater(len(y.cpu().unique()), 32)

    def test_other_refusals_stay(self, device):
        integers = torch.zeros(3, dtype=torch.int32, device=device)
        z = torch.zeros(3, dtype=torch.complex32, device=device)
        for call, message in [
            (lambda: integers.histc(0), "bins must be > 0"),
            (lambda: integers.histc(2, 3, 1), "max must be larger than min"),
            (lambda: integers.bool().histc(2), "not implemented for 'Bool'"),
            (lambda: z.expm1(), "not implemented for 'ComplexHalf'"),
            (lambda: z.lerp(z.cfloat(), 0.5), "expected dtype"),
            (lambda: torch.exp(z, out=integers), "can't be cast"),
        ]:
            self.assertRaisesRegex(RuntimeError, message, call)


support.instantiate(TestForms, globals())
