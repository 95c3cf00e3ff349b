"""Lengths that change share padded programs, and what lies in the padding reaches no result."""

import random
from unittest import mock

import numpy as np
import pytest
import support
import torch
import torch.nn.functional as F
from support import put, sample

from torch_xlite.compiler import buckets
from torch_xlite.graph.tape import tapes
from torch_xlite.ir import layout

DEVICE = "xlite"


def poison(dtype):
    return True if dtype.kind == "b" else 99 if dtype.kind in "iu" else np.nan


@pytest.fixture(autouse=True)
def padding():
    """Pad from the second length on, as the portable backend may, and poison each read."""
    read = layout.read

    def poisoned(value, where, site=0):
        tensor = read(value, where, site)
        return where.extent(site[1:]).fill(tensor, poison) if isinstance(site, tuple) else tensor

    torch.xlite.synchronize()
    support.forget_programs()
    with (
        torch.xlite.strict(),
        mock.patch.object(buckets, "NEIGHBOURS", 1),
        mock.patch.object(type(tapes[0].backend), "pads", True),
        mock.patch.object(layout, "read", poisoned),
    ):
        yield
    support.forget_programs()


def compiles(function):
    before = torch.xlite.metrics().compiles
    function()
    return torch.xlite.metrics().compiles - before


def places(x, high=None, count=None):
    """Indices with repeats, computed where `x` is."""
    return torch.arange(count or x.shape[1], device=x.device) * 5 % (high or x.shape[1])


def compare(function, *inputs):
    def run(device):
        tensors = put([x.requires_grad_() for x in inputs], device)
        outputs = torch.utils._pytree.tree_leaves(function(*tensors))
        real = [y for y in outputs if y.requires_grad]
        grads = torch.autograd.grad(real, tensors, [y.detach() for y in real]) if real else ()
        return [y.detach().cpu() for y in (*outputs, *grads)]

    torch.testing.assert_close(run(DEVICE), run("cpu"), rtol=1e-4, atol=1e-4)


def written(x):
    y = x.clone()
    y[:, 1:, ::2] = x[:, :-1, 1::2] * 2
    y[:, -1].add_(1)
    y.transpose(0, 1)[:-1:2].mul_(3)
    return y


def attend(x, **options):
    q = x.view(2, -1, 2, 2).transpose(1, 2)
    return F.scaled_dot_product_attention(q[:, :, options.pop("skip", 0) :], q, q * 2, **options)


def triangle(x):
    return torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).tril()


def table(x, *shape):
    return torch.arange(np.prod(shape), device=x.device).view(shape).to(x.dtype).sin()


# Each keeps the shape (2, length, 4), so that they can be chained.
STEPS = {
    "arithmetic": lambda x: (x * x[:, :1] + x[0]).tanh() / (x.abs() + 1),
    "activations": lambda x: F.gelu(x) + F.silu(x).relu() + x.sigmoid(),
    "writes": written,
    "linear": lambda x: F.linear(x, table(x, 4, 4), table(x, 4)),
    "products": lambda x: (x @ x.mT).softmax(-1) @ x,
    "log_softmax": lambda x: x.log_softmax(1) + x.logsumexp(1, True),
    "means": lambda x: x - x.mean(1, True) + x.sum((0, 1)) / 9 + x.mean(),
    "moments": lambda x: x / (1 + x.std(1, keepdim=True)) + x.var() + x.norm(dim=1, keepdim=True),
    "extremes": lambda x: x + x.amax(1, True) - x.min(1, True).values + x.max(),
    "scans": lambda x: x.cumsum(2) + x.detach().cumsum(1) / 9,
    "layer_norm": lambda x: F.layer_norm(x, [4], x[0, 0], x[1, 0]),
    "batch_norm": lambda x: F.batch_norm(x.mT, None, None, x[0, 0], training=True).mT.contiguous(),
    "causal": lambda x: attend(x, is_causal=True).transpose(1, 2).reshape(x.shape),
    "masked": lambda x: attend(x, attn_mask=triangle(x)).transpose(1, 2).reshape(x.shape),
    "cat": lambda x: torch.cat([x[:, 3:], x[:, :1] * 2, x[:, 1:3]], 1),
    "pad": lambda x: F.pad(x, (0, 0, 2, 1), value=3)[:, 1:-2] + F.pad(x[:, 1:], (0, 0, 0, 1)),
    "select": lambda x: x.index_select(1, places(x)) + x[:, -1 - places(x)],
    "gather": lambda x: x.gather(1, places(x)[None, :, None].expand(x.shape)),
    "scatter": lambda x: x.scatter_add(1, places(x)[None, :, None].expand(x.shape), x),
    "index_add": lambda x: x.index_add(1, places(x), x).index_fill(1, places(x)[-1:], 2),
    "embedding": lambda x: F.embedding(places(x), x[0]) + F.embedding(places(x, 3), x[1, :3]) + x,
    "masks": lambda x: torch.where(x > 0, x, x.flip(2).roll(1, 0)).masked_fill(x > 1, 0),
    "integers": lambda x: x + (places(x) // (places(x) + 1) + 7 % (places(x) + 1))[:, None],
    "repeat": lambda x: x[:, :, :2].repeat(1, 1, 2) + x.mT.reshape(x.shape),
}
ENDS = {
    "loss": lambda x: F.cross_entropy(x.view(-1, 4), places(x, 4).repeat(2), ignore_index=1),
    "over_lengths": lambda x: F.cross_entropy(x[:, :, 0], places(x)[-2:], reduction="none"),
    "decoding": lambda x: attend(x, skip=-1),
    "squares": lambda x: F.mse_loss(x[0], x[1]),
    "searches": lambda x: (x.argmax(), x.argmin(1), (x < 9).all(), (x > 9).any(1), *x.aminmax()),
    "ranks": lambda x: (*x.sort(2), *x.topk(2, 2), x.detach().prod(1), x.norm(-1, 1)),
    "convolution": lambda x: F.conv1d(x.transpose(0, 1), table(x, 3, 2, 2)),
    "half_sums": lambda x: x.bfloat16().index_add(1, places(x), x.new_ones(x.shape).bfloat16()) > 2,
    "put": lambda x: x[0].index_put((-1 - places(x, 3)[:3],), x[1, :3]),
    "stack": lambda x: torch.stack([x, x * 2], 2).flatten(1),
}


@pytest.mark.parametrize("name", STEPS | ENDS)
def test_one_program_serves_a_bucket(name):
    def run(length):
        compare((STEPS | ENDS)[name], sample(2, length, 4, seed=length))

    run(21), run(24)
    assert compiles(lambda: [run(length) for length in (23, 25, 28)]) == 0


def check_chain(seed):
    choice = random.Random(seed)
    names = [*choice.choices(list(STEPS), k=3), choice.choice(list(ENDS | STEPS))]

    def chain(x):
        for name in names:
            x = (STEPS | ENDS)[name](x.contiguous())
            x = x.cpu().to(x.device) if name == names[1] and seed % 3 == 0 and name in STEPS else x
        return x

    first = choice.randint(6, 40)
    for length in (first, first + 1, *choice.sample((4, 15, 16, 17, 31, 32, 33, 64), 2)):
        try:
            compare(chain, sample(2, length, 4, seed=seed).double())
        except Exception as error:
            error.add_note(f"{names} at length {length}")
            raise


@pytest.mark.parametrize("seed", range(4))
def test_chain(seed):
    check_chain(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(4, 100))
def test_more_chains(seed):
    check_chain(seed)


def test_a_growing_cache_compiles_once_for_each_doubling():
    def grow(steps):
        for _ in range(steps):
            caches[:] = [torch.cat([x, x.mean(1, True)], 1) for x in caches]
            torch.xlite.synchronize()

    caches = [sample(2, 20, 3), sample(2, 20, 3).to(DEVICE)]
    grow(4)
    assert compiles(lambda: grow(110)) == 3
    torch.testing.assert_close(caches[1].cpu(), caches[0])


def test_two_lengths_that_change_apart():
    def run(rows, columns):
        x = sample(rows, columns, 2)
        compare(lambda x: (x.exp().view(columns, rows, 2) * 2).softmax(0).mean(1), x)

    for sizes in ((20, 23), (21, 24), (25, 25), (24, 19)):
        run(*sizes)
    assert compiles(lambda: run(30, 17)) == 0


@pytest.mark.parametrize(
    "draw",
    [torch.rand_like, torch.randn_like, F.dropout, torch.bernoulli, torch.poisson],
    ids=lambda draw: draw.__name__,
)
def test_draws_keep_their_places_in_the_stream(draw):
    def run(length):
        torch.xlite.manual_seed(length)
        return draw(sample(3, length, 2).sigmoid().to(DEVICE)).cpu()

    with mock.patch.object(buckets, "NEIGHBOURS", 9):
        expected = run(25)
    support.forget_programs()
    run(21), run(22)
    assert compiles(lambda: torch.testing.assert_close(run(25), expected, rtol=0, atol=0)) == 0


def test_an_index_into_the_padding_is_an_error_that_names_the_true_size():
    def run(length, index):
        x, place = torch.zeros(length).to(DEVICE), torch.tensor([index - 1]).to(DEVICE)
        x[place + 1] = torch.ones(1).to(DEVICE)
        return x

    for length in (21, 22):
        assert run(length, length - 1).sum().item() == 1
    x = run(25, 25)
    with pytest.raises(IndexError, match="index 25 is out of bounds for dimension 0 with size 25"):
        x.sum().item()
    assert x.cpu().tolist() == [0] * 25


def test_an_op_that_declines_is_compiled_for_each_length():
    def run(length):
        compare(lambda x: x.sort(1).values + x.median(), sample(2, length))

    run(21), run(22)
    assert compiles(lambda: run(23)) > 0


def test_masked_assignment_needs_no_program_for_each_count():
    def run(count):
        x, y, mask = sample(40, 3), sample(40, 3, seed=1), torch.arange(40) * 7 % 40 < count

        def assign(x, y, mask):
            x[mask] = y[mask] * 2
            return x.cpu()

        assert torch.equal(assign(*put((x, y, mask), DEVICE)), assign(x, y, mask))

    with mock.patch.object(type(tapes[0].backend), "pads", False):
        run(17), run(18), run(19)
        assert compiles(lambda: [run(count) for count in range(20, 32)]) == 0


def test_deterministic_mode_pads_nothing_that_rounds():
    def run(length):
        sample(length, 3).to(DEVICE).sum(0).cpu()

    torch.use_deterministic_algorithms(True)
    try:
        assert compiles(lambda: [run(length) for length in range(21, 25)]) == 4
    finally:
        torch.use_deterministic_algorithms(False)


def test_a_length_that_keeps_coming_gets_a_program_of_its_own():
    def run(length):
        assert torch.ones(length, device=DEVICE).sum().item() == length

    run(21), run(22)
    assert compiles(lambda: [run(23) for _ in range(20)]) == 0
    assert compiles(lambda: [run(23) for _ in range(1000)]) == 1
