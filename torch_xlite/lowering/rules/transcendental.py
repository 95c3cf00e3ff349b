"""Elementwise exponentials, logarithms, roots and trigonometric functions.

Where a rule is more than JAX's function, that is many ulps out, or wrong at an edge.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import complex_functions
from torch_xlite.lowering.complex_functions import Function
from torch_xlite.lowering.elementwise import binary, unary
from torch_xlite.lowering.promotion import Promote, convert, widen
from torch_xlite.lowering.registry import lowers
from torch_xlite.runtime.dtypes import Spec


def _either(of_real: Function, of_complex: Function) -> Function:
    return lambda x, *rest: (of_complex if x.dtype.kind == "c" else of_real)(x, *rest)


def _log(base: int) -> Function:
    """Exact at the powers of the base, so that `floor` and `ceil` of it count digits."""
    factor = 1 / math.log(base)

    def of_real(x: Array) -> Array:
        limits, y = np.finfo(x.dtype), jnp.log(x) * factor
        low, high = round(math.log(limits.tiny, base)), int(math.log(limits.max, base) - 1e-9)
        powers = [float(base**k) if k >= 0 else 1 / base**-k for k in range(low, high + 1)]
        nearest = jnp.round(y)
        power = jnp.take(np.array(powers, x.dtype), nearest.astype(np.int32) - low, mode="clip")
        return jnp.where((power == x) & (x > 0), nearest, y)

    return _either(of_real, lambda z: complex_functions.scale(complex_functions.log(z), factor))


def _cosh(x: Array, sign: int = 1) -> Array:
    root = jnp.exp(jnp.abs(x) / 2)  # exp(x) overflows before half of it does.
    return 0.5 * root * root + sign * 0.5 / (root * root)


def _sinh(x: Array) -> Array:
    return jnp.where(jnp.abs(x) < 1, jnp.sinh(x), jnp.copysign(_cosh(x, -1), x))


def _tanh(x: Array) -> Array:
    # XLA's reaches 1 too early, which makes `log(1 - tanh(x) ** 2)` infinite.
    far = 1 - 2 / (jnp.exp(2 * jnp.abs(x)) + 1)
    return jnp.where(jnp.abs(x) < 1, jnp.tanh(x), jnp.copysign(far, x))


def log1p(x: Array) -> Array:
    if x.dtype != np.float64:
        return jnp.log1p(x)
    # XLA's is out by 100 ulps near -0.4. The quotient makes up for the rounding of the sum.
    whole = 1 + x
    return jnp.where((x < -0.25) & (x > -0.5), jnp.log(whole) * (x / (whole - 1)), jnp.log1p(x))


def _atanh(x: Array) -> Array:
    return 0.5 * (log1p(x) - log1p(-x))


def _erf(x: Array) -> Array:
    # XLA's wavers as it nears 1, and passes it.
    return jnp.where(jnp.abs(x) < 1, lax.erf(x), jnp.copysign(1 - lax.erfc(jnp.abs(x)), x))


def _lower_x_log_y(op: Any, log: Function) -> None:
    @lowers(op, promote=Promote.FLOAT)
    def x_log_y(x: Array, y: Array, *, out: Spec) -> Array:
        factor = widen(convert(log(y), out.dtype))  # PyTorch rounds this to a half type too.
        return jnp.where((x == 0) & (y == y), 0, x * factor)


_lower_x_log_y(torch.ops.aten.xlogy.Tensor, jnp.log)
_lower_x_log_y(torch.ops.aten.special_xlog1py, log1p)

_OF_REALS: dict[str, Function] = {
    "exp": jnp.exp,
    "exp2": lambda x: jnp.power(2, x),  # jnp.exp2 is inexact at integers.
    "log": jnp.log,
    "sqrt": jnp.sqrt,
    "reciprocal": jnp.reciprocal,
    "sigmoid": jax.nn.sigmoid,
    "sin": jnp.sin,
    "cos": jnp.cos,
    "tan": jnp.tan,
    "asin": jnp.arcsin,
    "acos": jnp.arccos,
    "atan": jnp.arctan,
    "sinh": _sinh,
    "cosh": _cosh,
    "tanh": _tanh,
    "asinh": jnp.arcsinh,
    "acosh": jnp.arccosh,
    "atanh": _atanh,
}
FUNCTIONS = {name: _either(f, getattr(complex_functions, name)) for name, f in _OF_REALS.items()}
FUNCTIONS["rsqrt"] = lambda x: FUNCTIONS["reciprocal"](FUNCTIONS["sqrt"](x))

unary(
    Promote.FLOAT,
    **FUNCTIONS,
    expm1=jnp.expm1,
    log1p=log1p,
    log2=_log(2),
    log10=_log(10),
    erf=_erf,
)
binary(
    Promote.FLOAT,
    "default",
    atan2=jnp.arctan2,
    hypot=jnp.hypot,
    logaddexp=_either(jnp.logaddexp, complex_functions.logaddexp),
)
