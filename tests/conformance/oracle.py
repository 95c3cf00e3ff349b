"""Runs samples on xlite and on the CPU, and decides whether they agree.

All of a test's samples are recorded before any is read, so that they share one compile.
"""

import contextlib
import functools
import re
from typing import Any, NamedTuple
from unittest import mock

import torch
from conformance import distributions
from conformance.samples import moved, tensors_in, widened
from torch.testing._comparison import default_tolerances
from torch.testing._internal import common_methods_invocations as database
from torch.testing._internal.common_device_type import precisionOverride, toleranceOverride
from torch.testing._internal.common_utils import set_default_dtype
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, DecorateInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

# How many times further from the double-precision result than the CPU's a result may be.
FACTOR = 4
# How often a sample that draws random numbers is run on each device.
DRAWS = 96

_NO_KERNEL = re.compile(r"not implemented for '\w+'")
_OWN_FAULT = re.compile(r"xlite could not|strict\(\) forbids|needs the CPU|the CPU cannot give")


def _product(left, values, right):
    return (left[..., : values.shape[-1]] * values.unsqueeze(-2)) @ right[
        ..., : values.shape[-1], :
    ]


def _selected(sample, values, indices, names=("k", "dim")):
    """Ties may come in any order, so the indices need only point at the same values."""
    x = sample.input.detach()
    given = dict(zip(names, sample.args), **sample.kwargs)
    dim = given.get("dim", -1)
    indices = indices if indices.ndim == x.ndim else indices.unsqueeze(dim)
    uses = torch.zeros(x.shape).scatter_add(dim, indices, torch.ones(indices.shape))
    return values, x.gather(dim, indices), (uses <= 1).all()


def _sorted(sample, indices):
    if sample.kwargs.get("stable"):
        return indices
    return _selected(sample, None, indices, names=["dim"])[1:]


def _pooled_over_ties(x, gradient):
    """Which of several equal elements gets a gradient is open, but their sum is not."""
    groups = x.detach().double().unique(return_inverse=True)[1].ravel()
    totals = torch.zeros(x.numel(), dtype=torch.double)
    return totals.index_add(0, groups, gradient.double().ravel())[groups].to(gradient.dtype)


# Results that PyTorch leaves open in part, and what of them is fixed.
DETERMINED = {
    "topk": _selected,
    "kthvalue": _selected,
    "mode": functools.partial(_selected, names=["dim"]),
    "sort": lambda sample, values, indices: (values, _sorted(sample, indices)),
    "argsort": _sorted,
    "svd": lambda _, u, s, v: (s, _product(u, s, v.mH)),
    "svd_lowrank": lambda _, u, s, v: (s, _product(u, s, v.mH)),
    "pca_lowrank": lambda _, u, s, v: (s, _product(u, s, v.mH)),
    "linalg.svd": lambda _, u, s, vh: (s, _product(u, s, vh)),
    "linalg.eigh": lambda _, w, v: (w, _product(v, w, v.mH)),
    "linalg.eig": lambda _, w, v: (w, v.abs(), _product(v, w, v.inverse())),
}
RANKING = {"topk", "kthvalue", "mode", "sort", "msort"}
UNINITIALIZED = {"empty", "empty_like", "empty_strided", "empty_permuted"}
UNINITIALIZED |= {"new_empty", "new_empty_strided"}


class Outcome(NamedTuple):
    sample: Any
    """The copy that the call was given."""
    results: dict[str, Any]


def run(op, call, samples, device, seed=0):
    samples = [moved(op, sample, device) for sample in samples]
    torch.default_generator.manual_seed(seed)
    torch.xlite.manual_seed(seed)
    # PyTorch's wrapper restores the generator, which would hide that an op has drawn from it.
    with mock.patch.object(database, "wrapper_set_seed", lambda f, *a, **k: f(*a, **k)):
        pairs = list(zip(samples, call(samples), strict=True))
    torch.xlite.synchronize()
    return [Outcome(each, {**results, "inputs": tensors_in(each)}) for each, results in pairs]


def check(op, dtype, numbered, call, device):
    """`call` takes a sample and gives named results, which must be the same on both devices."""
    return check_together(op, dtype, numbered, lambda samples: list(map(call, samples)), device)


def check_together(op, dtype, numbered, call, device):
    """The same for a call that takes a list of samples. Gives the number that have results."""
    fixed, random = [], []
    unused = torch.Generator().manual_seed(0).get_state()
    for number, sample in numbered:
        try:
            (expected,) = run(op, call, [sample], "cpu")
        except Exception as error:
            with _naming(number, sample):
                check_refusal(functools.partial(run, op, call, [sample], device), error)
        else:
            drew = not torch.equal(torch.get_rng_state(), unused)
            (random if drew else fixed).append((number, sample, expected))

    for (number, sample, expected), actual in zip(fixed, _run_all(op, call, fixed, device)):
        with _naming(number, sample):
            _check_layouts(actual, expected, device)
            if op.name not in UNINITIALIZED:
                _check_values(op, dtype, call, sample, actual, expected)

    if random:
        _check_draws(op, call, random, device)
    return len(fixed) + len(random)


def _check_draws(op, call, cases, device):
    """Random streams differ between devices, but their distributions must not."""
    again = _run_all(op, call, cases, device)
    ours, theirs = (
        zip(*(_run_all(op, call, cases, where, seed) for seed in range(DRAWS)))
        for where in (device, "cpu")
    )
    for (number, sample, expected), repeated, *draws in zip(cases, again, ours, theirs):
        with _naming(number, sample):
            _check_layouts(repeated, expected, device)
            same_seed = _on_cpu(draws[0][0].results), _on_cpu(repeated.results)
            torch.testing.assert_close(*same_seed, rtol=0, atol=0, equal_nan=True)
            distributions.check(*(_stacked(op, sample, outcomes) for outcomes in draws))


def _stacked(op, sample, outcomes):
    return {
        pytree.keystr(same[0][0]): torch.stack([leaf for _, leaf in same])
        for same in zip(*(_determined(op, sample, outcome) for outcome in outcomes))
        if torch.is_tensor(same[0][1])
    }


def _run_all(op, call, cases, device, seed=0):
    try:
        return run(op, call, [sample for _, sample, _ in cases], device, seed) if cases else []
    except Exception:
        drain()
        for number, sample, _ in cases:  # Find the one at fault.
            with _naming(number, sample):
                run(op, call, [sample], device, seed)
        raise


def refusal(function):
    """What the call or a read of its results raises, or None. A fault of xlite's is no refusal."""
    try:
        results = function()
        torch.xlite.synchronize()
        _on_cpu(results)
    except Exception as error:
        drain()
        if _OWN_FAULT.search(str(error)):
            raise AssertionError(f"This is a failure, not a refusal: {error!r}") from error
        return error
    return None


def check_refusal(function, expected, text=""):
    """The call must raise what the CPU did, unless that only lacks a kernel for the dtype."""
    error = refusal(function)
    if _NO_KERNEL.search(str(expected)):
        return
    assert error is not None, f"Only the CPU raises {expected!r}"
    alike = type(error) is type(expected) and re.search(text, str(error))
    assert alike, f"xlite raises {error!r}, and the CPU {expected!r}"


def drain():
    """Run what a failed call has left on the tape, so that it cannot fail the next."""
    for _ in range(2):  # One program may be in flight, and another pending.
        with contextlib.suppress(Exception):
            torch.xlite.synchronize()


@contextlib.contextmanager
def _naming(number, sample):
    try:
        yield
    except Exception as error:
        error.add_note(f"In sample {number}: {sample.summary()}")
        raise


def _on_cpu(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().cpu(), tree)


def _check_layouts(actual, expected, device):
    def describe(tensor, outcome, with_strides):
        if not isinstance(tensor, torch.Tensor):
            return type(tensor)
        aliases = [torch._C._is_alias_of(tensor, each) for each in tensors_in(outcome.sample)]
        if not any(aliases):  # xlite leaves no gaps in a new tensor, where a few CPU kernels do.
            tensor = torch.empty_like(tensor, device="meta")
        strides = [s for s, n in zip(tensor.stride(), tensor.shape) if n > 1 and tensor.numel()]
        return tensor.dtype, tensor.shape, *((strides, aliases) if with_strides else ())

    for name in expected.results:
        ours, theirs = (
            [describe(x, each, name == "output") for x in pytree.tree_leaves(each.results[name])]
            for each in (actual, expected)
        )
        assert ours == theirs, f"{name}: dtype, shape, strides, aliases {ours} are not {theirs}"
    if not tensors_in(actual.sample) and "device" not in actual.sample.kwargs:
        return  # An op on Python numbers alone knows of no device.
    outputs = tensors_in(actual.results["output"])
    assert all(x.device == torch.device(device) for x in outputs), "A result left the device"


def _determined(op, sample, outcome):
    """All that PyTorch fixes of the results, on the CPU, as leaves with their paths."""
    results = _on_cpu(outcome.results)
    for name in results.keys() & {"output", "resized"} if op.name in DETERMINED else ():
        results[name] = DETERMINED[op.name](sample, *tensors_in(results[name]))
    if op.name in RANKING and not sample.kwargs.get("stable"):
        pool = functools.partial(_pooled_over_ties, sample.input)
        for name in filter(lambda name: name.startswith("gradients"), results):
            results[name] = pytree.tree_map_only(torch.Tensor, pool, results[name])
    return pytree.tree_leaves_with_path(results)


def _check_values(op, dtype, call, sample, actual, expected):
    leaves = functools.partial(_determined, op, sample)
    exact = None
    for index, ((path, ours), (_, theirs)) in enumerate(zip(leaves(actual), leaves(expected))):
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True)
        except AssertionError as error:
            error.add_note(f"At {pytree.keystr(path)}")
            if not (torch.is_tensor(ours) and (ours.is_floating_point() or ours.is_complex())):
                raise
            if exact is None:
                exact = leaves(expected)
                # The op may not take doubles. The default dtype is the one it gives for integers.
                with contextlib.suppress(RuntimeError, ValueError), set_default_dtype(torch.double):
                    exact = leaves(*run(op, call, [widened(sample)], "cpu"))
            if not _is_as_accurate(op, dtype, ours, theirs, exact[index][1]):
                raise


def _is_as_accurate(op, dtype, ours, theirs, exact):
    """Whether each element is within PyTorch's tolerance, or about as exact as the CPU's."""
    rtol, atol = map(max, default_tolerances(ours.dtype), *_upstream_tolerances(op, dtype))
    eps = torch.finfo(ours.dtype).eps
    wide = torch.complex128 if ours.is_complex() else torch.float64
    rounded = exact.to(ours.dtype).to(wide)
    ours, theirs, exact = ours.to(wide), theirs.to(wide), exact.to(wide)
    error = ((theirs - exact).abs() + eps / 2 * exact.abs()).nan_to_num(0, 0, 0)
    if not isinstance(op, UnaryUfuncInfo | BinaryUfuncInfo):
        error = error.max()  # Rounding errors move between the elements of such a result.
    close = torch.isclose(ours, theirs, rtol, atol, equal_nan=True)
    close |= torch.isclose(ours, rounded, rtol, atol, equal_nan=True)
    if ours.is_complex():  # If one part is infinite, `isclose` wants the other to be exact.
        parts = map(torch.view_as_real, (ours.resolve_conj(), theirs.resolve_conj()))
        close |= torch.isclose(*parts, rtol, atol).all(-1) & theirs.isinf()
    return bool((close | ((ours - exact).abs() <= FACTOR * error)).all())


def _upstream_tolerances(op, dtype):
    """The rtol and atol that the entry grants when PyTorch compares two ways on the CPU."""
    found = [(0, 0)]
    for info in op.decorators:
        if isinstance(info, DecorateInfo) and not any(
            info.is_active(info.cls_name, test, "cpu", dtype, {"op": op, "dtype": dtype})
            for test in _COMPARISONS
        ):
            continue
        for decorator in getattr(info, "decorators", [info]):
            if isinstance(decorator, toleranceOverride) and dtype in decorator.d:
                found.append((decorator.d[dtype].rtol, decorator.d[dtype].atol))
            elif isinstance(decorator, precisionOverride) and dtype in decorator.d:
                found.append((0, decorator.d[dtype]))
    return found


_COMPARISONS = ("test_compare_cpu", "test_noncontiguous_samples", "test_variant_consistency_eager")
