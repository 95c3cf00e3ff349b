"""The rewrites that help on every platform."""

from typing import Any

import torch

from torch_xlite.ir.ops import Node, Value
from torch_xlite.ir.patterns import Op, Patterns, with_arguments
from torch_xlite.lowering.shapes import per_dim

aten = torch.ops.aten

patterns = Patterns()


@patterns.rewrites(Op(aten.copy.default, ..., "source"))
def needless_copy(copy: Node, source: Any) -> Value | None:
    """A value never changes, so it is its own copy. Other patterns then see through `clone`."""
    return source if isinstance(source, Value) and source.spec == copy.outputs[0].spec else None


@patterns.rewrites(
    Op(
        aten._convolution.default,
        Op(aten.constant_pad_nd.default, "x", "pad", "value"),
        *[...] * 3,
        "padding",
        ...,
        "transposed",
    )
)
def padded_convolution(
    convolution: Node, x: Value, pad: Any, value: Any, padding: Any, transposed: bool
) -> Node | None:
    """Zeros on both sides are the convolution's own padding, which takes no pass over the image."""
    assert x.spec is not None
    space, lows, highs = x.spec.ndim - 2, pad[-2::-2], pad[::-2]
    if transposed or value != 0 or lows != highs or len(lows) > space or min(lows, default=0) < 0:
        return None
    if not x.spec.size:
        return None
    more = (0,) * (space - len(lows)) + lows
    total = tuple(map(sum, zip(per_dim(padding, space), more)))
    return with_arguments(convolution, input=x, padding=total)
