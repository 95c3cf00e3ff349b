"""Finds the tensors that a program only reads, so that what follows from them is computed once."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, NamedTuple

import torch

from torch_xlite.ir.layout import Layout
from torch_xlite.ir.ops import Kind, Value
from torch_xlite.runtime.dtypes import Spec


class Steady(NamedTuple):
    """A tensor that is all of a slot, which the program finds and leaves as it is."""

    slot: int
    layout: Layout


@dataclasses.dataclass(frozen=True)
class Derived:
    """An argument of a node that the backend computes on the host, and keeps between runs."""

    function: Callable[..., torch.Tensor]
    """Takes the options, and then a CPU tensor or None for each source."""
    options: tuple[Hashable, ...]
    sources: tuple[Steady | None, ...]
    spec: Spec

    @functools.cached_property
    def slots(self) -> list[int]:
        return [source.slot for source in self.sources if source]

    @functools.cached_property
    def recipe(self) -> str:
        """All of it but the slots, which other programs number otherwise."""
        layouts = [source and source.layout for source in self.sources]
        return repr((self.function.__name__, self.options, layouts))


def all_steady(*values: Any) -> tuple[Steady | None, ...] | None:
    """The tensors, if each is None or steady."""
    found = tuple(value and _steady(value) for value in values)
    return found if all(each or not value for each, value in zip(found, values)) else None


def _steady(value: Any) -> Steady | None:
    view = value.producer if isinstance(value, Value) else None
    if view is None or view.op is not Kind.VIEW:
        return None
    storage, layout, _ = view.arguments
    plain = layout.whole and not (layout.conj or layout.neg or layout.varying)
    if not plain or storage is None or storage.steady_slot is None:
        return None
    return Steady(storage.steady_slot, layout) if sole_use(storage) else None


def sole_use(value: Value) -> tuple[Any, int] | None:
    """The op that reads it and its place among that one's tensors, if all its uses are alike.

    That tells a model that runs from one that learns, whose backward pass reads the weights too.
    """
    first, *others = set(_uses(value, None)) or [None]
    return first[:2] if first and not others else None


def _uses(value: Value, layout: Layout | None) -> Iterator[Any]:
    for reader in value.readers:
        if reader and reader.op in (Kind.VIEW, Kind.WRITE):
            yield from _uses(reader.outputs[0], reader.arguments[1])
        else:
            yield reader and (reader.op, reader.inputs.index(value), layout)
