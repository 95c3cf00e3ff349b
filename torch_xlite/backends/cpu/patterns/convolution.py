"""A convolution with steady weights, as one call of oneDNN's with what follows it.

The weights are packed once, and a batch norm's running statistics are folded into them. oneDNN's
own activations would lose a NaN, so ATen clamps the result as it copies that to XLA's buffer.
"""

import dataclasses
import functools
import math
from typing import Any

import torch
from jax import Array
from torch import Tensor

from torch_xlite import _C
from torch_xlite.backends.cpu import library, winograd
from torch_xlite.backends.cpu.library import ADDRESS, Cut
from torch_xlite.backends.cpu.patterns import patterns
from torch_xlite.ir.ops import Node, Value
from torch_xlite.ir.patterns import Op, with_arguments
from torch_xlite.ir.steady import Derived, all_steady
from torch_xlite.lowering.channels import channels_last, channels_second
from torch_xlite.lowering.registry import Applied
from torch_xlite.lowering.rules.convolution import Options
from torch_xlite.lowering.shapes import per_dim
from torch_xlite.runtime.dtypes import Spec

aten, mkldnn = torch.ops.aten, torch.ops.mkldnn

MIN_PRODUCTS = 1 << 25
"""A call costs over 0.1 ms. With fewer multiplications, XLA's products and stencils are faster."""

torch.library.define(
    "xlite::packed_convolution",
    "(Tensor x, Tensor weight, Tensor? bias, *, Tensor? residual=None, float[]? limits=None)"
    " -> Tensor",
)
PACKED = torch.ops.xlite.packed_convolution.default
_INNER = Op(PACKED, name="inner")


@dataclasses.dataclass(frozen=True)
class _Rule:
    geometry: tuple[Any, ...]
    """The padding, the stride, the dilation and the groups."""
    out: Spec
    pieces: int

    def __call__(self, arguments: tuple[Any, ...], _: None) -> tuple[Array]:
        x, weight, bias, residual, limits = arguments
        op, given = mkldnn._convolution_pointwise.default, [weight, bias, *self.geometry]
        if residual is None:
            given += "none", (), None
        else:
            op = mkldnn._convolution_pointwise.binary
            given = [Cut(channels_last(residual)), *given, "add", None, None, (), None]
        given.insert(0, Cut(channels_last(x)))
        (y,) = library.call(op, given, {0: self.out}, self.pieces, True, limits or ())
        return (channels_second(y),)


@patterns.rewrites(Op(aten._convolution.default, "x", "weight", "bias"))
def packed_convolution(node: Node, x: Value, weight: Value, bias: Value | None) -> Node | None:
    options, sources = Options(*node.arguments[3:9]), all_steady(weight, bias)
    out = node.outputs[0].spec if node.outputs else None
    if not (sources and out and x.spec and weight.spec and isinstance(node.rule, Applied)):
        return None
    if out.ndim != 4 or out.dtype != "f4" or options.transposed or not x.spec.size:
        return None
    shape, kernel = ((s[0], *s[2:], s[1]) for s in (out.shape, weight.spec.shape))
    if math.prod(shape[:-1]) * weight.spec.size < MIN_PRODUCTS:
        return None
    if winograd.suits(Spec(kernel, out.dtype), shape, options):
        return None
    sizes = (per_dim(each, 2) for each in (options.padding, options.stride, options.dilation))
    geometry, count = (*sizes, options.groups), library.pieces(shape[0], out.nbytes)
    piece = (shape[0] // count, *x.spec.shape[1:])
    packed = Derived(_packed, (geometry, piece, count, 0.0), sources[:1], ADDRESS)
    rule = _Rule(geometry, Spec(shape, out.dtype), count)
    return Node(PACKED, (x, packed, bias, None, None), node.results, node.entry, rule)


@patterns.rewrites(Op(aten.native_batch_norm.default, _INNER, "scale", "shift", "mean", "variance"))
def folded_norm(
    node: Node, inner: Node, scale: Any, shift: Any, mean: Any, variance: Any
) -> Node | None:
    _, weight, bias, residual, limits = inner.arguments
    *_, training, _, eps = node.arguments
    if training or eps <= 0 or residual or limits or len(weight.sources) > 1:
        return None
    if not (sources := all_steady(variance, scale, mean, shift, bias)):
        return None
    options, spec = (*weight.options[:-1], eps), mean.spec
    weight = Derived(_packed, options, (*weight.sources, *sources[:2]), ADDRESS)
    return _joined(inner, node, weight=weight, bias=Derived(_shift, (eps,), sources, spec))


@patterns.rewrites(Op(aten.add.Tensor, _INNER, "other"), Op(aten.add.Tensor, "other", _INNER))
def fused_residual(node: Node, inner: Node, other: Any) -> Node | None:
    fits = isinstance(other, Value) and other.spec == inner.outputs[0].spec
    plain = node.arguments[2] == 1 and inner.arguments[3:] == (None, None)
    return _joined(inner, node, residual=other) if fits and plain else None


@patterns.rewrites(Op(aten.relu.default, _INNER), Op(aten.hardtanh.default, _INNER))
def fused_clamp(node: Node, inner: Node) -> Node | None:
    limits = tuple(map(float, node.arguments[1:])) or (0.0, math.inf)
    return None if inner.arguments[4] else _joined(inner, node, limits=limits)


def _joined(inner: Node, outer: Node, **changes: Any) -> Node | None:
    """The convolution in the place of the op that follows, unless its own result is needed too."""
    (between,), result = inner.outputs, outer.outputs[0]
    if len(between.readers) > 1 or len(outer.outputs) > 1 or result.spec != between.spec:
        return None
    moved = dataclasses.replace(inner, results=(result,), entry=outer.entry, absorbed=False)
    return with_arguments(moved, **changes)


def _factors(eps: float, variance: Tensor, scale: Tensor | None) -> Tensor:
    return (variance.double() + eps).rsqrt() * (1 if scale is None else scale)


def _packed(
    geometry: Any, images: Any, pieces: int, eps: float, weight: Tensor, *norm: Any
) -> Tensor:
    if norm:
        weight = weight * _factors(eps, *norm).float().view(-1, 1, 1, 1)
    pack = functools.partial(mkldnn._reorder_convolution_weight, weight, *geometry, images)
    return _C.on_one_thread(pack) if pieces > 1 else pack()  # The layout follows the threads.


def _shift(eps: float, variance: Tensor, scale: Any, mean: Tensor, shift: Any, bias: Any) -> Tensor:
    centered = (0 if bias is None else bias) - mean.double()
    return (centered * _factors(eps, variance, scale) + (0 if shift is None else shift)).float()
