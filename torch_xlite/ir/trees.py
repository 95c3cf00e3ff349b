"""Arguments and results are trees of plain tuples and lists. All else is a leaf, also None."""

from collections.abc import Callable
from typing import Any

import jax


def _is_leaf(node: Any) -> bool:
    return type(node) is not tuple and type(node) is not list


def leaves(tree: Any, kind: Any = object) -> list[Any]:
    """The leaves of that kind."""
    return [leaf for leaf in jax.tree.leaves(tree, _is_leaf) if isinstance(leaf, kind)]


def map_only(kind: Any, function: Callable[[Any], Any], tree: Any) -> Any:
    """The tree with the function applied to each leaf of that kind."""
    found, structure = jax.tree.flatten(tree, _is_leaf)
    return jax.tree.unflatten(structure, [function(x) if isinstance(x, kind) else x for x in found])


def pairs(tree: Any, other: Any) -> list[tuple[Any, Any]]:
    """Each leaf of the tree, with what stands in its place in a sequence of sequences like it.

    A None in `other` stands for all that would be below it.
    """
    if _is_leaf(tree):
        return [(tree, other)]
    others = [None] * len(tree) if other is None else other
    return [pair for both in zip(tree, others, strict=True) for pair in pairs(*both)]
