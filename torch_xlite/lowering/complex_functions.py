"""Elementary functions of complex arrays, with the branch cuts and special values of C99 Annex G.

JAX's own ignore the sign of a zero, so they take the wrong side of a cut for a conjugated real.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

Function = Callable[..., Array]

_NAN = complex(np.nan, np.nan)


def scale(z: Array, factor: Array | float) -> Array:
    """Unlike a complex product, this keeps an infinite part from making the other NaN."""
    return lax.complex(z.real * factor, z.imag * factor)


def multiply(z: Array, w: Array) -> Array:
    """The plain formula, as in PyTorch. Unlike C99's, it lets an infinity become NaN."""
    return lax.complex(z.real * w.real - z.imag * w.imag, z.real * w.imag + z.imag * w.real)


def divide(z: Array, w: Array) -> Array:
    """By Smith's method, as in PyTorch. The sign of a zero divisor does not count."""
    flat = jnp.abs(w.real) >= jnp.abs(w.imag)
    large, small = jnp.where(flat, w.real, w.imag), jnp.where(flat, w.imag, w.real)
    ratio = small / large
    factor = 1 / (large + small * ratio)
    real = jnp.where(flat, z.real + z.imag * ratio, z.real * ratio + z.imag)
    imag = jnp.where(flat, z.imag - z.real * ratio, z.imag * ratio - z.real)
    return jnp.where(w == 0, scale(z, np.inf), scale(lax.complex(real, imag), factor))


def _multiply_infinities(z: Array, w: Array) -> Array:
    """C99's product. Where the plain formula leaves only NaNs, an infinity gives its direction."""

    def direction(v: Array) -> Array:
        def part(x: Array) -> Array:
            unit = jnp.copysign(jnp.isinf(x).astype(x.dtype), x)
            return jnp.where(jnp.isinf(v) | jnp.isnan(x), unit, x)

        return lax.complex(part(v.real), part(v.imag))

    plain = multiply(z, w)
    lost = jnp.isnan(plain.real) & jnp.isnan(plain.imag) & (jnp.isinf(z) | jnp.isinf(w))
    return jnp.where(lost, scale(multiply(direction(z), direction(w)), np.inf), plain)


def exp(z: Array) -> Array:
    w = _with_real(jnp.exp(z), _spins_at_infinity(z), np.inf)
    w = lax.complex(w.real, jnp.where(z.imag == 0, z.imag, w.imag))
    vanished = (z.real == -np.inf) & _spins_at_infinity(z)
    return jnp.where(vanished, lax.complex(jnp.zeros_like(z.real), jnp.copysign(0, z.imag)), w)


def exp2(z: Array) -> Array:
    return exp(scale(z, math.log(2)))


def log(z: Array) -> Array:
    return _with_real(jnp.log(z), jnp.isinf(z), np.inf)


def modulus(z: Array) -> Array:
    return jnp.where(jnp.isinf(z), np.inf, jnp.abs(z))


def power(z: Array, w: Array) -> Array:
    """In double precision, since the exponential magnifies the logarithm's rounding error."""
    return exp(_multiply_infinities(w.astype(np.complex128), log(z.astype(np.complex128))))


def reciprocal(z: Array) -> Array:
    """PyTorch departs from C99 here: zero has no sign, and two infinite parts have no ratio."""
    undefined = jnp.isnan(z) | (jnp.isinf(z.real) & jnp.isinf(z.imag))
    return jnp.where(undefined, _NAN, _with_real(1 / z, z == 0, np.inf))


def sigmoid(z: Array) -> Array:
    return reciprocal(1 + exp(-z))


def logaddexp(z: Array, w: Array) -> Array:
    less, more = jnp.where(z.real < w.real, z, w), jnp.where(z.real < w.real, w, z)
    value = jnp.where(less.real == np.inf, log(exp(z) + exp(w)), more + jnp.log1p(exp(less - more)))
    value = jnp.where(more.real == -np.inf, less, value)
    return jnp.where(jnp.isnan(z) | jnp.isnan(w), _NAN, value)


def _upper_half(function: Function) -> Function:
    """Evaluate above the real axis, and mirror. A NaN spreads, unless an infinity decides."""

    def mirrored(z: Array) -> Array:
        w = function(lax.complex(z.real, jnp.abs(z.imag)))
        w = jnp.where(jnp.isnan(z) & ~jnp.isinf(z), _NAN, w)
        return jnp.where(jnp.signbit(z.imag), w.conj(), w)

    return mirrored


@_upper_half
def sqrt(z: Array) -> Array:
    w = _with_real(jnp.sqrt(z), jnp.isinf(z.imag) | (z.real == np.inf), np.inf)
    return lax.complex(w.real, jnp.where(jnp.isinf(z.imag) | (z.real == -np.inf), np.inf, w.imag))


def asin(z: Array) -> Array:
    return _with_real(_upper_half(jnp.arcsin)(z), z.real == 0, z.real)


def acos(z: Array) -> Array:
    return _with_real(_upper_half(jnp.arccos)(z), z.real == 0, np.pi / 2)


def atanh(z: Array) -> Array:
    w = _with_real(_upper_half(jnp.arctanh)(z), z.real == 0, z.real)
    return lax.complex(w.real, jnp.where(jnp.isnan(z.imag), np.nan, w.imag))


def tanh(z: Array) -> Array:
    return _with_real(jnp.tanh(z), z.real == 0, z.real)


def _hyperbolic(z: Array, first: Function, second: Function) -> Array:
    """`first(x) cos(y) + i second(x) sin(y)`. JAX's difference of exponentials cancels near 0."""
    wide = z.astype(np.complex128)

    def product(a: Array, b: Array) -> Array:
        return jnp.where(((a == 0) | (b == 0)) & jnp.isnan(a * b), 0, a * b)

    x, y = wide.real, wide.imag
    w = lax.complex(product(first(x), jnp.cos(y)), product(second(x), jnp.sin(y)))
    return _with_real(w, _spins_at_infinity(z), np.inf).astype(z.dtype)


def sinh(z: Array) -> Array:
    return _hyperbolic(z, jnp.sinh, jnp.cosh)


def cosh(z: Array) -> Array:
    return _hyperbolic(z, jnp.cosh, jnp.sinh)


def cos(z: Array) -> Array:
    return cosh(lax.complex(-z.imag, z.real))


def _turned(function: Function) -> Function:
    """`-i f(iz)` for an odd `f`, by exchanging parts, which is exact."""

    def exchange(z: Array) -> Array:
        return lax.complex(z.imag, z.real)

    return lambda z: exchange(function(exchange(z)))


def _spins_at_infinity(z: Array) -> Array:
    return jnp.isinf(z.real) & ~jnp.isfinite(z.imag)


def _with_real(w: Array, where: Array, real: Array | float) -> Array:
    return lax.complex(jnp.where(where, real, w.real), w.imag)


acosh = _upper_half(jnp.arccosh)
sin, tan, asinh, atan = map(_turned, (sinh, tanh, asin, atanh))
