"""Random ops of any size in the first tier, from programs of a fixed size.

An element depends only on its place in the stream. So a rule is run on whole chunks of the stream,
and a draw takes its part of them. Small draws in a row share one chunk.

A function here declines a call that is not plainly sound. Its plan then raises PyTorch's error.
"""

import functools
import math
import struct
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from jax import Array
from torch import Tensor

from torch_xlite import _C
from torch_xlite.backends.portable import HostKernel
from torch_xlite.ir.layout import Layout
from torch_xlite.ir.signature import Entry, Number, Operand, Signature
from torch_xlite.lowering import philox, registry, schemas
from torch_xlite.lowering.registry import Stream
from torch_xlite.lowering.rules import random, random_multinomial, random_permutation
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

RunAlone = Callable[[int, Entry, dict[int, Tensor]], None]
"""Runs an op as a program on the device of that index."""

SMALL_CHUNK, CHUNK = 1 << 12, 1 << 16
MAX_PERMUTED = 1 << 21
"""A longer permutation takes less time with its compile than without."""

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_ENCODINGS = {int: (torch.int64, "q"), float: (torch.float64, "d")}

_functions: dict[OpOverload, Callable[..., Any]] = {}


class Source(NamedTuple):
    """The generator of one call."""

    op: OpOverload
    generator: torch.Generator
    run_alone: RunAlone

    def take(
        self,
        rule: Callable[..., Array],
        dtype: torch.dtype,
        count: int,
        *numbers: float | None,
        reserved: int = 0,
        out: Tensor | None = None,
    ) -> Tensor:
        """What `rule(spec, *numbers, rng=)` draws, as a vector that must not be written."""
        seed, offset = _C.reserve(self.generator, max(count, reserved))
        size = SMALL_CHUNK if count <= 4 * SMALL_CHUNK else CHUNK
        signature = _signature(self.op, rule, dtype, size, tuple(map(type, numbers)))
        words = b"".join(struct.pack(_ENCODINGS[type(n)][1], n) for n in numbers if n is not None)
        chunk = functools.partial(_chunk, self.run_alone, self.generator.device.index, signature)
        for start in range(-(offset % size), count, size):
            values = chunk(words + struct.pack("QQ", seed, (offset + start) % 2**64))
            part = values[max(0, -start) : count - start]
            if out is None and len(part) == count:
                return part
            out = torch.empty(count, dtype=dtype) if out is None else out
            out[max(0, start) : start + size] = part
        assert out is not None
        return out


def find(op: OpOverload, run_alone: RunAlone) -> HostKernel | None:
    def call(arguments: tuple[Any, ...], generator: torch.Generator) -> Any:
        return _functions[op](Source(op, generator, run_alone), *arguments)

    return HostKernel(call) if op in _functions else None


@functools.lru_cache(maxsize=1024)
def _signature(
    op: OpOverload, rule: Any, dtype: torch.dtype, size: int, types: tuple[type, ...]
) -> Signature:
    layout, words = Layout(dtype, (size,), (1,), size * dtype.itemsize), iter(range(len(types)))
    encodings = [_ENCODINGS[kind][0] if kind in _ENCODINGS else None for kind in types]
    numbers = tuple(each and Number(next(words), each, each) for each in encodings)

    def apply(arguments: Any, stream: Any) -> tuple[Array]:
        rng = Stream(*(word.astype(np.uint64) for word in stream))
        return (rule(layout.spec, *arguments, rng=rng),)

    description = repr(("chunk", rule.__name__, layout, numbers))
    count = 2 + sum(number is not None for number in numbers)
    return Signature(description, op, numbers, (Operand(0, layout),), apply, 1, count, random=True)


@functools.lru_cache(maxsize=16)
def _chunk(run_alone: RunAlone, index: int, signature: Signature, words: bytes) -> Tensor:
    hosts: dict[int, Tensor] = {}
    run_alone(index, (signature, (0,), words, 0), hosts)
    return hosts[0].view(signature.written[0].dtype)


def _serves(*ops: OpOverload) -> Callable[[Any], Any]:
    def register(function: Any) -> Any:
        _functions.update(dict.fromkeys(ops, function))
        return function

    return register


@functools.lru_cache(maxsize=256, typed=True)
def _accepts(op: OpOverload, dtype: torch.dtype, *numbers: Any) -> bool:
    try:
        op(torch.empty(1, dtype=dtype), *numbers, generator=torch.Generator())
    except Exception:
        return False
    return dtype != torch.complex32


def _is_writable(x: Tensor) -> bool:
    return x.numel() > 0 and (x.is_contiguous() or 0 not in x.stride())


@_serves(
    *(aten.uniform_.default, aten.normal_.default, aten.log_normal_.default, aten.cauchy_.default),
    *(aten.exponential_.default, aten.geometric_.default, aten.bernoulli_.float),
    *(getattr(aten.random_, "from"), aten.random_.to, aten.random_.default),
)
def fill(source: Source, x: Tensor, *arguments: Any) -> Any:
    numbers, rule = arguments[:-1], registry.rules[source.op].function
    if not (_is_writable(x) and _accepts(source.op, x.dtype, *numbers)):
        return None
    if x.numel() > CHUNK and x.is_contiguous():
        source.take(rule, x.dtype, x.numel(), *numbers, out=x.view(-1))
        return (x,)
    return (x.copy_(source.take(rule, x.dtype, x.numel(), *numbers).view(x.shape)),)


@_serves(aten.native_dropout.default)
def dropout(source: Source, x: Tensor, p: float, train: bool | None) -> Any:
    if train is False or not (x.numel() and x.dtype in _FLOATS and 0 <= p <= 1):
        return None
    mask = source.take(random.bernoulli_number, torch.bool, x.numel(), 1.0 - p).view(x.shape)
    mask = mask if x.is_contiguous() else torch.empty_like(x, dtype=torch.bool).copy_(mask)
    return aten.native_dropout_backward(x, mask, 0.0 if p == 1 else 1 / (1 - p)), mask


def _first_words(x: Spec, *, rng: Stream) -> Array:
    return philox.draw(rng, x.shape, lambda words: words[0].astype(np.int64))


def _broadcasts(x: Tensor, to: Tensor) -> bool:
    pairs = zip(reversed(x.shape), reversed(to.shape))
    return x.ndim <= to.ndim and all(size in (1, other) for size, other in pairs)


@_serves(aten.bernoulli_.Tensor)
def bernoulli_in_place(source: Source, x: Tensor, p: Tensor, _: Any) -> Any:
    sound = _is_writable(x) and p.dtype in _FLOATS and _broadcasts(p, x)
    if not (sound and _accepts(aten.bernoulli_.float, x.dtype, 0.5)):
        return None
    low, high = p.aminmax()
    if not 0 <= low.item() <= high.item() <= 1:
        torch.bernoulli(p, generator=torch.Generator())  # For its error.
        return None
    words = source.take(_first_words, torch.int64, x.numel()).view(x.shape)
    return (x.copy_(words < philox.keep_limit(p.double())),)


@_serves(aten.bernoulli.default)
def bernoulli(source: Source, p: Tensor, _: Any) -> Any:
    return bernoulli_in_place(source, p.new_empty(p.shape), p, None)


@_serves(aten.normal.Tensor_float)
def normal(source: Source, mean: Tensor, std: float, _: Any) -> Any:
    if not (mean.numel() and mean.dtype in _FLOATS and std >= 0):
        return None
    wide = torch.promote_types(mean.dtype, torch.float32)
    z = source._replace(op=aten.normal_.default).take(random.normal_, wide, mean.numel(), 0.0, 1.0)
    return ((z.view(mean.shape) * std).add_(mean).to(mean.dtype),)


@_serves(aten.multinomial.default)
def multinomial(source: Source, weights: Tensor, count: int, replacement: bool, _: Any) -> Any:
    shape = weights.shape
    sound = weights.dtype in _FLOATS and len(shape) in (1, 2) and 0 not in shape and count > 0
    if not (sound and shape[-1] <= 1 << 24 and (replacement or count <= shape[-1])):
        return None
    wide = weights if weights.itemsize >= 4 else weights.float()
    if count == 1 or not replacement:
        waits = source.take(random_multinomial.log_waits, wide.dtype, wide.numel())
        scores = wide.log().sub_(waits.view(shape))
        best, chosen = scores.max(-1, keepdim=True)
        if count > 1:
            first: Any = registry.rules[aten.topk.default].host
            chosen = first(scores, count, -1, True, True)[1].contiguous()
    else:
        rows, best = wide.double().reshape(-1, shape[-1]), wide.log().amax(-1)
        ends = (rows / rows.amax(-1, keepdim=True)).cumsum(-1)
        total, rule = len(rows) * count, random_multinomial.points
        points = source.take(rule, torch.float64, total, reserved=rows.numel()).view(-1, count)
        chosen = torch.searchsorted((ends / ends[:, -1:]).contiguous(), points, right=True)
    if not math.isfinite(best if best.numel() == 1 else best.sum()):
        weights.multinomial(count, replacement, generator=torch.Generator())  # For its error.
    return (chosen.view(*shape[:-1], count),)


@_serves(aten.randperm.default, aten.randperm.generator)
def randperm(source: Source, *arguments: Any) -> Any:
    op, n = source.op, arguments[0]
    if not 0 < n <= MAX_PERMUTED:
        return None
    infer: Any = registry.rules[op].infer
    (like,) = schemas.call(op, arguments, functools.partial(infer, op))
    source = source._replace(op=aten.randperm.default)
    if n <= random_permutation.LARGEST_SORTED:
        keys = source.take(random_permutation.sort_keys, torch.uint64, n).numpy()
        order = keys.argsort(kind="stable")
    else:
        words = source.take(_first_words, torch.int64, 2 * random_permutation.ROUNDS, reserved=n)
        order = random_permutation.bijection_on_host(words.numpy(), n)
    return (torch.from_numpy(order).to(like.dtype, copy=True),)
