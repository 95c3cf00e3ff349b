"""Which kernel attention takes, and what transforms can do with each."""

import torch
import torch.nn.functional as F
from support import TestCase, instantiate, peak_growth, put, sample
from torch import func
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.common_utils import parametrize


def attend(q, **options):
    return F.scaled_dot_product_attention(q, q, q, **options)


def loss(q):
    return attend(q).square().sum()


class TestAttentionKernels(TestCase):
    def test_the_choice_is_the_cpus(self, device):
        def choices(q):
            mask = q.new_zeros(3, 3)
            calls = [(q, None, 0.0), (q, mask, 0.0), (q, None, 0.5), (q[0], None, 0.0)]
            calls += [(q[..., ::2], None, 0.0), (q, mask[None], 0.0)]
            return [torch._fused_sdp_choice(x, x, x, *rest) for x, *rest in calls]

        self.assertMatchesCpu(choices, device, sample(1, 2, 3, 4))

    def test_per_sample_gradients(self, device):
        self.assertMatchesCpu(func.vmap(func.grad(loss)), device, sample(2, 1, 2, 3, 4))

    def test_the_math_kernel_has_every_derivative(self, device):
        def derivatives(q):
            return (
                func.jvp(attend, (q,), (q,)),
                func.hessian(loss)(q),
                func.jacrev(func.grad(loss))(q),
            )

        with sdpa_kernel(SDPBackend.MATH):
            self.assertMatchesCpu(derivatives, device, sample(1, 1, 2, 2, dtype=torch.float64))

    def test_a_call_that_no_allowed_kernel_takes_is_refused(self, device):
        q = sample(1, 2, 3, 4).to(device)
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            self.assertEqual(attend(q).cpu(), attend(q.cpu()))
            with self.assertRaisesRegex(RuntimeError, "No available kernel"):
                attend(q, dropout_p=0.5)

    @parametrize("masked", [False, True])
    def test_a_large_call_drops_what_the_math_kernel_would(self, device, masked):
        def run():
            torch.xlite.manual_seed(2**63 + 5)
            y = F.scaled_dot_product_attention(*inputs, mask, 0.25, not masked, enable_gqa=True)
            gradients = torch.autograd.grad(y, inputs, inputs[0].detach())
            return y.grad_fn.name(), put((y, gradients, torch.rand(3, device=device)), "cpu")

        shapes = enumerate([(8, 2100), (2, 2000), (2, 2000)])
        inputs = [sample(1, *shape, 4, seed=i).to(device).requires_grad_() for i, shape in shapes]
        mask = (sample(2100, 2000) > -1).to(device) if masked else None
        (name, blocked), growth = peak_growth(run)
        self.assertLess(growth, 2**25)
        with sdpa_kernel(SDPBackend.MATH):
            other, plain = run()
        self.assertNotEqual(name, other)
        self.assertEqual(blocked, plain)
        with self.assertRaisesRegex(RuntimeError, "key and value must have one shape"):
            F.scaled_dot_product_attention(*[inputs[0]] * 2, inputs[0][:, :, 1:], dropout_p=0.25)

    def test_the_fused_op_has_the_cpus_layouts_and_checks(self, device):
        fused = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu

        def run(x):
            q = x.transpose(1, 2)
            results = fused(q, q, q)
            return *results, *torch.autograd.grad(results[0].sum(), q)

        x = sample(2, 3, 2, 4)
        self.assertMatchesCpu(run, device, x.clone().requires_grad_(), exact_stride=True)
        with self.assertRaisesRegex(RuntimeError, "do not support dropout"):
            fused(*[x.to(device)] * 3, 0.5)


instantiate(TestAttentionKernels, globals())
