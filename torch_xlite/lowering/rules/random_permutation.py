"""randperm: a sort of random keys for small n, and a keyed bijection where XLA's sort is too slow.

The idea of the second is from Mitchell et al., "Bandwidth-Optimal Random Shuffling for GPUs". Ours
is a Feistel network on a grid that has barely more than n cells, with cycle walking for the rest
(Black and Rogaway, "Ciphers with Arbitrary Finite Domains").
"""

import functools
from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering import philox
from torch_xlite.lowering.registry import Stream, lowers
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

LARGEST_SORTED = 4096
ROUNDS = 8


def _infer(op: OpOverload, n: int, **options: Any) -> torch.Tensor:
    """Let the CPU kernel refuse what it would, without having it draw a long permutation."""
    if n < 0:
        return op(n, **options)
    out = options.get("out")
    dtype = (options.get("dtype") or torch.int64) if out is None else out.dtype
    short = aten.randperm.generator(0, generator=torch.Generator(), dtype=dtype)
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


def sort_keys(x: Spec, *, rng: Stream) -> Array:
    high, low, *_ = philox.blocks(rng, x.shape)
    return high << 32 | low


def _by_sorting(rng: Stream, n: int) -> Array:
    keys = sort_keys(Spec((n,), np.dtype(np.uint64)), rng=rng)
    return lax.sort_key_val(keys, lax.iota(np.int32, n))[1]


def _grid(n: int) -> tuple[int, int]:
    columns = 1 << n.bit_length() // 2
    return -(-n // columns), columns


def bijection_on_host(words: np.ndarray, n: int) -> np.ndarray:
    """As `_by_bijection`, from the first word of each of the keys' elements."""
    (rows, columns), keys = _grid(n), words.astype(np.uint32).reshape(ROUNDS, 2)
    cells = _feistel(keys, rows, columns, range(ROUNDS), np.arange(rows * columns, dtype=np.uint32))
    order = cells[:n].copy()
    while (beyond := np.flatnonzero(order >= n)).size:
        order[beyond] = cells[order[beyond]]
    return order


def _by_bijection(rng: Stream, n: int) -> Array:
    rows, columns = _grid(n)
    keys = lax.optimization_barrier(philox.blocks(rng, (ROUNDS, 2))[0].astype(np.uint32))
    rounds = functools.partial(_feistel, keys, rows, columns)
    numbers = functools.partial(jnp.arange, dtype=np.uint32 if n < 2**31 else np.uint64)

    # In one kernel, the chain of steps is too long for a CPU to overlap with the next element's.
    first, second = range(ROUNDS // 2), range(ROUNDS // 2, ROUNDS)
    halfway = lax.optimization_barrier(rounds(first, numbers(rows * columns).reshape(rows, -1)))
    cells = lax.optimization_barrier(rounds(second, halfway)).ravel()
    if cells.size == n:
        return cells

    # The numbers from n up, fewer than a row, are no indices. Where one turns up, it is mapped
    # again until it is an index. Each leap doubles the steps taken.
    def leap(_: Array, ends: Array) -> Array:
        return jnp.where(ends < n, ends, jnp.take(ends, ends - n, mode="clip"))

    ends = lax.fori_loop(0, (cells.size - n).bit_length(), leap, cells[n:])
    places = rounds(reversed(range(ROUNDS)), n + numbers(cells.size - n), undo=True)
    return cells.at[places].set(ends, unique_indices=True)[:n]


def _feistel(
    keys: Any, rows: int, columns: int, rounds: Iterable[int], cells: Any, undo: bool = False
) -> Any:
    """Where these rounds take the numbered cells. They rotate each row and each column in turn.

    With xor in place of rotations, every permutation would be even.
    """

    minimum = cells.__array_namespace__().minimum

    def rotated(x: Array, size: int, fraction: Array) -> Array:
        step = (fraction.astype(np.uint64) * size >> 32).astype(np.uint32)
        x += size - step if undo else step
        return minimum(x, x - size)  # Modulo, since a negative difference wraps around.

    row, column = (part.astype(np.uint32) for part in divmod(cells, columns))
    for index in rounds:
        if index % 2:
            row = rotated(row, rows, _hash(column, keys[index]))
        else:
            column = rotated(column, columns, _hash(row, keys[index]))
    return row.astype(cells.dtype) * columns + column


def _hash(x: Array, key: Array) -> Array:
    """A keyed mix whose upper bits are good. The multipliers are MurmurHash3's."""
    x = (x ^ key[0]) * np.uint32(0x85EBCA6B)
    return ((x ^ x >> 16) + key[1]) * np.uint32(0xC2B2AE35)
