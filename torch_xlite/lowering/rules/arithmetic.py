"""Elementwise arithmetic, comparisons and bit operations."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import complex_functions, uniform
from torch_xlite.lowering.checks import require
from torch_xlite.lowering.elementwise import binary, product, quotient, scaled, unary
from torch_xlite.lowering.padding import ELEMENTWISE
from torch_xlite.lowering.promotion import Promote, convert, convert_checked, is_inexact, widen
from torch_xlite.lowering.registry import Raw, Scalar, lowers
from torch_xlite.lowering.rules.transcendental import FUNCTIONS
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten


def _is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


def _term(x: Array, factor: Scalar) -> Array:
    """PyTorch multiplies even by 1, after which an infinite part has made the other NaN."""
    return scaled(x, jnp.asarray(factor, x.dtype) if _is_complex(x.dtype) else factor)


@lowers(aten.add.Tensor, aten.add.Scalar, promote=Promote.COMMON)
def add(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return jnp.add(x, _term(y, alpha))


@lowers(aten.sub.Tensor, aten.sub.Scalar, promote=Promote.COMMON)
def sub(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return add(x, y, 0 - alpha) if _is_complex(x.dtype) else x - scaled(y, alpha)


@lowers(aten.rsub.Tensor, aten.rsub.Scalar, promote=Promote.COMMON, padding=ELEMENTWISE)
def rsub(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return sub(y, x, alpha)


@lowers(aten._add_relu.Tensor, aten._add_relu.Scalar, promote=Promote.COMMON)
def add_relu(x: Array, y: Array, alpha: Scalar = 1) -> Array:
    return clamp(add(x, y, alpha), jnp.zeros((), x.dtype))


@lowers(
    aten.mul.Tensor,
    aten.mul.Scalar,
    promote=Promote.COMMON,
    unrounded=True,
    host=uniform.complex_mul,
    host_if=_is_complex,
)
def mul(x: Array, y: Array) -> Array:
    return product(x, y)


@lowers(aten.div.Tensor, aten.div.Scalar, promote=Promote.FLOAT, unrounded=True)
def div(x: Array, y: Array) -> Array:
    return quotient(x, y)


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode, promote=Promote.COMMON, unrounded=True)
def div_mode(x: Array, y: Array, *, rounding_mode: str | None, out: Spec) -> Array:
    if rounding_mode == "floor":
        return floor_divide(x, y)
    if rounding_mode is None:
        return div(x, y) if is_inexact(x.dtype) else convert(x, out.dtype) / convert(y, out.dtype)
    x, y = jnp.broadcast_arrays(x, _divisor(y))
    return jnp.trunc(convert(x / y, out.dtype)) if is_inexact(x.dtype) else lax.div(x, y)


@lowers(
    aten.floor_divide,
    aten.floor_divide.Scalar,
    padding=ELEMENTWISE,
    promote=Promote.COMMON,
    unrounded=True,
)
def floor_divide(x: Array, y: Array) -> Array:
    if not is_inexact(x.dtype):
        return jnp.floor_divide(x, _divisor(y))
    floor = jnp.floor_divide(x, y)
    return jnp.where(y == 0, x / y, jnp.where(floor == 0, jnp.copysign(0, x / y), floor))


def _divisor(y: Array) -> Array:
    if is_inexact(y.dtype):
        return y
    require(y != 0, "ZeroDivisionError")
    return jnp.where(y == 0, 1, y)  # XLA's compiler dies if it folds a division by 0.


@lowers(aten.addcmul, promote=Promote.COMMON)
def addcmul(x: Array, a: Array, b: Array, *, value: Scalar = 1) -> Array:
    return x + product(_term(a, value), b)


@lowers(aten.addcdiv, promote=Promote.COMMON)
def addcdiv(x: Array, a: Array, b: Array, *, value: Scalar = 1) -> Array:
    return x + quotient(_term(a, value), b)


@lowers(aten.lerp.Scalar, aten.lerp.Tensor, promote=Promote.COMMON, unrounded=True)
def lerp(start: Array, end: Array, weight: Array) -> Array:
    # Starting from the nearer end makes weights of 0 and 1 exact.
    near = jnp.abs(weight) < 0.5
    return jnp.where(near, start, end) + product(end - start, jnp.where(near, weight, weight - 1))


_EXPONENTS: dict[float, Callable[[Array], Array]] = {
    0: jnp.ones_like,
    1: lambda x: x,
    2: lambda x: product(x, x),
    3: lambda x: product(product(x, x), x),
    0.5: FUNCTIONS["sqrt"],
    -0.5: FUNCTIONS["rsqrt"],
    -1: FUNCTIONS["reciprocal"],
    -2: lambda x: FUNCTIONS["reciprocal"](product(x, x)),
}


@lowers(
    aten.pow.Tensor_Scalar,
    promote=Promote.COMMON,
    pinned={"y": tuple(_EXPONENTS)},
    host=uniform.complex_pow,
    host_if=_is_complex,
)
@lowers(aten.pow.Tensor_Tensor, aten.pow.Scalar, promote=Promote.COMMON)
def pow_(x: Array, y: Array) -> Array:
    if not isinstance(y, Array):
        return _EXPONENTS[y](x)
    if x.dtype.kind == "c":
        return complex_functions.power(x, y)
    if is_inexact(x.dtype):
        return jnp.power(x, y)
    if x.dtype == bool:
        return x | ~y
    # JAX's integer power looks at only six bits of the exponent.
    result, square = jnp.ones_like(x * y), x
    for bit in range(8 * y.dtype.itemsize):
        result = jnp.where((y >> bit) & 1 == 1, result * square, result)
        square = square * square
    return jnp.where((y < 0) & (jnp.abs(x) != 1), 0, result)


@lowers(aten.fmod.Tensor, aten.fmod.Scalar, promote=Promote.COMMON)
def fmod(x: Array, y: Array) -> Array:
    return jnp.fmod(x, _divisor(y))


@lowers(
    aten.remainder.Tensor,
    aten.remainder.Scalar,
    aten.remainder.Scalar_Tensor,
    promote=Promote.COMMON,
)
def remainder(x: Array, y: Array) -> Array:
    return jnp.remainder(x, _divisor(y))


@lowers(aten.neg, promote=Promote.COMMON, host=uniform.complex_neg, host_if=_is_complex)
def neg(x: Array) -> Array:
    return -x


@lowers(aten.sign, aten.sgn, promote=Promote.COMMON)
def sign(x: Array) -> Array:
    if x.dtype.kind in "bc":
        return x if x.dtype == bool else jnp.where(x == 0, 0, jnp.sign(x))
    return (x > 0).astype(x.dtype) - (x < 0).astype(x.dtype)  # 0 for NaN and for -0.


def _lowers_choice(*targets: Any, host: Callable[..., Any]) -> Callable[[Any], Any]:
    """For an op that gives one of its operands: the first, if they are equal, as 0 and -0 are."""
    return lowers(*targets, promote=Promote.EXACT, host=host, host_if=is_inexact)


@lowers(aten.clamp, promote=Promote.EXACT)
@_lowers_choice(aten.clamp.Tensor, host=uniform.clamp)
def clamp(x: Array, low: Array | None = None, high: Array | None = None) -> Array:
    if low is not None:
        x = jnp.where((x < low) | (low != low), low, x)
    if high is not None:
        x = jnp.where((x > high) | (high != high), high, x)
    return x


@lowers(aten.clamp_min, promote=Promote.EXACT)
@_lowers_choice(aten.clamp_min.Tensor, aten.maximum, host=uniform.maximum)
def clamp_min(x: Array, low: Array) -> Array:
    return clamp(x, low, None)


@lowers(aten.clamp_max, promote=Promote.EXACT)
@_lowers_choice(aten.clamp_max.Tensor, aten.minimum, host=uniform.minimum)
def clamp_max(x: Array, high: Array) -> Array:
    return clamp(x, None, high)


@_lowers_choice(aten.fmax, host=uniform.first_on_ties(torch.fmax))
def fmax(x: Array, y: Array) -> Array:
    return jnp.where((x < y) | (x != x), y, x)


@_lowers_choice(aten.fmin, host=uniform.first_on_ties(torch.fmin))
def fmin(x: Array, y: Array) -> Array:
    return jnp.where((x > y) | (x != x), y, x)


@lowers(aten.where.self, promote=Promote.EXACT)
def where(condition: Raw, x: Array, y: Array) -> Array:
    return jnp.where(condition, x, y)


@lowers(aten.masked_fill.Scalar)
def masked_fill(x: Array, mask: Raw, value: Raw) -> Array:
    return jnp.where(mask, convert(value, x.dtype), x)


@lowers(aten.masked_fill.Tensor, padding=ELEMENTWISE)
def masked_fill_from_tensor(x: Array, mask: Raw, value: Raw) -> Array:
    return masked_fill(x, mask, convert_checked(value, x.dtype))


@lowers(aten.nan_to_num)
def nan_to_num(x: Array, nan: Raw | None, posinf: Raw | None, neginf: Raw | None) -> Array:
    if not is_inexact(x.dtype):
        return x
    part = jnp.finfo(x.dtype).dtype
    nan, posinf, neginf = jax.tree.map(lambda value: convert(value, part), (nan, posinf, neginf))
    return jnp.nan_to_num(x, nan=0 if nan is None else nan, posinf=posinf, neginf=neginf)


@lowers(aten.round.decimals, promote=Promote.COMMON)
def round_decimals(x: Array, *, decimals: int) -> Array:
    if not is_inexact(x.dtype):
        return x
    scale = 10.0 ** abs(decimals)
    return jnp.round(x / scale) * scale if decimals < 0 else jnp.round(x * scale) / scale


@lowers(aten.frexp.Tensor, promote=Promote.WIDEN)
def frexp(x: Array) -> tuple[Array, Array]:
    return jnp.frexp(x)


@lowers(aten.angle, promote=Promote.FLOAT)
def angle(x: Array) -> Array:
    return jnp.angle(x) if x.dtype.kind == "c" else jnp.where(x != x, x, (x < 0) * np.pi)


@lowers(aten.copysign.Tensor, aten.copysign.Scalar, promote=Promote.FLOAT)
def copysign(x: Array, y: Array) -> Array:
    return jnp.copysign(x, y)


def _gcd(x: Array, y: Array) -> Array:
    """JAX's never ends for the lowest integer, which has no absolute value."""

    def step(pair: tuple[Array, Array]) -> tuple[Array, Array]:
        a, b = pair
        return jnp.where(a == 0, a, lax.rem(b, a | (a == 0))), jnp.where(a == 0, b, a)

    x, y = jnp.broadcast_arrays(jnp.abs(x), jnp.abs(y))
    return lax.while_loop(lambda pair: jnp.any(pair[0] != 0), step, (x, y))[1]


def _lcm(x: Array, y: Array) -> Array:
    x, y, divisor = jnp.broadcast_arrays(x, y, _gcd(x, y))
    wide = np.int32 if x.dtype.itemsize < 4 else x.dtype  # As in C, where it overflows later.
    return jnp.abs(lax.div(x, divisor | (divisor == 0)).astype(wide) * y.astype(wide))


def _rounding(function: Callable[[Array], Array]) -> Callable[[Array], Array]:
    return lambda x: function(x) if is_inexact(x.dtype) else x


unary(
    Promote.COMMON,
    abs=lambda x: complex_functions.modulus(x) if x.dtype.kind == "c" else jnp.abs(x),
    ceil=_rounding(jnp.ceil),
    floor=_rounding(jnp.floor),
    round=_rounding(jnp.round),
    trunc=_rounding(jnp.trunc),
    frac=lambda x: x - jnp.trunc(x),
    isposinf=jnp.isposinf,
    isneginf=jnp.isneginf,
    isnan=jnp.isnan,
    isinf=jnp.isinf,
    signbit=jnp.signbit,
    bitwise_not=jnp.invert,
    logical_not=lambda x: x == 0,
    _conj_physical=jnp.conj,
    conj_physical_=jnp.conj,
)
binary(
    Promote.EXACT,
    "Tensor Scalar",
    eq=jnp.equal,
    ne=jnp.not_equal,
    lt=jnp.less,
    le=jnp.less_equal,
    gt=jnp.greater,
    ge=jnp.greater_equal,
    bitwise_and=jnp.bitwise_and,
    bitwise_or=jnp.bitwise_or,
    bitwise_xor=jnp.bitwise_xor,
    __lshift__=jnp.left_shift,
    __rshift__=jnp.right_shift,
)
binary(
    Promote.EXACT, "Tensor", bitwise_left_shift=jnp.left_shift, bitwise_right_shift=jnp.right_shift
)
binary(
    Promote.EXACT,
    "default",
    gcd=_gcd,
    lcm=_lcm,
    nextafter=jnp.nextafter,
    heaviside=lambda x, at_zero: jnp.where(x == 0, at_zero, x > 0),
    polar=lambda r, angle: lax.complex(r * jnp.cos(angle), r * jnp.sin(angle)),
    logical_and=lambda x, y: (x != 0) & (y != 0),
    logical_or=lambda x, y: (x != 0) | (y != 0),
    logical_xor=lambda x, y: (x != 0) ^ (y != 0),
    complex=lambda x, y: lax.complex(*jnp.broadcast_arrays(widen(x), widen(y))),
)
