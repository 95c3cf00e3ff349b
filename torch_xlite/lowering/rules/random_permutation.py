"""randperm: a sort of random keys for small n, and a keyed bijection where XLA's sort is too slow.

The idea of the second is from Mitchell et al., "Bandwidth-Optimal Random Shuffling for GPUs". Ours
is a Feistel network on a grid that has barely more than n cells, with cycle walking for the rest
(Black and Rogaway, "Ciphers with Arbitrary Finite Domains").
"""

from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import philox
from torch_xlite.lowering.registry import Stream, lowers
from torch_xlite.lowering.schemas import OpOverload

aten = torch.ops.aten

LARGEST_SORTED = 4096
_ROUNDS = 8


def _infer(op: OpOverload, n: int, **options: Any) -> torch.Tensor:
    """Let the CPU kernel refuse what it would, without having it draw a long permutation."""
    out = options.pop("out", None)
    dtype = (options.get("dtype") or torch.int64) if out is None else out.dtype
    short = aten.randperm.generator(min(n, 2), generator=torch.Generator(), dtype=dtype)
    if n - 1 > (2 / torch.finfo(dtype).eps if dtype.is_floating_point else torch.iinfo(dtype).max):
        aten.randperm.generator_out(n, generator=torch.Generator(), out=short.resize_(0))
    return short.new_empty(n, device="meta") if out is None else out.resize_(n)


@lowers(
    aten.randperm.default,
    aten.randperm.generator,
    aten.randperm.out,
    aten.randperm.generator_out,
    infer=_infer,
)
def randperm(n: int, *, rng: Stream) -> Array:
    return _by_sorting(rng, n) if n <= LARGEST_SORTED else _by_bijection(rng, n)


def _by_sorting(rng: Stream, n: int) -> Array:
    high, low, *_ = philox.blocks(rng, (n,))
    return lax.sort_key_val(high << 32 | low, lax.iota(np.int32, n))[1]


def _by_bijection(rng: Stream, n: int) -> Array:
    columns = 1 << n.bit_length() // 2
    rows = -(-n // columns)
    keys = philox.once(rng, lambda: philox.blocks(rng, (_ROUNDS, 2))[0].astype(np.uint32))
    cells = philox.once(rng, lambda: _shuffled_grid(keys, rows, columns))
    if cells.size == n:
        return cells

    # A value from n up is no index, so it is mapped again until it is one. Fewer than a row of
    # cells are such steps. Each pass doubles the steps that they have taken.
    def step(values: Array, spare: Array) -> Array:
        return jnp.where(values < n, values, jnp.take(spare, values - n, mode="clip"))

    passes = (cells.size - n).bit_length()
    return step(cells[:n], lax.fori_loop(0, passes, lambda _, spare: step(spare, spare), cells[n:]))


def _shuffled_grid(keys: Array, rows: int, columns: int) -> Array:
    """A permutation of the cells' numbers. Rounds rotate each row, then each column."""
    row, column = (lax.broadcasted_iota(np.uint32, (rows, columns), axis) for axis in (0, 1))
    for turn in range(0, _ROUNDS, 2):
        # With xor in place of these additions, every permutation would be even.
        column = _rotated(column, columns, _hash(row, keys[turn]))
        row = _rotated(row, rows, _hash(column, keys[turn + 1]))
    dtype = np.int32 if rows * columns < 2**31 else np.int64
    return (row.astype(dtype) * columns + column.astype(dtype)).ravel()


def _rotated(x: Array, size: int, fraction: Array) -> Array:
    x += (fraction.astype(np.uint64) * size >> 32).astype(np.uint32)
    return jnp.minimum(x, x - size)  # Modulo, since a negative difference wraps around.


def _hash(x: Array, key: Array) -> Array:
    """A keyed mix whose upper bits are good. The multipliers are MurmurHash3's."""
    x = (x ^ key[0]) * np.uint32(0x85EBCA6B)
    return ((x ^ x >> 16) + key[1]) * np.uint32(0xC2B2AE35)
