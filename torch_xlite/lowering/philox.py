"""Random bits from Philox4x32-10 (Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3").

Element `i` of a draw, in row-major order, owns the block of four words at counter
`(offset + i, turn)`, under the seed as key. Users store generator states, so this layout and each
op's use of the words are a format: docs/random.md states it, and golden values pin it.

Most draws use one word of the four. Spreading a block over four elements would save three quarters
of the multiplications, but XLA does not vectorize the interleaving, which is ten times slower.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.lowering.promotion import may_contract
from torch_xlite.lowering.registry import Stream

Words = Sequence[Array]
"""Arrays of 32-bit values, held as uint64 so that their products need no conversion."""

LOW = np.uint64(0xFFFFFFFF)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)
_ROW = 64
_MANY = 1 << 16
"""Up to this many elements, a second kernel costs more to compile than it is likely to save."""
# The normal quantile over its argument, as a polynomial in `t` of `normal`, highest power first.
# A minimax fit to SciPy's erfcinv, with a relative error of 3e-6.
_QUANTILE = (
    -0.000152128705,
    0.00173938135,
    -0.00751682557,
    0.0129727516,
    0.00410589017,
    -0.046974767,
    0.0416151434,
    0.0789583847,
    -0.202753425,
    0.114926524,
    1.68720746,
    2.38093901,
)


def philox(counter: Words, key: Words) -> Words:
    """The block of four words for a counter of four and a key of two."""
    (a, b, c, d), (k0, k1) = counter, key
    for _ in range(10):
        first, second = (a & LOW) * _MULTIPLIERS[0], (c & LOW) * _MULTIPLIERS[1]
        a, b, c, d = (second >> 32) ^ b ^ k0, second, (first >> 32) ^ d ^ k1, first
        k0, k1 = k0 + _KEY_STEPS[0], k1 + _KEY_STEPS[1]
    return a & LOW, b & LOW, c & LOW, d & LOW


@functools.partial(jax.jit, static_argnames="shape")  # Traces the rounds once for each shape.
def blocks(rng: Stream, shape: tuple[int, ...], turn: Any = 0) -> Words:
    """Each element's four words. An element that needs more takes another turn."""
    seed = jnp.broadcast_to(rng.seed, shape)  # As a scalar it would get a kernel of its own.
    elements = lax.iota(np.uint64, math.prod(shape)).reshape(shape)
    return blocks_at(rng._replace(seed=seed), elements, turn)


def blocks_at(rng: Stream, elements: Array, turn: Any = 0) -> Words:
    position = rng.offset + elements
    counter = position, position >> 32, jnp.asarray(turn, np.uint64), jnp.zeros((), np.uint64)
    return philox(counter, (rng.seed, rng.seed >> 32))


def draw(
    rng: Stream, shape: tuple[int, ...], formula: Callable[[Words], Array], costly: bool = False
) -> Array:
    """An elementwise formula of each element's words. It may use no other array but scalars.

    The result is stored. XLA takes integer arithmetic for free, and would otherwise repeat Philox
    in each consumer and for each element of a broadcast. For a costly formula the words are stored
    too, or the chain of steps is too long for a CPU to overlap with the next element's.
    """
    # XLA vectorizes neither short rows nor a long one that its threads cannot share evenly.
    size = math.prod(shape)
    words = blocks(rng, (-(-size // _ROW), _ROW))
    if costly and size > _MANY:
        words = [lax.optimization_barrier(w.astype(np.uint32)).astype(np.uint64) for w in words]
    with may_contract():  # The streams were fixed so, and a polynomial takes half the steps.
        values = formula(words)
    return lax.optimization_barrier(values).ravel()[:size].reshape(shape)


def unit(words: Words, dtype: Any) -> Array:
    """Uniform on [0, 1): 24 bits of the first word as float32, or 53 of two as float64."""
    if dtype == np.float32:
        return (words[0] >> 8).astype(np.int32).astype(dtype) * 2.0**-24
    return (words[0] << 21 | words[1] >> 11).astype(np.int64).astype(dtype) * 2.0**-53


def signed_unit(words: Words, dtype: Any) -> Array:
    """Uniform on (-1, 1), symmetric, and never zero."""
    return (2 * unit(words, dtype) - 1) + jnp.finfo(dtype).epsneg


def normal(words: Words, dtype: Any) -> Array:
    """Standard normal, by inversion: of one word as float32, or of two as float64."""
    if dtype == np.float64:
        return math.sqrt(2) * lax.erf_inv(signed_unit(words, dtype))
    # erf_inv would be slower, and could tell only 24 bits apart in the tails, which end at 5.4.
    word = words[0].astype(np.uint32)
    tails = ((word >> 1).astype(np.int32).astype(dtype) + 0.5) * 2.0**-31
    t = jnp.sqrt(3 - jnp.log(tails * (2 - tails))) - 2.5
    # Two chains of half the length run side by side.
    odd, even = (jnp.asarray(first, dtype) for first in _QUANTILE[:2])
    for high, low in zip(_QUANTILE[2::2], _QUANTILE[3::2]):
        odd, even = odd * (t * t) + high, even * (t * t) + low
    return jnp.where(word & 1 == 0, 1 - tails, tails - 1) * (odd * t + even)


def exponential(words: Words, dtype: Any) -> Array:
    """Exponential with mean 1, and never zero. Small values keep all the bits, as races need."""
    if dtype == np.float32:
        fraction = (words[0].astype(np.uint32).astype(dtype) + 0.5) * 2.0**-32
    else:
        fraction = unit(words, dtype) + 2.0**-54
    return -jnp.log1p(-jnp.minimum(fraction, 1 - jnp.finfo(dtype).epsneg))


def up_to(words: Words, last: Array) -> Array:
    """Uniform on the uint64 values 0 to `last`: the 128-bit fraction times their count."""
    high, low = last >> 32, (last & LOW) + 1
    carry = jnp.zeros((), np.uint64)
    for word in reversed(words):
        carry = word * high + (carry >> 32) + ((word * low + (carry & LOW)) >> 32)
    return carry


def keep_limit(p: Any) -> Any:
    """What a word is below with this probability, which is in float64."""
    return p * 2.0**32 - 0.5


@functools.partial(jax.jit, static_argnames="shape")
def keep_mask(rng: Stream, shape: tuple[int, ...], p: Any) -> Array:
    """Booleans that are true with probability `p`, a number or an array that broadcasts."""
    limit = keep_limit(jnp.asarray(p, np.float64))
    if limit.ndim:
        return draw(rng, shape, lambda words: words[0].astype(np.uint32)) < limit
    return draw(rng, shape, lambda words: keeps(words, p))


def keeps(words: Words, p: Any) -> Array:
    return words[0] < jnp.ceil(keep_limit(jnp.asarray(p, np.float64))).astype(np.uint64)
