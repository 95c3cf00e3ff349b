"""What the tests share."""

import contextlib
import math
import os
import subprocess
import sys
import textwrap
from unittest import mock

import pytest
import torch
from torch.testing._internal import common_utils
from torch.testing._internal.common_device_type import instantiate_device_type_tests
from torch.utils import _pytree as pytree

from torch_xlite.compiler import tiers
from torch_xlite.graph.tape import tapes


class TestCase(common_utils.TestCase):
    """Runs each test under strict(), since a CPU kernel would only agree with itself."""

    strict = True

    def setUp(self):
        super().setUp()
        torch.xlite.synchronize()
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
    """Unload every program and restore every budget."""
    tiers.programs.clear()
    tiers._family.cache_clear()


def needs_cpu_backend():
    if not tapes[0].backend.interprets:
        pytest.skip("This backend compiles everything")


@contextlib.contextmanager
def op_by_op():
    """Outside strict(), run every tape as one whose shapes never settle."""
    needs_cpu_backend()
    forget_programs()
    with mock.patch.multiple(tiers, COMPILE_COST=math.inf, FULL_BUDGET=math.inf):
        yield
    assert torch.xlite.metrics().interpreted > 0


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
