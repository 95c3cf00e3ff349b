"""Random programs through XLA round each op once, and are about as exact as the CPU."""

from unittest import mock

import computations
import pytest
import replay
import torch
from computations import Op, Program, Step

from torch_xlite.backends.cpu import buffers, reductions
from torch_xlite.lowering.rules import attention

DEVICE = "xlite:0"
MODES = ("dropped", "kept", "dropped", "cut", "dropped")
CHUNKS, CHUNK = 20, 100

pytestmark = pytest.mark.filterwarnings("ignore")


def check(seed):
    program, mode = computations.generate(seed), MODES[seed % len(MODES)]
    try:
        replay.check(program, mode, DEVICE)
    except Exception as error:
        error.add_note(f"Seed {seed}, {mode}, backward={program.backward}:\n{program}")
        raise


@pytest.mark.parametrize("seed", range(50))
def test_program(seed):
    check(seed)


@pytest.mark.slow
@pytest.mark.parametrize("chunk", range(CHUNKS), ids="chunk{:02}".format)
def test_two_thousand_programs(chunk, subtests):
    for seed in range(chunk * CHUNK, (chunk + 1) * CHUNK):
        with subtests.test(seed=seed):
            check(seed)


def test_sizes_follow_the_constants_of_the_passes_and_rules():
    named = {buffers.MIN_BLANK // 4, reductions.MAX_RUN, attention.MIN_BLOCK}
    assert named <= set(computations.thresholds(4))


def unrounded(x):
    return (x.double() * x.double() - x.double()).to(x.dtype)


def one_gradient_too_many(function):
    return lambda x: function(x) + (x - x.detach()) * 1e-4


EXACT = Op("f({x})", exact=True, sums_gradients=False)
ROUNDED = Op("f({x})", in_range=lambda y, x: y <= 1)
# An op, its right form, a wrong one, and how that shows.
FAULTS = {
    "unrounded_product": (EXACT, lambda x: x * x - x, unrounded, "differ in their bits"),
    "exact_gradient": (EXACT, torch.neg, one_gradient_too_many(torch.neg), "gradient of a0: "),
    "accuracy": (ROUNDED, torch.sin, lambda x: x.sin() * 0.99999, "the error is"),
    "nan": (ROUNDED, torch.exp, lambda x: x.exp().masked_fill(x > 2, torch.nan), "error is inf"),
    "range": (ROUNDED, torch.sign, lambda x: x.sign() * (1 + 2**-23), "leave the range"),
    "gradient": (ROUNDED, torch.sin, one_gradient_too_many(torch.sin), "gradient of a0 in"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_fault_is_noticed(fault):
    op, right, wrong, message = FAULTS[fault]
    steps = [Step("v0", op, "f(a0)", ("a0",))]
    program = Program({"a0": ("normal", (30, 30), torch.float32, 1, 0)}, steps, backward=True)
    with mock.patch.object(computations, "f", right, create=True):
        replay.check(program, "dropped", DEVICE)
        computations.f = lambda x: (right if x.is_cpu else wrong)(x)
        with pytest.raises(AssertionError, match=message):
            replay.check(program, "dropped", DEVICE)
