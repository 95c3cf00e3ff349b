"""Distributions that are a formula of one Philox block for each element."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import philox
from torch_xlite.lowering.checks import require
from torch_xlite.lowering.padding import BY_POSITION
from torch_xlite.lowering.promotion import convert, is_inexact, opmath
from torch_xlite.lowering.registry import Keyed, Raw, Stream, decomposes, lowers
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

_INT64 = np.iinfo(np.int64)


def _on_a_corner(op: OpOverload, x: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
    """A few elements get the same verdict from the CPU kernel as all of them would."""
    op(x.as_strided([min(size, 2) for size in x.shape], x.stride()), *args, **kwargs)
    return x


def _fill(
    rng: Stream, x: Spec, formula: Callable[[philox.Words, np.dtype], Array], costly: bool = True
) -> Array:
    """`formula` takes words and float32 or float64. A complex number is two such draws."""
    wide = jnp.finfo(opmath(x.dtype)).dtype

    def element(words: philox.Words) -> Array:
        if x.dtype.kind == "c":
            return lax.complex(formula(words[:2], wide), formula(words[2:], wide))
        return convert(formula(words, wide), x.dtype)

    return philox.draw(rng, x.shape, element, costly)


@decomposes(aten.uniform_)
def uniform_complex_half(x: torch.Tensor, *bounds: float, **options: Any) -> torch.Tensor:
    """The rule would see complex64, and so not know where its parts round up to the end."""
    torch.view_as_real(x).uniform_(*bounds, **options)
    return x


@lowers(
    aten.uniform_,
    infer=_on_a_corner,
    when=lambda x, *_, **__: x.dtype != torch.complex32,
    padding=BY_POSITION,
)
def uniform(x: Spec, low: Keyed, high: Keyed, *, rng: Stream) -> Array:
    def formula(words: philox.Words, wide: np.dtype) -> Array:
        start, end = (convert(bound, jnp.finfo(x.dtype).dtype) for bound in (low, high))
        value = philox.unit(words, wide) * (end.astype(wide) - start) + start
        return jnp.minimum(value, lax.nextafter(end, start))  # Rounding must not reach the end.

    return _fill(rng, x, formula, costly=False)


def _standard_normal(words: philox.Words, wide: np.dtype, x: Spec) -> Array:
    """One part of an element. The two parts of a complex one share a variance of 1."""
    z = philox.normal(words, wide)
    return z * math.sqrt(0.5) if x.dtype.kind == "c" else z


@lowers(aten.normal_, infer=_on_a_corner, padding=BY_POSITION)
def normal_(x: Spec, mean: Raw, std: Raw, *, rng: Stream) -> Array:
    def formula(words: philox.Words, wide: np.dtype) -> Array:
        return _standard_normal(words, wide, x) * convert(std, wide) + convert(mean, wide)

    return _fill(rng, x, formula)


@decomposes(aten.normal.float_Tensor, aten.normal.Tensor_Tensor, reads_values=True)
def normal_of_tensor(mean: torch.Tensor | float, std: torch.Tensor, **options: Any) -> torch.Tensor:
    """CUDA too waits for the deviations, and refuses a negative one at the call."""
    valid = std.numel() == 0 or bool(std.min() >= 0)
    torch._check(valid, lambda: "normal expects all elements of std >= 0.0")
    like = mean if isinstance(mean, torch.Tensor) else std
    wide = torch.promote_types(like.dtype, torch.float32)
    z = like.new_empty(torch.broadcast_shapes(like.shape, std.shape), dtype=wide)
    return z.normal_(generator=options.get("generator")).mul_(std).add_(mean).to(like.dtype)


@lowers(aten.normal.Tensor_float, padding=BY_POSITION)
def normal(mean: Raw, std: Raw, *, out: Spec, rng: Stream) -> Array:
    wide = Spec(out.shape, opmath(out.dtype))
    z = _fill(rng, wide, lambda words, dtype: _standard_normal(words, dtype, out))
    return z * convert(std, z.dtype) + convert(mean, z.dtype)


@lowers(aten.log_normal_, infer=_on_a_corner, padding=BY_POSITION)
def log_normal(x: Spec, mean: Raw, std: Raw, *, rng: Stream) -> Array:
    return jnp.exp(normal_(Spec(x.shape, opmath(x.dtype)), mean, std, rng=rng))


@lowers(aten.cauchy_, infer=_on_a_corner, padding=BY_POSITION)
def cauchy(x: Spec, median: Raw, sigma: Raw, *, rng: Stream) -> Array:
    def formula(words: philox.Words, wide: np.dtype) -> Array:
        standard = jnp.tan(philox.signed_unit(words, wide) * (math.pi / 2))
        return standard * convert(sigma, wide) + convert(median, wide)

    return _fill(rng, x, formula)


@lowers(aten.exponential_, infer=_on_a_corner, padding=BY_POSITION)
def exponential(x: Spec, rate: Raw, *, rng: Stream) -> Array:
    return _fill(rng, x, lambda words, wide: philox.exponential(words, wide) / convert(rate, wide))


@lowers(aten.geometric_, infer=_on_a_corner, padding=BY_POSITION)
def geometric(x: Spec, p: Raw, *, rng: Stream) -> Array:
    return jnp.ceil(exponential(Spec(x.shape, np.dtype(np.float64)), -jnp.log1p(-p), rng=rng))


def _integers(rng: Stream, x: Spec, first: Array, last: Array) -> Array:
    """Uniform from `first` to `last`, both included and both int64."""

    def element(words: philox.Words) -> Array:
        steps = philox.up_to(words, (last - first).astype(np.uint64))
        value = convert(first + steps.astype(np.int64), x.dtype)
        if not is_inexact(x.dtype):
            return value
        # Beyond the integers that the dtype holds exactly, rounding can leave the range.
        rounded, infinity = value.astype(np.int64), jnp.asarray(np.inf, x.dtype)
        inward = lax.nextafter(value, jnp.where(rounded > last, -infinity, infinity))
        return jnp.where((rounded > last) | (rounded < first), inward, value)

    return philox.draw(rng, x.shape, element)


def _largest(dtype: np.dtype) -> int:
    """Where `random_` ends by default."""
    if is_inexact(dtype):
        return 2 ** (jnp.finfo(dtype).nmant + 1)
    return 1 if dtype.kind == "b" else min(np.iinfo(dtype).max, _INT64.max)


@lowers(getattr(aten.random_, "from"), infer=_on_a_corner, padding=BY_POSITION)
def random_from(x: Spec, low: Keyed, high: Keyed | None, *, rng: Stream) -> Array:
    if high is None:
        return _integers(rng, x, low, jnp.where(low == _INT64.min, _INT64.max, _largest(x.dtype)))
    return _integers(rng, x, low, high - 1)


@lowers(aten.random_.to, aten.random_.default, infer=_on_a_corner, padding=BY_POSITION)
def random(x: Spec, high: Keyed | None = None, *, rng: Stream) -> Array:
    return random_from(x, jnp.zeros((), np.int64), high, rng=rng)


@lowers(aten.bernoulli_.float, infer=_on_a_corner, padding=BY_POSITION)
def bernoulli_number(x: Spec, p: Raw, *, rng: Stream) -> Array:
    return philox.keep_mask(rng, x.shape, p)


@lowers(aten.bernoulli_.Tensor, padding=BY_POSITION)
def bernoulli_tensor(x: Spec, p: Raw, *, rng: Stream) -> Array:
    require((p >= 0) & (p <= 1), "Expected p_in >= 0 && p_in <= 1 to be true, but got false.")
    return philox.keep_mask(rng, x.shape, p)


@lowers(aten.bernoulli, padding=BY_POSITION)
def bernoulli(p: Raw, *, out: Spec, rng: Stream) -> Array:
    return bernoulli_tensor(out, p, rng=rng)
