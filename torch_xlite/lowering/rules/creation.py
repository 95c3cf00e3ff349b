"""Copies, fills and ranges."""

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.padding import IGNORED, Declined, Padded, Padding
from torch_xlite.lowering.promotion import convert, is_inexact, opmath
from torch_xlite.lowering.registry import Keyed, Raw, lowers
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


@lowers(aten.copy_, aten.fill_.Scalar, aten.fill_.Tensor, padding=IGNORED)
def copy(target: Spec, source: Raw) -> Array:
    return jnp.broadcast_to(convert(source, target.dtype), target.shape)


@lowers(aten.zero_, padding=IGNORED)
def zero(target: Spec) -> Array:
    """XLA drops the addition of a zero that it knows, although 0.0 + -0.0 is 0.0."""
    value = jnp.zeros((), target.dtype)
    hidden = lax.optimization_barrier(value) if is_inexact(target.dtype) else value
    return jnp.broadcast_to(hidden, target.shape)


def _places(out: Spec, dtype: np.dtype) -> Array:
    """A range fills an `out=` of any shape that has room for exactly its elements."""
    return lax.iota(dtype, out.size).reshape(out.shape)


def _padded_range(call: Padded) -> Array:
    if len(call.out.sizes) != 1:
        raise Declined("the range has several dimensions")
    return call.run()


_RANGE = Padding(_padded_range, exact=True)


@lowers(aten.arange.start_step, aten.arange.start, aten.range.step, padding=_RANGE)
def arange(start: Keyed, end: Keyed, step: Keyed | int = 1, *, out: Spec) -> Array:
    wide = np.dtype(np.float64 if is_inexact(out.dtype) else np.int64)
    return convert(start, wide) + convert(jnp.asarray(step), wide) * _places(out, wide)


@lowers(aten.arange.default, padding=_RANGE)
def arange_to(end: Keyed, *, out: Spec) -> Array:
    return _places(out, np.dtype(np.int64))


@lowers(aten.eye.default, aten.eye.m)
def eye(rows: int, columns: int | None = None, *, out: Spec) -> Array:
    return jnp.eye(rows, columns, dtype=out.dtype)


def spaced(start: Array, end: Array, steps: int) -> Array:
    """Equal steps from `start` to `end`, along a new last dimension. Both ends are exact."""
    start, end = start[..., None], end[..., None]
    if steps == 1:
        return start
    step, place = (end - start) / (steps - 1), jnp.arange(steps)
    forward, backward = (x.astype(step.real.dtype) for x in (place, steps - 1 - place))
    return jnp.where(place < steps // 2, start + step * forward, end - step * backward)


def _endpoints(start: Array, end: Array, dtype: np.dtype) -> list[Array]:
    """Rounded to the result's dtype, and then as wide as the steps between them need."""
    wide = opmath(dtype) if is_inexact(dtype) else np.float64
    return [convert(convert(x, dtype), wide) for x in (start, end)]


_FORMS = ("default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


@lowers(*(getattr(aten.linspace, form) for form in _FORMS))
def linspace(start: Raw, end: Raw, steps: int, *, out: Spec) -> Array:
    start, end = _endpoints(start, end, out.dtype)
    return spaced(start, end, steps).reshape(out.shape)


@lowers(*(getattr(aten.logspace, form) for form in _FORMS))
def logspace(start: Raw, end: Raw, steps: int, base: Raw, *, out: Spec) -> Array:
    wide = np.complex128 if out.dtype.kind == "c" else np.float64
    start, end = (convert(x, wide) for x in _endpoints(start, end, out.dtype))
    return convert(base, wide) ** spaced(start, end, steps).reshape(out.shape)
