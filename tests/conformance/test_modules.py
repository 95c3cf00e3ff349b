"""Every entry of PyTorch's module_db against the CPU, in training and in evaluation."""

import copy
import functools
from types import SimpleNamespace

import pytest
import support
import torch
from conformance import oracle, selection
from conformance.gaps import find_gap
from conformance.samples import pull_back, tensors_in
from torch.testing._internal.common_modules import module_db, modules
from torch.testing._internal.opinfo.core import SampleInput

pytestmark = pytest.mark.filterwarnings("ignore")


def as_entry(module_info):
    """What the oracle needs of an OpInfo."""
    return SimpleNamespace(name=module_info.name, decorators=())


def build(module_info, case, dtype, training):
    made, given = case.constructor_input, case.forward_input
    module = module_info.module_cls(*made.args, **made.kwargs).to(dtype).train(training)
    if module_info.is_lazy:
        module(*given.args, **given.kwargs)
    return module


def run(sample):
    (template, device, dtype), kwargs = sample.args, sample.kwargs
    module = copy.deepcopy(template).to(device, dtype)
    results = {"output": module(*sample.input, **kwargs)}
    if inputs := [x for x in [*tensors_in(sample), *module.parameters()] if x.requires_grad]:
        results["gradients"] = pull_back(results["output"], inputs)
    if not module.training:
        with torch.no_grad():  # Some modules take another path.
            results["inference"] = module(*sample.input, **kwargs)
    return {**results, "buffers": list(module.buffers())}


class TestModules(support.TestCase):
    @modules(module_db, allowed_dtypes=selection.float_dtypes())
    def test_module(self, device, dtype, module_info, training):
        """Outputs with their layouts, gradients, and running statistics."""
        cases = module_info.module_inputs_func(module_info, "cpu", dtype, True, training)
        samples = []
        for number, case in selection.some(cases, 3, module_info.name, training):
            # The oracle replaces the device and the dtype.
            module, given = build(module_info, case, dtype, training), case.forward_input
            sample = SampleInput(given.args, args=(module, "cpu", dtype), kwargs=given.kwargs)
            samples.append((number, sample))
        if gap := find_gap(module_info.name, "module", dtype):
            with self.assertRaises(AssertionError, msg="The gap has closed"):
                oracle.check(as_entry(module_info), dtype, samples, run, device)
            pytest.xfail(gap.reason)
        accepted = oracle.check(as_entry(module_info), dtype, samples, run, device)
        self.assertEqual(accepted, len(samples))

    @modules([info for info in module_db if info.module_error_inputs_func], [torch.float32])
    def test_errors(self, device, dtype, module_info, training):
        def attempt(case):
            made, given = case.constructor_input, case.forward_input
            module = module_info.module_cls(*made.args, **made.kwargs).to(device)
            return module(*given.args, **given.kwargs)

        errors = module_info.module_error_inputs_func(module_info, device, dtype, False, training)
        for expected in errors:
            error = oracle.refusal(functools.partial(attempt, expected.module_error_input))
            self.assertIsInstance(error, expected.error_type)
            self.assertRegex(str(error), expected.error_regex)


support.instantiate(TestModules, globals())
