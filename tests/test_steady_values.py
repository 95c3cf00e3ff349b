"""Weights are cast, packed and folded once, and no write by any route leaves a stale copy."""

import contextlib
import copy
import gc
import io
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support import deciding, filled, forget_programs, put, sample
from torch import nn

from torch_xlite.backends.cpu import host_memory
from torch_xlite.backends.cpu.memo import MAX_KEPT, memo
from torch_xlite.backends.cpu.patterns import convolution
from torch_xlite.runtime import modes


@pytest.fixture(autouse=True)
def derived():
    """Counts what is derived. Small convolutions are packed too."""
    torch.xlite.empty_cache()
    forget_programs()
    with (
        mock.patch.object(convolution, "MIN_PRODUCTS", 1),
        mock.patch.object(host_memory, "_derive", wraps=host_memory._derive) as counted,
        torch.no_grad(),
        deciding(lambda: bool(AT_ONCE), lambda: True),
    ):
        yield counted
    forget_programs()


AT_ONCE = modes.Switch()


class Block(nn.Module):
    def __init__(self, activation=F.relu, **options):
        super().__init__()
        self.convolution, self.activation = nn.Conv2d(8, 8, 3, padding=1, **options), activation
        self.norm = nn.BatchNorm2d(8)
        self.norm.running_mean, self.norm.running_var = sample(8), sample(8, seed=1).abs() + 0.5
        filled(self).eval()

    def forward(self, x):
        return self.activation(x + self.norm(self.convolution(x)))


def run(function, x):
    """The result on xlite, and the names of the ops in its program."""
    with torch.xlite.explain() as report:
        result = function(x.to("xlite")).cpu()
    lines = report.graph(report.records[-1].program).splitlines()[1:-1]
    return result, [line.split(" = ")[1].split("(")[0] for line in lines]


def check(model, reference, x):
    actual, ops = run(model, x)
    torch.testing.assert_close(actual, reference(x), equal_nan=True)
    return ops


@pytest.mark.parametrize("batch", [1, 5])
@pytest.mark.parametrize("activation", [F.relu, F.relu6])
@pytest.mark.parametrize("options", [{}, {"bias": False, "groups": 8}], ids=["dense", "depthwise"])
def test_a_block_is_one_call(options, activation, batch, derived):
    block, x = Block(activation, **options), sample(batch, 8, 9, 7)
    x[0, 0, 1, 1], x[0, 1, 6, 5] = torch.nan, torch.inf
    moved = copy.deepcopy(block).to("xlite")
    for _ in range(3):
        assert check(moved, block, x) == ["packed_convolution"]
    assert derived.call_count == 2


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
@pytest.mark.parametrize(
    "options",
    [{"stride": (2, 1)}, {"padding": (0, 2), "dilation": 2}, {"groups": 2}, {"padding": "same"}],
    ids=str,
)
def test_any_geometry(options, layout):
    layer = filled(nn.Conv2d(4, 6, (3, 1), **options)).to(memory_format=layout)
    ops = check(copy.deepcopy(layer).to("xlite"), layer, sample(2, 4, 9, 8))
    assert ops[0] == "packed_convolution"


UNFUSED = {
    "read twice": lambda b, x: (y := b.convolution(x)).relu() - y,
    "scaled sum": lambda b, x: torch.add(x, b.convolution(x), alpha=2),
    "broadcast sum": lambda b, x: b.convolution(x) + x[:, :1],
    "sum after a clamp": lambda b, x: b.convolution(x).relu() + x,
    "norm after a sum": lambda b, x: b.norm(b.convolution(x) + x),
    "two norms": lambda b, x: b.norm(b.norm(b.convolution(x))),
    "two clamps": lambda b, x: F.hardtanh(b.convolution(x)).relu(),
    "a batch's statistics": lambda b, x: b.norm.train()(b.convolution(x)),
}


@pytest.mark.parametrize("name", UNFUSED)
def test_what_cannot_join_the_call(name):
    block, function = Block(), UNFUSED[name]
    moved = copy.deepcopy(block).to("xlite")
    ops = check(lambda x: function(moved, x), lambda x: function(block, x), sample(2, 8, 5, 5))
    assert ops.count("packed_convolution") == 1 < len(ops)


@pytest.mark.parametrize(
    "name", ["packed_convolution", "folded_norm", "fused_residual", "fused_clamp"]
)
def test_each_can_be_switched_off(name):
    with mock.patch.object(modes, "disabled", {name}):
        assert len(check(Block().to("xlite"), Block(), sample(1, 8, 5, 5))) > 1


def reload(block):
    state = io.BytesIO()
    torch.save({name: value.cpu() + 1 for name, value in block.state_dict().items()}, state)
    block.load_state_dict(torch.load(io.BytesIO(state.getvalue())))


WRITES = {
    "in place": lambda b: b.convolution.weight.mul_(2),
    "data": lambda b: b.convolution.weight.data[1, 2].zero_(),
    "another dtype": lambda b: b.convolution.weight.data.view(torch.int32)[0].zero_(),
    "storage": lambda b: b.convolution.weight.untyped_storage().fill_(0),
    "out": lambda b: torch.neg(b.convolution.bias, out=b.convolution.bias),
    "foreach": lambda b: torch._foreach_add_(list(b.parameters()), 1),
    "upload": lambda b: b.norm.weight.copy_(sample(8, seed=5)),
    "statistics": lambda b: b.norm.running_var.add_(1),
    "replaced": lambda b: setattr(b.norm.bias, "data", b.norm.bias + 1),
    "checkpoint": reload,
}


@pytest.mark.parametrize("tier", [contextlib.nullcontext, AT_ONCE.on], ids=["program", "first"])
@pytest.mark.parametrize("name", WRITES)
def test_a_write_drops_what_was_derived(name, tier):
    block, moved, x = Block(), Block().to("xlite"), sample(1, 8, 5, 5)
    for _ in range(3):
        assert check(moved, block, x) == ["packed_convolution"]
        with tier():
            for each in (block, moved):
                WRITES[name](each)
        torch.xlite.synchronize()


def test_a_write_within_the_program_is_seen():
    block, moved, x = Block(), Block().to("xlite"), sample(1, 8, 5, 5)

    def around_a_write(block):
        return lambda x: (block(x), block.convolution.weight.mul_(0.5), block(x))[2]

    for _ in range(2):
        check(around_a_write(moved), around_a_write(block), x)


def random_network(seed):
    """Convolutions, norms, sums and activations in any order, with some values read twice."""
    choose = random.Random(seed)
    steps = [
        lambda b, x, y: b.convolution(x),
        lambda b, x, y: F.conv2d(F.pad(x, (1, 1, 1, 1)), b.convolution.weight),
        lambda b, x, y: b.norm(x),
        lambda b, x, y: F.batch_norm(x, b.norm.running_mean, b.norm.running_var),
        lambda b, x, y: choose_sum(x, y),
        lambda b, x, y: x.clone().relu_(),
        lambda b, x, y: F.hardtanh(x, -1, 3),
        lambda b, x, y: x.relu(),
    ]
    choose_sum = choose.choice([torch.add, lambda x, y: y + x, lambda x, y: x.clone().add_(y)])
    plan = [(choose.choice(steps), choose.randrange(3), choose.randrange(i + 1)) for i in range(12)]

    def network(blocks, x):
        values = [x]
        for step, block, earlier in plan:
            values.append(step(blocks[block], values[-1], values[earlier]))
        return values[-1] + values[plan[-1][2]]

    return network


@pytest.mark.parametrize(
    "seeds", [range(10), pytest.param(range(10, 300), marks=pytest.mark.slow)], ids=["few", "many"]
)
def test_random_networks(seeds):
    blocks = nn.ModuleList(Block(bias=bool(i)) for i in range(3))
    for block in blocks:  # Values then keep their size, and a clamp leaves most of them.
        block.convolution.weight.div_(4)
    moved, exact = copy.deepcopy(blocks).to("xlite"), copy.deepcopy(blocks).double()
    for seed in seeds:
        network, x = random_network(seed), sample(1 + seed % 3, 8, 5, 6, seed=seed)
        expected = network(exact, x.double())
        errors = [
            (y - expected).norm() for y in (network(moved, x.to("xlite")).cpu(), network(blocks, x))
        ]
        assert errors[0] <= 4 * errors[1] + 2**-23 * expected.norm(), seed


def test_weights_that_learn_are_not_kept(derived):
    model = nn.Sequential(Block(), nn.Flatten(), nn.Linear(200, 200, bias=False)).to("xlite")
    with torch.enable_grad():
        model(sample(1, 8, 5, 5).to("xlite")).sum().backward()
        with torch.autocast("xlite", torch.bfloat16):
            loss = model[2](put(sample(200, 200).requires_grad_(), "xlite") * 2).sum()
        loss.backward()
    torch.xlite.synchronize()
    assert derived.call_count == 0


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_casts_a_weight_once(dtype, derived):
    def infer(layer, x):
        with torch.autocast(x.device.type, dtype):
            return layer(x)

    layer, x = filled(nn.Linear(128, 256)), sample(3, 128)
    moved = copy.deepcopy(layer).to("xlite")
    for count in (1, 2):
        for _ in range(3):
            check(lambda x: infer(moved, x), lambda x: infer(layer, x), x)
        assert derived.call_count == count
        for each in (layer, moved):
            each.weight.neg_()
        torch.xlite.synchronize()


def test_a_cast_of_data_is_not_kept(derived):
    data, weight = sample(200, 128).to("xlite"), sample(128, 4).bfloat16().to("xlite")
    (data.bfloat16() @ weight).cpu()
    data.half().sum().item()
    assert derived.call_count == 0


def test_copies_are_few_and_go_with_their_weights(derived):
    def kept():
        return sum(map(len, memo._of.values()))

    layer = nn.Conv2d(2, 2, 3).to("xlite")
    for size in range(4, 6 + MAX_KEPT):
        run(layer, sample(1, 2, size, size))
    assert kept() == MAX_KEPT
    del layer
    derived.reset_mock()
    gc.collect()
    torch.xlite.synchronize()
    assert kept() == 0
