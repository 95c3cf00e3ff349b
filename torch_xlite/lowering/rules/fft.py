"""Fourier transforms. All of `torch.fft` and `torch.stft` come down to these three."""

from collections.abc import Sequence

import jax.numpy as jnp
import torch
from jax import Array

from torch_xlite.lowering.promotion import Promote
from torch_xlite.lowering.registry import lowers

aten = torch.ops.aten

# PyTorch numbers the divisors 1, sqrt(n) and n. JAX names the direction that divides by n.
_FORWARD = ("backward", "ortho", "forward")
_INVERSE = _FORWARD[::-1]


@lowers(aten._fft_c2c, promote=Promote.WIDEN)
def complex_to_complex(x: Array, dims: Sequence[int], divisor: int, forward: bool) -> Array:
    if forward:
        return jnp.fft.fftn(x, axes=dims, norm=_FORWARD[divisor])
    return jnp.fft.ifftn(x, axes=dims, norm=_INVERSE[divisor])


@lowers(aten._fft_r2c, promote=Promote.WIDEN)
def real_to_complex(x: Array, dims: Sequence[int], divisor: int, onesided: bool) -> Array:
    return (jnp.fft.rfftn if onesided else jnp.fft.fftn)(x, axes=dims, norm=_FORWARD[divisor])


@lowers(aten._fft_c2r, promote=Promote.WIDEN)
def complex_to_real(x: Array, dims: Sequence[int], divisor: int, last_size: int) -> Array:
    sizes = [*(x.shape[dim] for dim in dims[:-1]), last_size]
    return jnp.fft.irfftn(x, sizes, dims, norm=_INVERSE[divisor])
