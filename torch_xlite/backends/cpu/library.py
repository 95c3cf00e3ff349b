"""Calls one of ATen's kernels inside an XLA program, where XLA's own is far slower."""

import contextlib
import contextvars
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend import core

from torch_xlite import _C
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

ADDRESS = Spec((), np.dtype(np.uint64))
"""An operand of this type stands for the CPU tensor at that address, which XLA could not hold."""

_TARGET = "xlite_aten"

# ATen allocates each result, which is then copied. A piece this small is still in the cache.
_PIECE_BYTES = 1 << 20

# From this many elements on, a kernel that works along rows makes up for the cost of calling it.
_MANY = 1 << 15
# From this many on, a vectorized kernel gains more than is lost by ending a fusion.
_MANY_ELEMENTS = 1 << 17

# Those that csrc/library.cpp can hand to ATen, whose kernels for real numbers take them all.
_REAL = tuple(map(np.dtype, ("u1", "i1", "i2", "i4", "i8", "f2", jnp.bfloat16, "f4", "f8")))

_threads: contextvars.ContextVar[int] = contextvars.ContextVar("threads")

jax.ffi.register_ffi_target(_TARGET, _C.LIBRARY_HANDLER, platform="cpu")


class Cut(NamedTuple):
    """An operand of which each piece of a call sees only its own rows."""

    array: Array


@contextlib.contextmanager
def with_threads(count: int) -> Iterator[None]:
    """Trace for a client that has this many threads."""
    token = _threads.set(count)
    try:
        yield
    finally:
        _threads.reset(token)


def threads() -> int:
    return _threads.get()


def calls_in(jaxpr: core.Jaxpr) -> Counter[str]:
    """The names of the ops that a program gives to ATen."""
    calls = (eqn.params for eqn in jaxpr.eqns if eqn.params.get("target_name") == _TARGET)
    attributes = (dict(call["attributes"]) for call in calls)
    names = (f"{a['name'].replace('::', '.')}.{a['overload'] or 'default'}" for a in attributes)
    return sum(map(calls_in, core.subjaxprs(jaxpr)), Counter(names))


def pieces(rows: int, nbytes: int = 0) -> int:
    """Into how many pieces to cut this many rows, whose results have this size."""
    count = threads()
    if 2 * rows <= count:
        return 1  # ATen then spreads the work over its own threads.
    return min(rows, count * max(1, nbytes // (count * _PIECE_BYTES)))


def call(
    op: OpOverload,
    arguments: Sequence[Any],
    results: Mapping[int, Spec],
    count: int,
    channels_last: bool = False,
    limits: Sequence[float] = (),
) -> Sequence[Array]:
    """Run the op in `count` pieces, and join the pieces' results along the first axis.

    There is one argument for each of the schema's: an array, a `Cut`, None, numbers or a text.
    `results` picks among the op's returns by position. With `channels_last`, the kernel sees the
    last axis of each array as its second. With two `limits`, the results are clamped.
    """
    operands, words = [], []
    for argument in arguments:
        if isinstance(argument, Cut | Array):
            operands.append(argument.array if isinstance(argument, Cut) else argument)
            words.append(int(isinstance(argument, Cut)))
        elif isinstance(argument, str):
            words += [len(argument), *argument.encode()]
        elif isinstance(argument, float):
            words += [1, int(np.float64(argument).view(np.int64))]
        else:
            words += [-1] if argument is None else [np.size(argument), *np.ravel(argument)]
    tensors = [x for x in operands if (x.shape, x.dtype) != ADDRESS]
    for dtype in [x.dtype for x in tensors] + [spec.dtype for spec in results.values()]:
        if dtype not in (*_REAL, np.bool_):  # When the program runs, all of it would fail.
            raise TypeError(f"{op} cannot be called on {dtype} inside a program")
    return jax.ffi.ffi_call(_TARGET, [jax.ShapeDtypeStruct(*spec) for spec in results.values()])(
        *operands,
        name=op._schema.name,
        overload=op._schema.overload_name,
        arguments=np.array(words, np.int64),
        returns=np.array(list(results), np.int64),
        pieces=np.int64(count),
        channels_last=channels_last,
        limits=np.array(limits, np.float64),
    )


def suits_elements(x: Any) -> bool:
    """Whether `elementwise` can take such arrays, and would be worth its while."""
    return x.size >= _MANY_ELEMENTS and x.dtype in ("f4", "f8")


def elementwise(op: OpOverload, *arrays: Array) -> Array:
    """Run an op whose operands and result all have one shape and dtype."""
    flat = Spec((arrays[0].size,), arrays[0].dtype)
    operands = [Cut(lax.reshape(x, flat.shape)) for x in arrays]
    return call(op, operands, {0: flat}, pieces(flat.size, flat.nbytes))[0].reshape(arrays[0].shape)


def suits_rows(x: Array) -> bool:
    """Whether `along_rows` can take the array, and would be worth its while."""
    return x.size >= _MANY and x.dtype in _REAL


def along_rows(
    op: OpOverload, rows: Array, options: Sequence[Any], width: int, dtypes: Mapping[int, Any]
) -> list[Array]:
    """Run an op that turns each row of its first argument into `width` elements of each result."""
    lead = (rows.size // rows.shape[-1],) if rows.ndim > 1 else ()  # Vectors have faster kernels.
    results = {i: Spec((*lead, width), np.dtype(dtype)) for i, dtype in dtypes.items()}
    count = pieces(lead[0], sum(spec.nbytes for spec in results.values())) if lead else 1
    found = call(op, (Cut(rows.reshape(*lead, -1)), *options), results, count)
    return [array.reshape(*rows.shape[:-1], width) for array in found]
