"""Whether two sets of random draws could come from one distribution.

The draws are independent of each other, but the elements of one need not be. So each statistic is
computed for each draw, and only then compared between the two sets.
"""

import math

import torch
from torch.testing._comparison import default_tolerances

LEVELS = torch.tensor([0.02, 0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9, 0.98, 1], dtype=torch.float64)
"""The quantiles at which two distributions are compared."""
FALSE_ALARMS = 1e-7
"""About the chance that one comparison of equal distributions fails, for a new seed."""


def check(ours, theirs):
    """Each maps names to tensors whose first dimension counts the draws. The output comes first."""
    for (name, a, slack), (_, b, _) in zip(_aspects(ours, theirs), _aspects(theirs, theirs)):
        assert b.isnan().any() or not a.isnan().any(), f"{name} has NaNs, and the CPU's has none"
        a, b = (x.reshape(len(x), -1).nan_to_num() for x in (a, b))
        # Sizes too, or the faults of positive and negative elements could cancel.
        sides = {"low": (a, b), "high": (-a, -b)}
        sides |= {"small": (a.abs(), b.abs()), "large": (-a.abs(), -b.abs())}
        for side, (x, y) in sides.items():
            assert not _is_lower(x + slack, y), f"{name} is {side} more often than on the CPU"


def _aspects(draws, reference):
    """What must have the CPU's distribution, each with a name and its room for rounding errors."""
    first = None
    for name, x in draws.items():
        x, slack = _real(x), _slack(reference[name])
        if not x.numel():
            continue
        yield name, x, slack
        for dim in range(1, x.ndim):  # These show which elements share a draw.
            if x.shape[dim] > 1:
                yield f"The step along dimension {dim - 1} of {name}", _steps(x, dim), 2 * slack
        if first is None:
            first = x, slack
        elif x.shape == first[0].shape:  # This shows a gradient that belongs to another draw.
            yield f"The output minus {name}", (first[0] - x).nan_to_num(), first[1] + slack


def _real(x):
    return (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x).double()


def _steps(x, dim):
    return x.diff(dim=dim).nan_to_num()


def _slack(x):
    if not (x.is_floating_point() or x.is_complex()):
        return 0
    # The mean would not do, as the Cauchy distribution has none.
    sizes = _real(x).abs().nan_to_num(0, 0).reshape(len(x), -1)
    typical = sizes.amax(1).median() if x.numel() else 0
    return max(2 * torch.finfo(x.dtype).eps, 1e-4) * typical + default_tolerances(x.dtype)[1]


def _is_lower(a, b):
    """Whether `a` is below some quantile more often than `b`, in one element or over all."""
    # Quantiles of one set alone would favour that set.
    limits = torch.cat([a, b]).sort(0).values[(LEVELS * (len(a) + len(b) - 1)).long()]
    a, b = ((x[:, None] < limits).float() for x in (a, b))
    a, b = (torch.cat([x, x.mean(2, keepdim=True)], 2) for x in (a, b))
    error = (torch.cat([a, b]).var(0) * 2 / len(a)).sqrt()
    # The tail of a difference between two random halves is no heavier than a normal one's.
    deviations = math.sqrt(2 * math.log(error.numel() / FALSE_ALARMS))
    return bool((a.mean(0) - b.mean(0) > deviations * error).any())
