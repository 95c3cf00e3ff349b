"""PyTorch's ways of naming dimensions, as JAX's axes."""

from collections.abc import Sequence


def axis(dim: int, ndim: int) -> int:
    """A dimension counted from the front. A 0-d tensor is addressed as if it had one."""
    return dim % max(ndim, 1)


def axes(dims: int | Sequence[int] | None, ndim: int) -> tuple[int, ...]:
    """The axes to reduce. None and an empty list both mean all of them."""
    dims = (dims,) if isinstance(dims, int) else dims
    if not dims or ndim == 0:
        return tuple(range(ndim))
    return tuple(sorted(axis(dim, ndim) for dim in dims))


def per_dim(values: Sequence[int], count: int) -> tuple[int, ...]:
    """One value for each of `count` spatial dimensions, where PyTorch lets one stand for all."""
    return tuple(values) * count if len(values) == 1 else tuple(values)


def extent(shape: Sequence[int], dim: int) -> int:
    """The size of a dimension, which is 1 for a 0-d tensor."""
    return shape[dim] if shape else 1
