"""Runs a program of computations.py on the device, and judges each step by a replay on the CPU.

The replay takes over the device's result of every op that may round in its own way, and its
gradients, once they are found exact enough. So errors do not add up along a program, and all else
must agree bit for bit. That also shows whether each reader of a value saw the same one.
"""

import contextlib
import functools
import math
import random
from unittest import mock

import torch
import torch.nn.functional as F
from computations import data, is_moderate
from support import on_cpu_backend

FACTOR = 8
"""How many times the CPU's largest error, plus an ulp of the largest element, is allowed."""
NEIGHBOURS = 8
"""The CPU can be exact by luck, so its error is also taken at this many inputs nearby."""


def check(program, mode, device):
    """The mode says whether intermediate values are "dropped" or "kept", or the tape is "cut"."""
    inputs = {name: data(*arguments) for name, arguments in program.inputs.items()}
    cuts = random.Random(str(program)).sample(program.steps, min(2, len(program.steps)))
    cuts = cuts if mode == "cut" else []
    with torch.xlite.strict():
        seen = _observe(program, inputs, device, mode == "kept", cuts)
    with contextlib.nullcontext() if on_cpu_backend() else _without_denormals():
        _replay(program, inputs, seen, repeats=not cuts)


def _ends(program):
    """The values that nothing reads."""
    read = {name for step in program.steps for name in step.operands}
    return [step.name for step in program.steps if step.name not in read]


def _leaves(program, inputs, device):
    return {
        name: x.to(device, copy=True).requires_grad_(program.backward and x.is_floating_point())
        for name, x in inputs.items()
    }


def _watched(step, operands, hook):
    """The operands, with a hook for the gradient that this step gives each, if that is inexact."""
    if not step.op.sums_gradients:
        return operands
    operands = [x.view_as(x) for x in operands]
    for name, x in zip(step.operands, operands):
        if x.requires_grad:
            x.register_hook(functools.partial(hook, (step.name, name)))
    return operands


def _pull_back(ends, leaves):
    ends = [y for y in ends if y.requires_grad]
    leaves = {name: x for name, x in leaves.items() if x.requires_grad}
    if not ends:
        return {}
    cotangents = [data("normal", y.shape, y.dtype, 1, i).to(y.device) for i, y in enumerate(ends)]
    found = torch.autograd.grad(ends, list(leaves.values()), cotangents, allow_unused=True)
    return {("gradient", name): x for name, x in zip(leaves, found) if x is not None}


def _observe(program, inputs, device, keeps, cuts):
    """The results that the replay needs: those of inexact ops, the last ones, and the gradients."""
    leaves, ends = _leaves(program, inputs, device), _ends(program)
    values, kept, negated = dict(leaves), {}, {}

    def reveal(key, x):
        """Through one more reader, so that the value itself need never be in memory."""
        if x is not None:
            negated[key] = -x.detach()

    for index, step in enumerate(program.steps):
        values[step.name] = step(*_watched(step, [values[x] for x in step.operands], reveal))
        if keeps or step.name in ends:
            kept[step.name] = values[step.name]
        elif not step.op.exact:
            reveal(step.name, values[step.name])
        needed = {name for later in program.steps[index + 1 :] for name in later.operands}
        values = {name: x for name, x in values.items() if name in needed}
        if step in cuts:
            torch.xlite.synchronize()
    kept |= _pull_back([kept[name] for name in ends], leaves)
    seen = {key: x.detach().cpu() for key, x in kept.items()}
    return seen | {key: -x.cpu() for key, x in negated.items()}


@contextlib.contextmanager
def _without_denormals():
    """As the portable backend computes on the CPU. The setting holds only for this thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)
        torch.set_num_threads(threads)


class _TakenOver(torch.autograd.Function):
    """Gives the device's value in place of the CPU's."""

    @staticmethod
    def forward(ctx, theirs, ours):
        return torch.empty_like(theirs).copy_(ours)

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def _replay(program, inputs, seen, repeats):
    leaves = _leaves(program, inputs, "cpu")
    values, cotangents, gradients = dict(leaves), {}, {}

    def take_over(key, theirs):
        if theirs is not None:
            gradients[key] = theirs
            return seen[key]
        return None

    for step in program.steps:
        operands = [values[name] for name in step.operands]
        result = step(*_watched(step, operands, take_over))
        if not step.op.exact:
            _check_result(step, operands, seen[step.name], result.detach())
            if step.repeats and repeats:
                _check_bits(f"{step}, against the first", seen[step.name], seen[step.repeats])
            result = _TakenOver.apply(result, seen[step.name])
        elif step.name in seen:
            _check_bits(step, seen[step.name], result.detach())
        if result.requires_grad:
            result.register_hook(functools.partial(cotangents.__setitem__, step.name))
        values[step.name] = result

    final = _pull_back([values[name] for name in _ends(program)], leaves)
    for step in reversed(program.steps):
        operands = [*(values[name] for name in step.operands), cotangents.get(step.name)]
        for index, name in enumerate(step.operands):
            if (key := (step.name, name)) in gradients:
                function = functools.partial(_gradient, step, index)
                what = f"The gradient of {name} in {step}"
                _check_accuracy(what, function, operands, seen[key], gradients[key])
    for key, theirs in final.items():
        _check_bits(f"The gradient of {key[1]}", seen[key], theirs)


def _gradient(step, index, *arguments):
    *operands, cotangent = arguments
    operands[index] = x = operands[index].detach().requires_grad_()
    return torch.autograd.grad(step(*operands), x, cotangent)[0]


def _check_bits(what, ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{what}: dtype or shape"
    bits = {2: torch.int16, 4: torch.int32, 8: torch.int64}[ours.itemsize]
    differs = (ours.view(bits) != theirs.view(bits)) & ~(ours.isnan() & theirs.isnan())
    assert not differs.any(), (
        f"{what}: {differs.sum()} of {ours.numel()} elements differ in their bits, "
        f"such as {ours[differs][0].item()!r} for {theirs[differs][0].item()!r}"
    )


def _check_result(step, operands, ours, theirs):
    operands = [x.detach() for x in operands]
    if step.op.in_range and step.op.in_range(theirs, *operands).all():
        outside = ~step.op.in_range(ours, *operands)
        assert not outside.any(), f"{step}: {outside.sum()} elements leave the range"
    _check_accuracy(step, step, operands, ours, theirs)


def _check_accuracy(what, function, operands, ours, theirs):
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"{what}: dtype or shape"
    operands = [x.detach() for x in operands]
    if not all(is_moderate(x) for x in operands if x.is_floating_point()):
        return  # A gradient has overflowed on the CPU too.

    # Nothing is more exact than float64, so there the CPU's result stands for the truth.
    exact = theirs if ours.dtype == torch.float64 else _in_double(function, operands)
    limits = torch.finfo(ours.dtype)
    counts = theirs.isfinite() & (exact.abs() <= limits.max)

    def largest(x, if_not_finite=0):
        return x.abs().nan_to_num(if_not_finite, if_not_finite).where(counts, 0).max().item()

    error, their_error = largest(ours - exact, math.inf), largest(theirs - exact)
    least = limits.tiny * limits.eps if ours.dtype == torch.float16 else limits.tiny
    ulp = limits.eps * largest(exact) + least
    for seed in range(NEIGHBOURS):
        if error > FACTOR * (their_error + ulp):
            their_error = max(their_error, largest(_error_nearby(function, operands, theirs, seed)))
    assert error <= FACTOR * (their_error + ulp), (
        f"{what}: the error is {error:.3g}, and the CPU's {their_error:.3g}, "
        f"in a result of up to {largest(exact):.3g}"
    )


def _in_double(function, operands):
    with mock.patch.object(F, "group_norm", _group_norm):
        return function(*(x.double() if x.is_floating_point() else x for x in operands))


def _group_norm(x, groups):
    """By its definition. On large constant data, ATen's gradient cancels even in float64."""
    rows = x.reshape(len(x), groups, -1)
    centered = rows - rows.mean(2, keepdim=True)
    return (centered / (centered.square().mean(2, keepdim=True) + 1e-5).sqrt()).reshape(x.shape)


def _error_nearby(function, operands, result, seed):
    if result.dtype != torch.float64:
        nearby = [_moved(x, seed, torch.finfo(result.dtype).eps) for x in operands]
        return function(*nearby) - _in_double(function, nearby)
    # Over so short a distance the function is straight, and what bends it is rounding.
    near = 1e-10 * math.sqrt(2 + seed)
    above, below = (function(*(_moved(x, seed, by) for x in operands)) for by in (near, -near))
    return ((above - result) + (below - result)) / 2


def _moved(x, seed, by):
    """Each element moved by up to twice this fraction. Equal ones, as in constant data, stay so."""
    if not x.is_floating_point():
        return x
    digits = (x.double().frexp().mantissa * 2**53).long()
    steps = digits % (1009 + 2 * seed) % 5 - 2
    return (x.double() * (1 + steps.double() * by)).to(x.dtype)
