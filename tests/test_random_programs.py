"""Random programs of views and writes give the CPU's bytes, strides and aliasing in every tier.

They hold small whole numbers, so they say nothing of rounding: test_random_computations.py does.
Op by op, ATen computes on both sides, which tests the tape and the layouts but not XLA.
"""

import os
import random

import pytest
import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from support import deciding, forget_programs, op_by_op, replayed
from twins import Twins, random_steps, run

from torch_xlite.backends.cpu import buffers, restate, spares, updates
from torch_xlite.compiler import blocks, buckets, cache
from torch_xlite.graph import tape

DEVICE = "xlite:0"
SMALL, LARGE = 5, 44  # Sides. Beyond 1,024 elements, programs for the CPU take other forms.

pytestmark = pytest.mark.filterwarnings("ignore:This line has had")


class Programs(RuleBasedStateMachine):
    """Hypothesis shrinks a program that fails to the few steps that matter."""

    def __init__(self):
        super().__init__()
        self.twins = Twins(DEVICE)

    @rule(name=st.sampled_from(Twins.STEPS), seed=st.integers(0, 2**32))
    def step(self, name, seed):
        self.twins.step(name, seed)

    def teardown(self):
        self.twins.check()


@pytest.fixture(autouse=True)
def fresh_start():
    forget_programs()
    torch.xlite.reset_metrics()
    yield
    assert not torch.xlite.metrics().fallbacks


def run_with_variants(seeds, side):
    """Each program twice, so that the second finds the plans and programs of the first."""
    for seed in seeds:
        for variant in range(2):
            try:
                run(random_steps(seed), DEVICE, side=side, variant=variant)
            except Exception as error:
                error.add_note(f"seed {seed}, side {side}, variant {variant}")
                raise


@pytest.mark.parametrize(
    ("tier", "examples"), [(op_by_op, 100), (replayed, 50), (torch.xlite.strict, 15)]
)
def test_state_machine(tier, examples):
    chosen = settings(
        max_examples=examples,
        stateful_step_count=25,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    with tier():
        run_state_machine_as_test(Programs, settings=chosen)


@pytest.mark.parametrize("side", [SMALL, LARGE])
@pytest.mark.parametrize(
    ("tier", "programs"), [(op_by_op, 60), (replayed, 30), (torch.xlite.strict, 15)]
)
def test_repeats_with_other_offsets_and_numbers(tier, programs, side):
    with tier():
        run_with_variants(range(programs), side)


def test_an_update_computed_from_other_places_of_its_own_storage():
    with torch.xlite.strict():
        run_with_variants([7058], LARGE)


def test_a_conjugate_view_of_memory_that_was_never_written():
    with torch.xlite.strict():
        run_with_variants([1091], LARGE)


def test_with_cuts_everywhere(monkeypatch):
    monkeypatch.setattr(tape, "MAX_OPS", 2)
    with torch.xlite.strict():
        run_with_variants(range(100, 105), SMALL)


@pytest.fixture
def large_forms(monkeypatch):
    """Gives arrays of any size what programs do for those of a megabyte."""
    for module, name in [(buffers, "MIN_BLANK"), (updates, "MIN_BYTES"), (spares, "MIN_BYTES")]:
        monkeypatch.setattr(module, name, 1)
    monkeypatch.setattr(spares, "MIN_TOTAL_BYTES", 1)
    monkeypatch.setattr(restate, "MAX_BREADTH_FIRST_BYTES", 0)


@pytest.mark.parametrize("programs", [10, pytest.param(400, marks=pytest.mark.slow)])
def test_with_the_forms_of_large_arrays(large_forms, programs):
    with torch.xlite.strict():
        run_with_variants(range(300, 300 + programs), SMALL)


@pytest.mark.parametrize("programs", [15, pytest.param(500, marks=pytest.mark.slow)])
def test_with_a_switch_of_tier_at_any_op(programs):
    coin = random.Random(0).random
    with deciding(lambda: coin() < 0.5, lambda: coin() < 0.3):
        run_with_variants(range(150, 150 + programs), SMALL)
    assert torch.xlite.metrics().interpreted > 0 < torch.xlite.metrics().executions


@pytest.mark.parametrize("programs", [5, pytest.param(200, marks=pytest.mark.slow)])
def test_in_blocks_of_a_few_ops(monkeypatch, programs):
    monkeypatch.setattr(blocks, "MAX_OPS", 3)
    with torch.xlite.strict():
        run_with_variants(range(700, 700 + programs), SMALL)


@pytest.mark.parametrize("programs", [8, pytest.param(200, marks=pytest.mark.slow)])
def test_with_sides_that_change_and_are_padded(monkeypatch, programs):
    monkeypatch.setattr(tape, "MAX_OPS", 4)
    monkeypatch.setattr(buckets, "NEIGHBOURS", 1)
    monkeypatch.setattr(type(tape.tapes[0].backend), "pads", True)
    with torch.xlite.strict():
        for seed in range(900, 900 + programs):
            for side in (SMALL, SMALL + 1, SMALL + 2):
                run(random_steps(seed), DEVICE, side=side, variant=0)
    padded = (o.sizes for g in cache.programs.graphs() for s in g.signatures for o in s.read)
    assert any(sizes is not None for sizes in padded)


def test_loaded_from_disk(monkeypatch, tmp_path):
    monkeypatch.setenv("XLITE_CACHE_DIR", os.fspath(tmp_path / "cache"))
    with torch.xlite.strict():
        for _ in range(2):
            forget_programs()
            run_with_variants(range(200, 205), SMALL)
    assert torch.xlite.metrics().disk_cache_hits >= 5


@pytest.mark.slow
@pytest.mark.parametrize(("programs", "side"), [(1_200, SMALL), (800, LARGE)])
def test_many_programs_through_xla(programs, side):
    with torch.xlite.strict():
        run_with_variants(range(1000, 1000 + programs // 2), side)


@pytest.mark.slow
@pytest.mark.parametrize(("programs", "side"), [(7_000, SMALL), (2_000, LARGE)])
@pytest.mark.parametrize("tier", [op_by_op, replayed])
def test_many_programs_op_by_op(tier, programs, side):
    with tier():
        run_with_variants(range(1000, 1000 + programs // 2), side)
