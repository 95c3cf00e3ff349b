"""A miniature of a call must give what the CPU kernel gives at full size, errors included."""

import contextlib
from unittest import mock

import pytest
import torch
from conformance import selection
from conformance.calls import DENSE, call, samples_of
from conformance.samples import moved, pull_back, tensors_in

from torch_xlite.graph import dispatch, miniature, probe
from torch_xlite.graph.tape import tapes
from torch_xlite.ir.calls import dense, tensors

pytestmark = pytest.mark.filterwarnings("ignore")


def layouts(probed):
    def layout(x):
        strides = [s for s, n in zip(dense(x).stride(), x.shape) if n > 1 and x.numel()]
        return x.dtype, x.shape, strides

    after, returns = probed
    return [x.shape for x in tensors(after)], list(map(layout, tensors(returns)))


def outcome(function, *arguments):
    try:
        return function(*arguments), None
    except Exception as error:
        return None, error


@pytest.mark.parametrize("part", range(4))
def test_miniatures_of_pytorchs_samples(part):
    differences, enlarged = set(), mock.Mock(wraps=miniature._in_order_of)

    def both_ways(call, infer, wants_layouts=True):
        full, error = outcome(probe.probe, call, infer, wants_layouts)
        with mock.patch.multiple(
            miniature, LARGE=0, MIN_SAVING=0, MAX_KEPT=3, _in_order_of=enlarged
        ):
            small, other = outcome(probe.probe, call, infer, wants_layouts)
        if type(error) is not type(other) or (
            full and wants_layouts and layouts(full) != layouts(small)
        ):
            shapes = [(tuple(x.shape), x.stride()) for x in tensors(call.arguments)]
            differences.add(
                f"{call.op} {shapes}: {error or other or (layouts(full), layouts(small))}"
            )
        if error:
            raise error
        return full

    def plan_only(function):
        with contextlib.suppress(Exception):
            tapes[1].captured(function)

    def with_gradients(op, sample):
        sample = moved(op, sample, "xlite:1")  # The other tests have left plans for the first.
        with mock.patch.object(tapes, "flush"):
            pull_back(call(op, sample), [x for x in tensors_in(sample) if x.requires_grad])

    with mock.patch.object(dispatch, "probe", both_ways), torch.xlite.strict():
        for op in DENSE[part::4]:
            if torch.float32 not in op.supported_dtypes("cpu"):
                continue
            samples = [s for _, s in selection.some(samples_of(op, torch.float32), 1, op.full_name)]
            samples += [sample.noncontiguous() for sample in samples[:1]]
            if op.error_inputs_func:
                samples += [case.sample_input for case in op.error_inputs_func(op, "cpu")]
            for sample in samples:
                plan_only(lambda op=op, sample=sample: with_gradients(op, sample))
    assert not differences, "\n".join(sorted(differences))
    assert enlarged.call_count > 100
