"""Image ops at the sizes, and in the company, that PyTorch's small samples never reach."""

import copy
import math
import re

import support
import torch
import torch.nn.functional as F
from support import filled, sample
from torch import nn
from torch.testing._internal.common_utils import parametrize, subtest

from torch_xlite.graph.tape import tapes


def named(**cases):
    return [subtest(case, name=name) for name, case in cases.items()]


def wide(*shape, seed=0):
    """In float64, where the order of a long sum does not show."""
    return sample(*shape, seed=seed, dtype=torch.float64).requires_grad_()


def with_gradients(function):
    def both(*inputs):
        result = function(*inputs)
        cotangent = sample(*result.shape, seed=9).to(result)
        return result, torch.autograd.grad(result, inputs, cotangent)

    return both


def stablehlo(function):
    torch.xlite.synchronize()
    with torch.xlite.explain() as report:
        function().cpu()
    return report.stablehlo(0)


def activate(x):
    return F.hardswish(F.relu(x) - 0.5)


# Each convolution, with the shapes of its input and weight.
LARGE = named(
    dense=(lambda *a: F.conv2d(*a, padding=1), (5, 16, 20, 18), (12, 16, 3, 3)),
    one_image=(lambda *a: F.conv2d(*a, (2, 1), (3, 0), (1, 2)), (1, 8, 60, 50), (12, 8, 5, 3)),
    grouped=(lambda *a: F.conv2d(*a, groups=3), (4, 24, 20, 20), (12, 8, 3, 3)),
    depthwise=(lambda *a: F.conv2d(*a, 2, 2, 2, 12), (4, 12, 80, 75), (12, 1, 3, 3)),
    wide_depthwise=(lambda *a: F.conv2d(*a, 1, 3, 1, 12), (3, 12, 20, 20), (12, 1, 7, 7)),
    pointwise=(lambda *a: F.conv2d(*a, 2), (4, 64, 31, 30), (12, 64, 1, 1)),
    few_places=(lambda *a: F.conv2d(*a, 2, 1), (2, 256, 5, 6), (12, 256, 3, 3)),
    line=(lambda *a: F.conv1d(*a, 2, 2), (3, 16, 500), (12, 16, 5)),
    volume=(lambda *a: F.conv3d(*a, 1, 1), (2, 4, 6, 10, 9), (12, 4, 3, 3, 3)),
    transposed=(lambda *a: F.conv_transpose2d(*a, 2, 1, 1, 2), (3, 32, 12, 13), (32, 6, 3, 3)),
    transposed_line=(lambda *a: F.conv_transpose1d(*a, 4, 1), (2, 32, 200), (32, 12, 6)),
)

BETWEEN = named(
    elementwise=lambda x: activate(x) * x.mean((2, 3), keepdim=True).sigmoid() + x,
    batch_norm=lambda x: F.batch_norm(x, None, None, training=True),
    group_norm=lambda x: F.group_norm(x, 2),
    max_pool=lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    avg_pool=lambda x: F.avg_pool2d(x, (2, 3), 2, 1),
    resize=lambda x: F.interpolate(x, (9, 5), mode="bilinear"),
    enlarge=lambda x: F.avg_pool2d(F.interpolate(x, scale_factor=(2, 4)), 2),
    pad=lambda x: F.pad(F.pad(x, (1, 2, 3, 0), "reflect"), (0, 1, 2, -1)).flip(2),
)

SCRAMBLED = named(
    join=lambda x: torch.cat([x, x.exp()], 3),
    views=lambda x: x[:, :, 1:, ::2] + x.mT[:, 1:2, :5, :4],
    shuffles=lambda x: F.pixel_unshuffle(F.pixel_shuffle(F.channel_shuffle(x, 2), 2), 2),
    tokens=lambda x: F.layer_norm(x.flatten(2).mT, [4]).mT.reshape(x.shape),
    instance_norm=F.instance_norm,
    softmax=lambda x: x.softmax(1) + x.amax(2, keepdim=True),
)


class TestConvolution(support.TestCase):
    @parametrize("case", LARGE)
    def test_large(self, device, case):
        function, image, weight = case
        inputs = [sample(*shape).requires_grad_() for shape in (image, weight, (12,))]
        actual = with_gradients(function)(*support.put(inputs, device))
        expected = with_gradients(function)(*(x.double() for x in inputs))
        for ours, exact in zip((actual[0], *actual[1]), (expected[0], *expected[1])):
            self.assertEqual(
                ours.cpu(), exact.float(), rtol=0, atol=1e-5 * exact.abs().max().item()
            )

    @parametrize(
        "dtype", [torch.bfloat16, torch.float16, torch.float64], name_fn=lambda d: str(d)[6:]
    )
    def test_large_in_other_dtypes(self, device, dtype):
        # Sums of a few small integers are exact in every dtype.
        x, w, b = (
            sample(*s).round().to(dtype).requires_grad_()
            for s in [(4, 8, 16, 16), (8, 8, 3, 3), (8,)]
        )

        def step(x, w, b):
            y = F.conv2d(x, w, b, padding=1)
            return y, torch.autograd.grad(y, (x, w, b), x.detach().roll(5, 1).sign())

        self.assertMatchesCpu(step, device, x, w, b)

    def test_only_large_ones_call_aten(self, device):
        w = sample(8, 8, 3, 3).to(device)
        small, large = (sample(2, 8, size, size).to(device) for size in (4, 64))
        self.assertNotIn("xlite_aten", stablehlo(lambda: F.conv2d(small, w)))
        self.assertIn("xlite_aten", stablehlo(lambda: F.conv2d(large, w)))

    def test_channels_last_keeps_its_strides(self, device):
        x = wide(6, 8, 20, 20).contiguous(memory_format=torch.channels_last)
        function = with_gradients(F.conv2d)
        self.assertMatchesCpu(function, device, x, wide(8, 8, 3, 3), exact_stride=True)

    def test_errors_name_the_whole_batch(self, device):
        x, w = torch.ones(7, 3, 5, 5, device=device), torch.ones(2, 4, 3, 3, device=device)
        with self.assertRaisesRegex(RuntimeError, r"expected input\[7, 3, 5, 5\] to have 4"):
            F.conv2d(x, w)

    def test_traced_module(self, device):
        x, module = sample(2, 3, 5, 5), filled(nn.Conv2d(3, 2, 3))
        expected = module(x)
        self.assertEqual(torch.jit.trace(module, x).to(device)(x.to(device)).cpu(), expected)


class TestBetweenConvolutions(support.TestCase):
    @parametrize("between", BETWEEN + SCRAMBLED)
    def test_values(self, device, between):
        function = with_gradients(lambda x, w: F.conv2d(between(F.conv2d(x, w)), w))
        self.assertMatchesCpu(function, device, wide(3, 4, 7, 8), wide(4, 4, 2, 2, seed=1) / 4)

    @parametrize("between", BETWEEN)
    def test_images_stay_channels_last(self, device, between):
        x, w = wide(3, 4, 7, 8).to(device), wide(4, 4, 2, 2).to(device)

        def gradient():
            return torch.autograd.grad(F.conv2d(between(F.conv2d(x, w)), w).square().sum(), w)[0]

        # The input is the only batch of images to be transposed.
        moved = re.findall(r"stablehlo.transpose .*: \(tensor<(3x\w+)>", stablehlo(gradient))
        self.assertEqual({shape for shape in moved if "x1x1x" not in shape}, {"3x4x7x8xf64"})

    def test_a_residual_network_trains(self, device):
        layers = nn.Conv2d(3, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(True), nn.MaxPool2d(2)
        block = nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU6()
        original = filled(nn.ModuleList([nn.Sequential(*layers), nn.Sequential(*block)])).double()

        def train(x):
            stem, block = model = copy.deepcopy(original).to(x.device)
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for _ in range(2):
                optimizer.zero_grad()
                (block(y := stem(x)) + y).mean((2, 3)).square().mean().backward()
                optimizer.step()
            return model.state_dict(), stem.eval()(x)

        self.assertMatchesCpu(train, device, wide(8, 3, 24, 24))


class TestBatchNorm(support.TestCase):
    def test_running_stats_move_when_the_output_is_unused(self, device):
        def step(x):
            norm = nn.BatchNorm1d(3, momentum=0.25).to(x.device)
            norm(x)
            return norm.state_dict()

        self.assertMatchesCpu(step, device, sample(5, 3))

    def test_evaluation_writes_only_its_result(self, device):
        norm, x = nn.BatchNorm1d(3).to(device).eval(), sample(5, 3).to(device)
        y = norm(x)
        self.assertEqual([len(entry[0].written) for entry in tapes[0].entries], [1])
        self.assertEqual(y.cpu(), norm.cpu()(x.cpu()))

    def test_a_large_mean_does_not_swamp_the_variance(self, device):
        x = sample(8, 2, 64, 64) + 1000
        actual = F.batch_norm(x.to(device), None, None, training=True)
        self.assertEqual(actual.std().item(), 1, atol=1e-3, rtol=0)


class TestPoolsAndResizing(support.TestCase):
    @parametrize(
        "pool",
        named(
            small=lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True),
            dilated=lambda x: F.max_pool2d(x, 3, 1, 1, 2, return_indices=True),
            wide=lambda x: F.max_pool2d(x, 5, 1, 2, return_indices=True),
            adaptive=lambda x: F.adaptive_max_pool2d(x, (4, 5), return_indices=True),
        ),
    )
    def test_ties_nans_and_infinities(self, device, pool):
        x = sample(2, 3, 9, 11).round()
        x[0, 0], x[0, 1, ::2, 1::3], x[0, 2, :3] = -math.inf, math.nan, -math.inf

        def both(x):
            return pool(x), with_gradients(lambda x: pool(x)[0])(x)

        self.assertMatchesCpu(both, device, x.requires_grad_())

    @parametrize(
        "function",
        named(
            wide_average=lambda x: F.avg_pool2d(x, (11, 9), 2, 4, True, False),
            uneven_average=lambda x: F.adaptive_avg_pool2d(x, (3, 50)),
            wide_edges=lambda x: F.pad(x, (70, 3, -2, 1), "replicate"),
            enlarge=lambda x: F.interpolate(x, scale_factor=(9.3, 2.05), mode="bicubic"),
            nearest=lambda x: F.interpolate(x, scale_factor=(7.7, 0.3)),
            shrink=lambda x: F.interpolate(x, (3, 30), mode="bilinear", antialias=True),
            patches=lambda x: F.fold(F.unfold(x, 9, 2, 3, 2), (20, 30), 9, 2, 3, 2),
        ),
    )
    def test_wide_windows(self, device, function):
        self.assertMatchesCpu(with_gradients(function), device, wide(2, 2, 20, 30))

    def test_a_nan_reaches_only_its_own_windows(self, device):
        x = sample(1, 1, 7, 7)
        x[..., 0, 0] = math.nan

        def pools(x):
            return F.avg_pool2d(x, 3, 2, 1), F.adaptive_avg_pool2d(x, 5), F.unfold(x, 3, 1, 2)

        self.assertMatchesCpu(pools, device, x)

    def test_unpooling_checks_its_indices(self, device):
        x, indices = (
            torch.ones(1, 1, 1, 1, device=device),
            torch.full((1, 1, 1, 1), 4, device=device),
        )
        with self.assertRaisesRegex(RuntimeError, "invalid max index: 4"):
            F.max_unpool2d(x, indices, 2).cpu()

    @parametrize("space", [(64, 64), (16, 16, 16)], name_fn=lambda space: f"{len(space)}d")
    def test_large_grid(self, device, space):
        function = with_gradients(
            lambda x, grid: F.grid_sample(x, grid, "bilinear", "reflection", False)
        )
        self.assertMatchesCpu(function, device, wide(3, 4, *space), wide(3, *space, len(space)))


for suite in (TestConvolution, TestBetweenConvolutions, TestBatchNorm, TestPoolsAndResizing):
    support.instantiate(suite, globals())
del suite


def test_the_gradient_of_a_padding_that_leaves_nothing():
    def gradient(device):
        x = torch.ones(1, 1, 1, 1, 1, device=device, requires_grad=True)
        return torch.autograd.grad(F.pad(x, (1, -2, 0, 0, 0, 1), "replicate").sum(), x)[0].cpu()

    with torch.xlite.strict():
        assert torch.equal(gradient("xlite"), gradient("cpu"))
