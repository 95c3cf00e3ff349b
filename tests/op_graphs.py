"""The graphs of op_db's entries, for backends that can only be compiled for."""

import contextlib

import support
import torch
from conformance import oracle
from conformance.calls import USUAL, samples_of, with_gradients
from conformance.samples import map_sample, tensors_in


def degenerate(sample, size):
    """With each dimension of its tensors cut to that size. The op may refuse it."""

    def cut(x):
        if not torch.is_tensor(x):
            return x
        part = x.detach()[tuple(slice(size) for _ in x.shape)]
        return part.clone().requires_grad_(x.requires_grad)

    return map_sample(cut, sample)


def accepts(op, sample):
    with contextlib.suppress(Exception):
        return oracle.run(op, lambda samples: with_gradients(op, samples), [sample], "cpu")
    return False


def graphs_of_entry(op):
    """Forward and backward: its first and largest samples, and some with sizes of 0 and 1."""
    dtype = next(filter(op.supported_dtypes("cpu").__contains__, USUAL), None)
    samples = samples_of(op, dtype or min(op.supported_dtypes("cpu"), key=str))
    shapes = {sample: [x.shape for x in tensors_in(sample)] for sample in samples}
    largest = sorted(samples, key=lambda sample: -sum(map(torch.Size.numel, shapes[sample])))[:1]
    chosen = [*samples[:1], *largest]
    for size in (0, 1):
        own = (sample for sample in samples if any(size in shape for shape in shapes[sample]))
        chosen += filter(None, [next(own, None), *(degenerate(each, size) for each in largest)])
    chosen = [sample for sample in dict.fromkeys(chosen) if accepts(op, sample)]

    def run():
        kept.append(oracle.run(op, lambda samples: with_gradients(op, samples), chosen, "xlite"))

    kept = []
    return support.graphs_of(run) if chosen else []
