"""Grid sampling of many points, for which ATen's kernels are the faster."""

from collections.abc import Sequence

import torch
from jax import Array

from torch_xlite.backends.cpu import library
from torch_xlite.backends.cpu.kernels import kernels
from torch_xlite.backends.cpu.library import Cut
from torch_xlite.lowering.rules import grid_sampling as rules
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

_LARGE = 1 << 15


@kernels.replaces(rules.grid_sample, when=lambda out: out.size >= _LARGE)
def aten_grid_sample(
    x: Array, grid: Array, mode: int, padding: int, aligned: bool, out: Spec
) -> Array:
    op = aten.grid_sampler_2d if x.ndim == 4 else aten.grid_sampler_3d
    arguments, results = (Cut(x), Cut(grid), mode, padding, aligned), {0: Spec(out.shape, x.dtype)}
    return library.call(op.default, arguments, results, library.pieces(len(x), out.nbytes))[0]


@kernels.replaces(rules.grid_sample_backward, when=lambda grad: grad.size >= _LARGE)
def aten_grid_sample_backward(
    grad: Array, x: Array, grid: Array, mode: int, padding: int, aligned: bool
) -> Sequence[Array]:
    op = aten.grid_sampler_2d_backward if x.ndim == 4 else aten.grid_sampler_3d_backward
    arguments = Cut(grad), Cut(x), Cut(grid), mode, padding, aligned, (True, True)
    results = {0: Spec(x.shape, x.dtype), 1: Spec(grid.shape, grid.dtype)}
    return library.call(op.default, arguments, results, library.pieces(len(x), x.nbytes))
