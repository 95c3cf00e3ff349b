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

from torch_xlite.lowering.registry import Stream

Words = Sequence[Array]
"""Arrays of 32-bit values, held as uint64 so that their products need no conversion."""

LOW = np.uint64(0xFFFFFFFF)
_MULTIPLIERS = np.uint64(0xD2511F53), np.uint64(0xCD9E8D57)
_KEY_STEPS = np.uint64(0x9E3779B9), np.uint64(0xBB67AE85)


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
    position = rng.offset + lax.iota(np.uint64, math.prod(shape)).reshape(shape)
    counter = position, position >> 32, jnp.asarray(turn, np.uint64), jnp.zeros((), np.uint64)
    return philox(counter, (rng.seed, rng.seed >> 32))


def once(rng: Stream, draw: Callable[[], Array]) -> Array:
    """The draw, computed into memory by a kernel of its own.

    On the CPU, XLA takes integer arithmetic for free. It would repeat Philox in each consumer, and
    for each element of a broadcast. It drops optimization barriers, but never fuses past a branch.
    """

    def branch() -> Array:
        like = jax.eval_shape(draw)
        return lax.cond(rng.seed | 1 != 0, draw, lambda: jnp.zeros(like.shape, like.dtype))

    return lax.platform_dependent(cpu=branch, default=draw)


def unit(words: Words, dtype: Any) -> Array:
    """Uniform on [0, 1): 24 bits of the first word as float32, or 53 of two as float64."""
    if dtype == np.float32:
        return (words[0] >> 8).astype(np.int32).astype(dtype) * 2.0**-24
    return (words[0] << 21 | words[1] >> 11).astype(np.int64).astype(dtype) * 2.0**-53


def signed_unit(words: Words, dtype: Any) -> Array:
    """Uniform on (-1, 1), symmetric, and never zero."""
    return (2 * unit(words, dtype) - 1) + jnp.finfo(dtype).epsneg


def normal(words: Words, dtype: Any) -> Array:
    """Standard normal, as float32 or float64."""
    return math.sqrt(2) * lax.erf_inv(signed_unit(words, dtype))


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


def keep_mask(rng: Stream, shape: tuple[int, ...], p: Any) -> Array:
    """Booleans that are true with probability `p`, a number or an array that broadcasts."""

    def draw() -> Array:
        limit = jnp.asarray(p, np.float64) * 2.0**32 - 0.5
        return blocks(rng, shape)[0].astype(np.uint32).astype(np.float64) < limit

    return once(rng, draw)
