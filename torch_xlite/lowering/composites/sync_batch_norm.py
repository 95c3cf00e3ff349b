"""The steps of nn.SyncBatchNorm. PyTorch has them only as CUDA kernels."""

import torch
from torch import Tensor

_library = torch.library.Library("aten", "IMPL")


def install() -> None:
    for name, kernel in {
        "batch_norm_stats": _local_statistics,
        "batch_norm_gather_stats_with_counts": _joint_statistics,
        "batch_norm_elemt": _normalize,
        "batch_norm_backward_reduce": _gradient_sums,
        "batch_norm_backward_elemt": _input_gradient,
    }.items():
        _library.impl(name, kernel, "PrivateUse1")


def _local_statistics(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    variance, mean = torch.var_mean(wide, _other_dims(x), correction=0)
    return mean, (variance + eps).rsqrt()


def _joint_statistics(
    x: Tensor,
    means: Tensor,
    invstds: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    momentum: float,
    eps: float,
    counts: Tensor,
) -> tuple[Tensor, Tensor]:
    """From one row of statistics for each rank, those of the whole batch."""
    counts = counts.to(means.dtype).unsqueeze(1)
    total = counts.sum()
    mean = (means * counts).sum(0) / total
    squares = ((invstds**-2 - eps + (means - mean) ** 2) * counts).sum(0)
    for running, new in ((running_mean, mean), (running_var, squares / (total - 1))):
        if running is not None:
            running.copy_(running * (1 - momentum) + new * momentum)
    return mean, (squares / total + eps).rsqrt()


def _normalize(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, eps: float
) -> Tensor:
    result = (x - _along(x, mean)) * _along(x, invstd if weight is None else invstd * weight)
    return (result if bias is None else result + _along(x, bias)).to(x.dtype)


def _gradient_sums(
    grad: Tensor, x: Tensor, mean: Tensor, invstd: Tensor, weight: Tensor | None, *_needed: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Two sums for the ranks to add up, then the gradients of the weight and the bias."""
    plain = grad.sum(_other_dims(x), dtype=mean.dtype)
    centered = (grad * (x - _along(x, mean))).sum(_other_dims(x))
    dtype = (mean if weight is None else weight).dtype
    return plain, centered, (centered * invstd).to(dtype), plain.to(dtype, copy=True)


def _input_gradient(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    invstd: Tensor,
    weight: Tensor | None,
    plain: Tensor,
    centered: Tensor,
    counts: Tensor,
) -> Tensor:
    total = counts.sum()
    slope = centered * invstd**2 / total
    result = grad - _along(x, plain / total) - (x - _along(x, mean)) * _along(x, slope)
    return (result * _along(x, invstd if weight is None else invstd * weight)).to(x.dtype)


def _other_dims(x: Tensor) -> list[int]:
    return [0, *range(2, x.ndim)]


def _along(x: Tensor, per_channel: Tensor) -> Tensor:
    return per_channel.view(-1, *[1] * (x.ndim - 2))
