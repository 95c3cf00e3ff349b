"""`out=` tensors, and in-place forms, whose shape or dtype is not the result's."""

import support
import torch
from support import sample


class TestOut(support.TestCase):
    def test_a_range_fills_any_shape(self, device):
        def ranges(x):
            fills = [
                lambda out: torch.arange(6, out=out),
                lambda out: torch.arange(2, 14, 2, out=out),
                lambda out: torch.linspace(0, 5, 6, out=out),
                lambda out: torch.linspace(x[0, 0], x[1, 1], 6, out=out),
                lambda out: torch.logspace(0, 5, 6, 2, out=out),
                lambda out: torch.ops.aten.range.out(1, 6, 1, out=out),
            ]
            single = torch.arange(3, 4, out=x.new_empty(())), torch.linspace(2, 3, 1, out=x[0, 2])
            return [fill(out.clone()) for fill in fills for out in (x, x.T)], single

        self.assertMatchesCpu(ranges, device, sample(2, 3))

    def test_a_resized_out_has_the_cpus_strides(self, device):
        def strides(x, thin):
            x, thin = x[:, :, ::2].permute(2, 0, 1), thin[..., ::2].permute(1, 2, 3, 0)
            ops = [torch.exp, torch.sinc, lambda y, out: torch.add(y, y, out=out)]
            return [op(y, out=y.new_empty(0)).stride() for op in ops for y in (x, thin, x[:, :0])]

        self.assertMatchesCpu(strides, device, sample(2, 3, 8), sample(1, 1, 4, 12))

    def test_a_result_is_rounded_to_its_own_dtype_first(self, device):
        def run(x, y, z):
            def wide():
                return torch.empty_like(x, dtype=torch.float64)

            ops = torch.add, torch.sub, torch.mul, torch.div, torch.atan2
            return (
                [op(x, y, out=wide()) for op in ops],
                torch.add(x * 0 + 33000, 33000, out=wide()),
                torch.ops.aten.leaky_relu_backward(x, y, 0.375, False, grad_input=wide()),
                torch.sigmoid(x, out=wide()),
                torch.lgamma(x, out=wide()),
                torch.abs(torch.complex(x, y), out=wide()),
                torch.mul(x.bfloat16(), y.bfloat16(), out=torch.empty_like(x)),
                torch.mul(x.char() + 100, 3, out=wide()),
                torch.mul(x.chalf(), y.chalf(), out=wide().cdouble()),
                torch.cat([z[:8].long() + 2**30, z[8:]], out=wide()),
                x.clone().add_(z),
                z.clone().mul_(x),
                x.clone().div_(z.double()),
            )

        x, y = sample(2, 16, dtype=torch.float16)
        z = torch.arange(1.0, 17)
        self.assertMatchesCpu(run, device, x, y, z, rtol=0, atol=0)


support.instantiate(TestOut, globals())
