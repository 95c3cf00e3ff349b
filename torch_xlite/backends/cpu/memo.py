"""Keeps what was derived from tensors that do not change, such as packed weights.

A source is an object that stands for some values: an XLA array, or the CPU tensor that the first
tier gives to a kernel. A write replaces either by a new object. The one exception is an array
whose buffer is lent to the first tier, and that is forgotten then.
"""

import functools
import operator
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

T = TypeVar("T")

MAX_KEPT = 3
"""For one source. A weight is packed anew for each size of image."""


class _Kept(dict[Hashable, tuple[list["_Kept"], Any]]):
    """By recipe, what was derived from one source and some others, with the others' own."""

    watcher: weakref.ref[Any]


class Memo:
    def __init__(self) -> None:
        self._of: dict[int, _Kept] = {}

    def get(self, sources: Sequence[Any], recipe: Hashable, derive: Callable[[], T]) -> T:
        """What `derive` gives, which must not refer to a source."""
        kept, *others = map(self._watched, sources)
        found = kept.get(recipe)
        if found is None or any(map(operator.is_not, found[0], others)):
            for old in [recipe, *list(kept)[: 1 - MAX_KEPT]]:
                kept.pop(old, None)
            kept[recipe] = found = others, derive()
        return found[1]

    def forget(self, identity: int, *_: Any) -> None:
        self._of.pop(identity, _Kept()).clear()

    def clear(self) -> None:
        for identity in list(self._of):
            self.forget(identity)

    def _watched(self, source: Any) -> _Kept:
        if (kept := self._of.get(id(source))) is None:
            kept = self._of[id(source)] = _Kept()
            kept.watcher = weakref.ref(source, functools.partial(self.forget, id(source)))
        return kept


memo = Memo()
