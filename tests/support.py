"""What the tests share."""

import contextlib
import gc
import os
import subprocess
import sys
import textwrap
from unittest import mock

import jax
import pytest
import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.utils import _pytree as pytree

from torch_xlite import _C
from torch_xlite.compiler import tiers
from torch_xlite.compiler.ledger import Ledger
from torch_xlite.graph.tape import tapes
from torch_xlite.runtime import modes, observers

_RUNS_NOW = Ledger.runs_now


class TestCase(common_utils.TestCase):
    """Runs each test under strict(), since a CPU kernel would only agree with itself."""

    strict = True

    def setUp(self):
        super().setUp()
        for index in list(tapes):  # A backward pass would flush what a test has left on any.
            torch.xlite.synchronize(index)
        torch.xlite.reset_metrics()
        if self.strict:
            self.enterContext(torch.xlite.strict())

    def assertMatchesCpu(self, function, device, *args, **tolerance):
        """The function gives on the device what it gives on the CPU, from copies of the args."""
        actual, expected = function(*put(args, device)), function(*put(args, "cpu"))
        for leaf in pytree.tree_leaves(actual):
            if isinstance(leaf, torch.Tensor):
                self.assertEqual(leaf.device.type, torch.device(device).type)
        self.assertEqual(put(actual, "cpu"), expected, **tolerance)


def forget_programs():
    """Unload every program, and forget what has repeated."""
    tiers.programs.clear()
    for tape in tapes.values():
        tape.ledger.reset()
        tape.executor.families.clear()
        tape.executor.background.orders.clear()


def on_cpu_backend():
    return tapes[0].backend.interprets


def needs_cpu_backend():
    if not on_cpu_backend():
        pytest.skip("This backend compiles everything")


@contextlib.contextmanager
def deciding(runs_now, pays):
    """Outside strict(), let these say whether an op runs at once and whether a tape is compiled."""
    needs_cpu_backend()
    torch.xlite.synchronize()
    tapes[0].ledger.reset()

    def decide(ledger, key):
        return not modes.strict and runs_now() and _RUNS_NOW(ledger, None)

    try:
        with mock.patch.multiple(Ledger, runs_now=decide, pays=lambda *_: pays()):
            _C.forget_tapes()
            yield
    finally:
        _C.forget_tapes()


@contextlib.contextmanager
def _uncompiled(at_once):
    forget_programs()
    with deciding(lambda: at_once, lambda: False):
        yield
    assert torch.xlite.metrics().interpreted > 0


def op_by_op():
    """Run every op at once, in the first tier."""
    return _uncompiled(at_once=True)


def replayed():
    """Record every op, as one of a tape that then finds no program."""
    return _uncompiled(at_once=False)


def deferred():
    """Record every op and compile every tape, as under strict() but with fallbacks."""
    return deciding(lambda: False, lambda: True)


@contextlib.contextmanager
def on_backend(backend):
    """Serve both devices by this class of backend. Use no tensor that was made before."""

    def switch(backends):
        for index, each in enumerate(backends):
            tapes[index].empty_cache()
            tapes[index].store.move_to(each)
        forget_programs()
        _C.forget_tapes()

    before = [tapes[index].backend for index in range(2)]
    switch([backend(index, device) for index, device in enumerate(jax.devices())])
    try:
        yield
    finally:
        switch(before)


def peak_growth(function):
    """What it returns, and the most that tensors took meanwhile beyond what they did before."""
    gc.collect()  # Or what earlier tests have left could be freed meanwhile.
    torch.xlite.reset_peak_memory_stats()
    before = torch.xlite.memory_allocated()
    return function(), torch.xlite.max_memory_allocated() - before


def graphs_of(function):
    """Call the function with no compile, and give the graph of each of its flushes."""
    found = []
    listener = mock.Mock(on_flush=lambda cause, graph, *_: found.append(graph))
    with (
        deciding(lambda: False, lambda: False),
        mock.patch.object(observers, "listeners", [listener]),
    ):
        function()
        torch.xlite.synchronize()
    return list(dict.fromkeys(found))


def instantiate(test_class, scope):
    """Make the xlite form of a device-generic test class, as PyTorch's own tests do."""
    instantiate_device_type_tests(test_class, scope, only_for="xlite")


def put(tree, device):
    """Independent copies of the tensors on the device, also when that is the CPU."""

    def copy(tensor):
        return tensor.detach().to(device, copy=True).requires_grad_(tensor.requires_grad)

    return pytree.tree_map_only(torch.Tensor, copy, tree)


def sample(*shape, seed=0, dtype=torch.float32):
    """Fixed CPU data that leaves every default generator alone."""
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(seed))


def filled(module):
    """The module with fixed parameter values."""
    with torch.no_grad():
        for seed, parameter in enumerate(module.parameters(), start=100):
            parameter.copy_(0.5 * sample(*parameter.shape, seed=seed))
    return module


def run_python(*arguments, timeout=600, **environment):
    """What a new interpreter prints, given these arguments. It must exit cleanly."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def run_script(source, **options):
    """What the source prints in a new interpreter."""
    return run_python("-c", textwrap.dedent(source), **options)
