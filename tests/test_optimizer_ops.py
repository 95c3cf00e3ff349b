"""Foreach ops, fused steps and loss scaling, where PyTorch's databases do not reach."""

import torch
from support import TestCase, instantiate, op_by_op, sample
from torch import nn, optim
from torch.testing._internal.common_utils import parametrize

from torch_xlite.graph.tape import tapes

FUSED = {
    "Adam": lambda weights: optim.Adam(weights, 0.1, weight_decay=0.1, amsgrad=True, fused=True),
    "SGD": lambda weights: optim.SGD(weights, 0.1, momentum=0.9, fused=True),
    "Adagrad": lambda weights: optim.Adagrad(weights, 0.1, lr_decay=0.1, fused=True),
}


class TestForeach(TestCase):
    def test_a_list_is_one_entry(self, device):
        tensors = [sample(3).to(device) for _ in range(20)]
        torch._foreach_mul_(tensors, [float(n) for n in range(20)])
        self.assertEqual(len(tapes[0].entries), 1)
        self.assertEqual(tensors, [sample(3) * n for n in range(20)])

    def test_each_element_has_its_own_dtype_and_strides(self, device):
        def run(*tensors):
            results = torch._foreach_mul(tensors, [1e5, 2, 2.5, True])
            return results, [result.stride() for result in results]

        tensors = sample(3).half() / 100, sample(2, 3).t(), torch.arange(3), torch.tensor(True)
        self.assertMatchesCpu(run, device, *tensors)

    def test_later_elements_see_what_earlier_ones_wrote(self, device):
        def run(a, b):
            torch._foreach_add_([a, a], 1)
            torch._foreach_add_([a, b], [b, a])
            torch._foreach_mul_([b[:2], b[2:]], 2)
            torch._foreach_mul_([b[:2], b[1:3]], 2)
            torch._foreach_mul_([b[::2], b[1::2]], 2)
            torch._foreach_mul_([b[::2], b[::2]], 2)
            return a, b

        self.assertMatchesCpu(run, device, sample(4), sample(4, seed=1))

    def test_a_list_may_span_devices(self, device):
        tensors = [sample(3).to(where) for where in (device, "cpu", "xlite:1")]
        torch._foreach_add_(tensors, 1)
        results = torch._foreach_neg(tensors)
        self.assertEqual([x.device for x in results], [x.device for x in tensors])
        self.assertEqual([x.cpu() for x in results], [-(sample(3) + 1)] * 3)

    def test_autograd_notices_an_update(self, device):
        weight = sample(3).to(device).requires_grad_()
        loss = weight.square().sum()
        with torch.no_grad():
            torch._foreach_add_([weight], 1)
        with self.assertRaisesRegex(RuntimeError, "modified by an inplace operation"):
            loss.backward()

    def test_bad_lists(self, device):
        x = sample(3).to(device)
        with self.assertRaisesRegex(RuntimeError, "same number of tensors"):
            torch._foreach_add([x, x], [x])
        with self.assertRaisesRegex(RuntimeError, "must match the size"):
            torch._foreach_add([x, x], [x, x[:2]])
        with self.assertRaisesRegex(RuntimeError, "can't be cast to the desired output type"):
            torch._foreach_mul_([x, x.long()], 0.5)
        with self.assertRaisesRegex(RuntimeError, "expected to be 0 dim"):
            torch._foreach_mul([x], x)

    def test_clipping(self, device):
        def run(*grads):
            weights = [nn.Parameter(torch.zeros_like(grad)) for grad in grads]
            for weight, grad in zip(weights, grads):
                weight.grad = grad
            total = nn.utils.clip_grad_norm_(weights, 0.5)
            nn.utils.clip_grad_value_(weights, 0.1)
            return total, grads

        self.assertMatchesCpu(run, device, sample(3), sample(2, 4, seed=1).t(), sample(seed=2))


class TestSteps(TestCase):
    def test_foreach_updates_parameters_of_every_layout(self, device):
        def run(*starts):
            weights = [nn.Parameter(start) for start in starts]
            optimizer = optim.AdamW(weights, lr=0.1)
            for _ in range(3):
                optimizer.zero_grad()
                sum((w - 3).square().sum() for w in weights).backward()
                optimizer.step()
            return weights

        self.assertMatchesCpu(run, device, sample(3), sample(2, 4, seed=1).t(), sample(seed=2))

    @parametrize("fused", [False, True])
    def test_scaler_skips_overflowed_steps(self, device, fused):
        weight = nn.Parameter(torch.ones(2, device=device))
        optimizer = optim.SGD([weight], lr=0.25, fused=fused)
        scaler = torch.amp.GradScaler("xlite", init_scale=64.0)
        for slope, after in (([1.0, float("inf")], [1.0, 1]), ([1.0, 2], [0.75, 0.5])):
            optimizer.zero_grad()
            scaler.scale((weight * torch.tensor(slope, device=device)).sum()).backward()
            scaler.step(optimizer)
            scaler.update()
            self.assertEqual(weight, torch.tensor(after))
            self.assertEqual(scaler.get_scale(), 32.0)

    @parametrize("name", FUSED)
    def test_fused_step_with_a_scaler(self, device, name):
        def run(start, slopes):
            weight = nn.Parameter(start)
            optimizer = FUSED[name]([weight])
            scaler = torch.amp.GradScaler(start.device.type, growth_interval=2)
            for slope in slopes:
                optimizer.zero_grad()
                scaler.scale((weight * slope).sum()).backward()
                scaler.step(optimizer)
                scaler.update()
            return weight, weight.grad, optimizer.state[weight], scaler.state_dict()

        slopes = sample(5, 3)
        slopes[1, 2] = torch.nan
        self.assertMatchesCpu(run, device, sample(3, seed=1), slopes)

    def test_scale_does_not_grow_to_infinity(self, device):
        def run(scale, streak, found):
            return torch._amp_update_scale_(scale, streak, found, 2.0, 0.5, 1), streak

        state = torch.tensor(3e38), torch.tensor(0, dtype=torch.int32), torch.tensor(0.0)
        self.assertMatchesCpu(run, device, *state)

    def test_fused_step_refuses_state_of_another_shape(self, device):
        weight = nn.Parameter(sample(3).to(device))
        weight.grad, optimizer = torch.ones_like(weight), FUSED["SGD"]([weight])
        optimizer.state[weight]["momentum_buffer"] = torch.zeros(1, device=device)
        with self.assertRaisesRegex(RuntimeError, "`momentum_buffer_list` that match"):
            optimizer.step()


class TestStepsOpByOp(TestCase):
    strict = False

    @parametrize("form", ["foreach", "fused"])
    def test_step_compiles_nothing(self, device, form):
        def run(*starts):
            weights = [nn.Parameter(start) for start in starts]
            optimizer = optim.AdamW(weights, lr=0.1, **{form: True})
            for _ in range(2):
                sum(w.square().sum() for w in weights).backward()
                nn.utils.clip_grad_norm_(weights, 0.5)
                optimizer.step()
            return weights

        with op_by_op():
            self.assertMatchesCpu(run, device, sample(3), sample(2, 4, seed=1))
        self.assertEqual(torch.xlite.metrics().compiles, 0)


instantiate(TestStepsOpByOp, globals())
instantiate(TestForeach, globals())
instantiate(TestSteps, globals())
