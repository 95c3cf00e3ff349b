"""A large call in miniature, which PyTorch's CPU kernel can judge at a cost that has a bound.

Each large size is replaced by a small one, so that sizes which were equal or in order still are,
and each tensor keeps its order in memory and its gaps. The kernel then gives the errors, dtypes and
orders of the true call. Its results' sizes are nearly always sums of those sizes, and a few more
miniatures show which. The Meta kernels would know them, but take a second to import.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torch_xlite import _C
from torch_xlite.graph.call import Call
from torch_xlite.graph.host import span
from torch_xlite.ir import trees
from torch_xlite.ir.calls import map_tensors, on_device, targets, tensors
from torch_xlite.ir.layout import Layout
from torch_xlite.lowering import schemas
from torch_xlite.runtime.host import CPU, strided

LARGE = 1 << 20
"""Up to this many elements, the call itself takes no longer than its miniatures."""
MAX_KEPT = 8
"""Sizes up to this stay as they are, and so do the numbers of dimensions and of windows."""
MAX_SIZES = 8
MIN_SAVING = 4
"""How many times smaller than the call its largest miniature must be."""

# Arguments that are sizes as a tensor's are, and those that have nothing to do with any.
_SIZES = frozenset(
    "size input_size input_sizes output_size normalized_shape num_weights k n N".split()  # noqa: SIM905
)
_NO_SIZES = frozenset({"ignore_index"})


class Unlike(Exception):
    """A miniature would not behave as the call does."""


def choices(call: Call) -> Iterator[list[int]]:
    """The sizes to replace in a large call: all, and failing that, those of its batch.

    An op may tie one size to another by a formula, as a pool does with the image's.
    """
    shapes, numbers, others = [x.shape for x in tensors(call.arguments)], [], [0]
    for declared, value in zip(call.op._schema.arguments, call.arguments):
        if declared.name in _SIZES:
            numbers.append(trees.leaves(value, int))
        elif declared.name not in _NO_SIZES and "int" in str(declared.type):
            others += trees.leaves(value, int)
    broadcast = map(max, itertools.zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1))
    largest = max([list(broadcast), *shapes, *numbers], key=math.prod)
    if math.prod(largest) <= LARGE or _is_delicate(call):
        return
    images = [shape for shape in shapes if len(shape) > 2]
    inner = {size for shape in images for size in shape[2:]}
    found = [{size for shape in images for size in shape[:dims]} - inner for dims in (2, 1)]
    if max(map(abs, others)) <= MAX_KEPT:  # A larger window or offset would hide what sizes do.
        found.insert(0, {size for group in (*shapes, *numbers) for size in group})
    for sizes in dict.fromkeys(tuple(sorted(s for s in each if s > MAX_KEPT)) for each in found):
        far = dict(zip(sizes, _points(len(sizes))[1].tolist()))
        saving = math.prod(size / far.get(size, size) for size in largest)
        if 0 < len(sizes) <= MAX_SIZES and saving >= MIN_SAVING:
            yield list(sizes)


def _points(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Small sizes with room to grow by one, and others that show whether that told the truth."""
    steps = np.arange(count)
    return MAX_KEPT + 1 + 2 * steps, 2 * MAX_KEPT + 3 + 3 * steps


def enlarged(sizes: list[int], run: Callable[[dict[int, int]], Any], layouts: bool) -> Any:
    """The tree that `run` gives for a table of small sizes, with meta tensors of the true ones."""

    def at(point: np.ndarray) -> Any:
        return run(dict(zip(sizes, point.tolist())))

    def flat(tree: Any) -> np.ndarray:
        return np.array([size for x in tensors(tree) for size in x.shape], np.int64)

    near, far = _points(len(sizes))
    small = at(near)
    if not layouts:
        return small
    slopes = np.array(
        [flat(at(near + unit)) - flat(small) for unit in np.eye(len(sizes), dtype=int)]
    )
    if not np.array_equal(flat(small) + (far - near) @ slopes, flat(at(far))):
        raise Unlike
    true = iter((flat(small) + (sizes - near) @ slopes).tolist())
    return map_tensors(lambda x: _in_order_of(x, list(itertools.islice(true, x.ndim))), small)


def stand_ins(call: Call, sizes: dict[int, int]) -> list[Any]:
    """As `host.stand_ins`, with these sizes replaced."""
    storages: dict[Any, Any] = {}
    made: dict[int, Tensor] = {}

    def small(x: Tensor) -> Tensor:
        if on_device(x) and id(x) not in made:
            shape = [sizes.get(size, size) for size in x.shape]
            strides = _strides(x, shape)
            last = sum((size - 1) * stride for size, stride in zip(shape, strides))
            memory = torch.zeros((last + 1) * x.itemsize * all(shape), dtype=torch.uint8)
            storage = storages.setdefault(_identity(x), memory.untyped_storage())
            made[id(x)] = strided(storage, x.dtype, 0, shape, strides, x.is_conj(), x.is_neg())
        return made.get(id(x), x)

    def argument(declared: torch.Argument, value: Any) -> Any:
        if declared.name in _SIZES:
            value = trees.map_only(int, lambda size: sizes.get(size, size), value)
        return CPU if isinstance(value, torch.device) else map_tensors(small, value)

    return list(map(argument, call.op._schema.arguments, call.arguments))


def _is_delicate(call: Call) -> bool:
    """Whether its tensors overlap in part, or an `out=` that fits might not fit a miniature."""
    inputs, outs = schemas.without_outs(call.op, call.arguments)
    shapes = {x.shape for x in tensors(inputs)} - {()}
    pointwise = torch.Tag.pointwise in schemas.functional(call.op).tags and len(shapes) == 1
    if any(x.numel() and not (pointwise and x.shape in shapes) for x in tensors(outs)):
        return True
    operands = [x for x in tensors(call.arguments) if on_device(x) and x.numel()]
    written = tensors([call.arguments[at] for at in targets(call.op) if at is not None])
    for a, b in itertools.product(filter(on_device, written), operands):
        if _C.slot(a) == _C.slot(b) and _identity(a) != _identity(b):
            (_, end), (start, _) = sorted([span(a), span(b)])
            if end > start:
                return True
    return any(x.ndim > 8 for x in operands)


def _identity(x: Tensor) -> Any:
    return _C.slot(x), x.storage_offset(), Layout.of(x)[:3]


def _strides(x: Tensor, shape: list[int]) -> list[int]:
    strides, extent, small = [0] * x.ndim, 1, 1
    for dim in sorted(range(x.ndim), key=lambda dim: (x.stride(dim), x.size(dim))):
        if x.stride(dim) == 0:
            continue
        strides[dim] = small + (x.stride(dim) > extent)
        if x.size(dim) > 1:
            if x.stride(dim) < extent:
                raise Unlike  # Its elements overlap or interleave.
            extent, small = x.stride(dim) * x.size(dim), strides[dim] * shape[dim]
    return strides


def _in_order_of(small: Tensor, shape: list[int]) -> Tensor:
    if [min(size, 2) for size in small.shape] != [min(size, 2) for size in shape]:
        raise Unlike
    moving = [(stride, size) for stride, size in zip(small.stride(), shape) if size > 1]
    if len({stride for stride, _ in moving}) < len(moving):
        return torch.empty(shape, dtype=small.dtype, device="meta")  # It is expanded, or empty.
    strides = [math.prod(size for at, size in moving if at < stride) for stride in small.stride()]
    return torch.empty_strided(shape, strides, dtype=small.dtype, device="meta")
