"""Memory, mappings, signatures and programs stay bounded however long a program runs."""

import contextlib
import ctypes
import gc
import itertools
import os
import resource
import sys
import time
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import jax
import pytest
import torch
from support import forget_programs, op_by_op, replayed, run_script

from torch_xlite import _C
from torch_xlite.backends.cpu.buffers import Pool
from torch_xlite.compiler import cache
from torch_xlite.graph import tape
from torch_xlite.ir.signature import signatures

DEVICE = "xlite:0"
MIB = 1 << 20

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc"),
    pytest.mark.filterwarnings("ignore:This line has had"),
]


def resident():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()


def resident_in_use():
    ctypes.CDLL(None).malloc_trim(0)
    return resident()


def mappings():
    return len(Path("/proc/self/maps").read_text().splitlines())


class Usage(NamedTuple):
    resident: int
    mappings: int
    arrays: int
    signatures: int
    compiles: int


def growth(step, count, memory=resident):
    """What the last three quarters of the steps add to the usage."""
    forget_programs()
    usages = []
    for steps in (range(count // 4), range(count // 4, count)):
        for index in steps:
            step(index)
        compiles = torch.xlite.metrics().compiles
        gc.collect()
        live = len(tape.tapes[0].backend.device.client.live_arrays()), len(signatures)
        usages.append(Usage(memory(), mappings(), *live, compiles))
    return Usage(*(after - before for before, after in zip(*usages)))


def assert_flat(grown):
    assert grown.resident < 16 * MIB and grown.mappings < 64 and grown.arrays < 8, grown
    assert grown.signatures <= 0 and grown.compiles == 0, grown


def sizes(quick, long):
    return pytest.mark.parametrize("count", [quick, pytest.param(long, marks=pytest.mark.slow)])


@pytest.fixture(params=[op_by_op, torch.xlite.strict], ids=lambda tier: tier.__name__)
def each_tier(request):
    with request.param():
        yield


@pytest.mark.usefixtures("each_tier")
@sizes(20_000, 1_000_000)
def test_dependent_ops_with_no_read(count, monkeypatch):
    monkeypatch.setattr(tape, "MAX_OPS", min(tape.MAX_OPS, count // 200))
    latest = [torch.zeros(4, dtype=torch.int64, device=DEVICE)]

    def step(index):
        latest[0] = latest[0] + index

    assert_flat(growth(step, count))
    assert latest[0].tolist() == [sum(range(count))] * 4


@pytest.mark.usefixtures("each_tier")
@sizes(200, 10_000)
def test_training_with_a_moving_learning_rate(count):
    model = torch.nn.Linear(4, 2).to(DEVICE)
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, count)

    def step(index):
        optimizer.zero_grad()
        model(torch.randn(8, 4).to(DEVICE)).square().mean().backward()
        optimizer.step()
        schedule.step()

    assert_flat(growth(step, count))
    assert model.weight.abs().max().item() < 0.05


@pytest.mark.parametrize("tier", [contextlib.nullcontext, replayed])
@sizes(400, 20_000)
def test_distinct_shapes(count, tier):
    def step(index):
        assert (torch.ones(index + 1, device=DEVICE) * 2).sum().item() == 2 * index + 2

    # With ever larger tensors, what malloc keeps of freed memory swings by 200 MiB.
    with tier():
        grown = growth(step, count, resident_in_use)
    assert grown.compiles == 0 and grown.mappings < 64 and grown.arrays < 8, grown
    # The cache of plans fills and is emptied.
    assert grown.signatures <= 1 << 14 and grown.resident < 128 * MIB, grown


def compile_a_chain(width):
    x = torch.ones(8, width).to(DEVICE)
    with torch.xlite.strict():
        (x @ x.t()).softmax(1).cumsum(0).tolist()


@sizes(12, 600)
def test_unloaded_programs_give_back_their_mappings(count, monkeypatch):
    monkeypatch.setattr(cache, "MAX_MAPPINGS", 150)
    compile_a_chain(2)
    forget_programs()
    gc.collect()
    gc.disable()  # As some training loops do.
    try:
        before, added = mappings(), []
        for width in range(3, 3 + count):
            compile_a_chain(width)
            added.append(mappings() - before)
    finally:
        gc.enable()
    assert 10 < max(added) <= cache.MAX_MAPPINGS, added


@pytest.mark.usefixtures("each_tier")
def test_deleting_a_tensor_gives_its_memory_back():
    x = torch.ones(32 * MIB, device=DEVICE)
    torch.xlite.synchronize()
    before = resident()
    del x
    torch.xlite.empty_cache()
    assert before - resident() > 120 * MIB


def test_an_idle_device_frees_deleted_tensors_by_itself():
    with torch.xlite.strict():
        x = torch.ones(32 * MIB, device=DEVICE)
        torch.xlite.synchronize()
    slot, deadline = _C.slot(x), time.monotonic() + 60
    assert slot in tape.tapes[0].store.arrays
    del x
    while slot in tape.tapes[0].store.arrays:
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_old_gradients_give_their_buffers_to_the_next_pass():
    blocks = ([torch.nn.Linear(512, 512), *[torch.nn.Tanh()] * 9] for _ in range(24))
    layers = torch.nn.Sequential(*itertools.chain(*blocks)).to(DEVICE)
    made = mock.patch.object(Pool, "_new", autospec=True, side_effect=Pool._new)
    unswept = mock.patch.object(tape.tapes[0], "_collect", lambda: iter(()))
    with torch.xlite.strict(), made as new, unswept:
        for _ in range(3):
            new.reset_mock()
            layers.zero_grad()
            x = torch.ones(128, 512).to(DEVICE)
            assert x.sum().item()  # As models check their masks.
            layers(x).sum().backward()
            assert tape.tapes[0].executor.in_flight.program.stages
            torch.xlite.synchronize()
    assert new.call_count == 0


def test_memory_within_the_heap_is_given_back_too():
    script = """
        import torch, torch_xlite
        from test_long_runs import MIB, resident
        many = [torch.ones(MIB // 64, device="xlite") for _ in range(2048)]
        before = resident()
        del many[:-1]
        torch.xlite.empty_cache()
        assert before - resident() > 100 * MIB
    """
    run_script(script, PYTHONPATH=os.pathsep.join(sys.path))


def test_arrays_from_jax_do_not_pile_up(monkeypatch):
    monkeypatch.setattr(tape, "MAX_UPLOADED_BYTES", 4096)
    with torch.xlite.strict():  # This leaves a program in flight.
        torch.ones(2, device=DEVICE, requires_grad=True).exp().sum().backward()
    assert_flat(growth(lambda _: torch.xlite.from_jax(jax.numpy.ones(4)).cpu(), 100))
