"""How a rule runs on padded arrays, so that one program serves many lengths.

A padded array is larger than its tensor along some dimensions, and anything may lie in the
padding. An op's `Padding` keeps that out of the true elements of its results, or declines.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from torch_xlite.lowering.promotion import is_inexact
from torch_xlite.lowering.shapes import axes
from torch_xlite.runtime.dtypes import Spec

Dims = Iterable[int] | None
"""Counted from the front. None stands for all."""

_PLAIN = frozenset(
    """abs add clamp clamp_max clamp_min div eq ge gt isnan le lt masked_fill maximum minimum mul ne
    neg relu rsub sub threshold_backward where""".split()  # noqa: SIM905
)


class Declined(Exception):
    """The op cannot be padded along these dimensions."""


@dataclasses.dataclass(frozen=True)
class Extent:
    """A tensor's true sizes. Those that are arrays are known only at run time."""

    sizes: tuple[Any, ...]

    def padded(self, dims: Dims = None) -> list[int]:
        """Those of the dimensions that have padding."""
        dims = range(len(self.sizes)) if dims is None else dims
        return [dim for dim in dims if not isinstance(self.sizes[dim], int)]

    def count(self, dims: Dims = None) -> Any:
        return math.prod(self.sizes if dims is None else [self.sizes[dim] for dim in dims])

    def inside(self, shape: tuple[int, ...], dims: Dims = None) -> Any:
        """Whether each element lies outside the padding of these dimensions."""
        masks = (
            lax.broadcasted_iota(np.int64, shape, dim) < self.sizes[dim]
            for dim in self.padded(dims)
        )
        return functools.reduce(operator.and_, masks, np.True_)

    def fill(self, x: Array, value: Any, dims: Dims = None) -> Array:
        """With a number, or what a function gives for the dtype, in the padding."""
        if not self.padded(dims):
            return x
        value = value(x.dtype) if callable(value) else value
        return jnp.where(self.inside(x.shape, dims), x, np.array(value).astype(x.dtype))

    def pack(self, x: Array) -> Array:
        """In the same shape, with the true elements first in row-major order."""
        rest, coordinates = lax.iota(np.int64, math.prod(lead := self._lead(x))), list[Array]()
        for size in reversed(self.sizes[: len(lead)]):
            coordinates.insert(0, lax.rem(rest, np.int64(0) + size))
            rest = lax.div(rest, np.int64(0) + size)
        return _rows(x, lead, coordinates, lead)

    def spread(self, x: Array) -> Array:
        """The inverse of `pack`."""
        lead = self._lead(x)
        coordinates = [lax.broadcasted_iota(np.int64, lead, dim) for dim in range(len(lead))]
        return _rows(x, lead, coordinates, self.sizes)

    def _lead(self, x: Array) -> tuple[int, ...]:
        """The shape of the rows that padding moves, or () if it only follows the last."""
        last = max(self.padded(), default=0)
        return x.shape[: last + 1] if math.prod(x.shape[:last]) > 1 else ()


def _rows(x: Array, lead: tuple[int, ...], coordinates: list[Array], sizes: Any) -> Array:
    if not lead:
        return x
    place = coordinates[0]
    for coordinate, size in zip(coordinates[1:], sizes[1:]):
        place = place * size + coordinate
    return jnp.take(lax.collapse(x, 0, len(lead)), place.ravel(), 0, mode="clip").reshape(x.shape)


class Padded(NamedTuple):
    """A call of a rule on padded arrays."""

    function: Callable[..., Any]
    arguments: dict[str, Any]
    extents: dict[str, Any]
    """By the same names: an extent for each tensor, and None for anything else."""
    out: Extent
    """That of the first result."""

    @property
    def first(self) -> str:
        return next(iter(self.arguments))

    @property
    def tensors(self) -> dict[str, Extent]:
        """The extents of the arguments that are single tensors."""
        return {name: each for name, each in self.extents.items() if isinstance(each, Extent)}

    def filled(self, name: str, value: Any, dims: Dims = None) -> Any:
        x, extent = self.arguments[name], self.extents[name]
        return x if extent is None or isinstance(x, Spec) else extent.fill(x, value, dims)

    def refuse(self, name: str, dims: Dims = None) -> None:
        """Decline if an argument is padded along these dimensions."""
        if self.extents.get(name) and self.extents[name].padded(dims):
            raise Declined(f"{self.function.__name__} cannot take a padded `{name}`")

    def run(self, **changes: Any) -> Any:
        """Call the rule itself, since a kernel that replaces it knows nothing of padding."""
        return self.function(**self.arguments | changes)


class Padding(NamedTuple):
    """How an op treats padding."""

    form: Callable[[Padded], Any]
    exact: bool = False
    """Whether its results have the very bits that they have without."""
    implied: tuple[str, ...] = ()
    """The constants that only restate a size. The rule gets None for them."""


def lowest(dtype: np.dtype) -> Any:
    return -np.inf if is_inexact(dtype) else False if dtype.kind == "b" else np.iinfo(dtype).min


def highest(dtype: np.dtype) -> Any:
    return np.inf if is_inexact(dtype) else True if dtype.kind == "b" else np.iinfo(dtype).max


def _elementwise(call: Padded) -> Any:
    """An integer in the padding could fail the check of a divisor."""
    integers = (name for name in call.tensors if call.arguments[name].dtype.kind in "iub")
    return call.run(**{name: call.filled(name, 1) for name in integers})


ELEMENTWISE = Padding(_elementwise)


def elementwise(name: str) -> Padding:
    """For the op of that name. Beyond plain arithmetic, the kernel may depend on the size."""
    return ELEMENTWISE._replace(exact=name in _PLAIN)


IGNORED = Padding(Padded.run, exact=True)
"""For an op whose true elements come from true elements, wherever those lie."""


def along(exact: bool = False, **values: Any) -> Padding:
    """For an op that works along `dim`. Padding there takes these values, or else is declined."""

    def form(call: Padded) -> Any:
        dim = call.arguments.get("dim")
        dims = axes(dim, call.arguments[call.first].ndim)
        if not values:
            call.refuse(call.first, dims)
        return call.run(**{name: call.filled(name, value, dims) for name, value in values.items()})

    return Padding(form, exact)


def in_batch(*batched: str) -> Padding:
    """For an op on whole samples. The arguments that hold those get samples of zeros."""

    def form(call: Padded) -> Any:
        for name, extent in call.tensors.items():
            call.refuse(name, range(1, len(extent.sizes)) if name in batched else None)
        return call.run(**{name: call.filled(name, 0) for name in batched})

    return Padding(form)


def told(exact: bool = False) -> Padding:
    """For a rule that minds the padding itself, given its first argument's `extent`."""
    return Padding(lambda call: call.run(extent=call.extents[call.first]), exact)


def _flat(call: Padded) -> Any:
    shape = jnp.broadcast_shapes(*(call.arguments[name].shape for name in call.tensors))
    size, true = math.prod(shape), Extent((call.out.count(),))

    def flat(x: Any) -> Any:
        if isinstance(x, Spec):
            return Spec((size,), x.dtype)
        return true.fill(call.out.pack(jnp.broadcast_to(x, shape)).ravel(), 1)

    names = [*call.tensors, *call.arguments.keys() & {"out"}]
    results = call.run(**{name: flat(call.arguments[name]) for name in names})
    every = results if isinstance(results, tuple) else [results]
    spread = tuple(call.out.spread(x.reshape(shape)) for x in every)
    return spread if isinstance(results, tuple) else spread[0]


BY_POSITION = Padding(_flat)
"""For an elementwise op that depends on each element's place in row-major order, as a draw does."""


def filling(exact: bool = False, **values: Any) -> Padding:
    """For an op that needs these values in all the padding of these arguments."""
    return Padding(
        lambda call: call.run(**{n: call.filled(n, v) for n, v in values.items()}), exact
    )
