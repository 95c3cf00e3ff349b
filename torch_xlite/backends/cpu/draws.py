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
from torch_xlite.ir.calls import deliver
from torch_xlite.ir.layout import Layout
from torch_xlite.ir.signature import Entry, Number, Operand, Signature
from torch_xlite.lowering import philox, registry, schemas
from torch_xlite.lowering.registry import Stream
from torch_xlite.lowering.rules import (
    random,
    random_multinomial,
    random_permutation,
    random_rejection,
)
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

RunAlone = Callable[[int, Entry, dict[int, Tensor]], None]
"""Runs an op as a program on the device of that index."""

SMALLEST_CHUNK, SMALL_CHUNK, CHUNK = 1 << 6, 1 << 12, 1 << 16
MAX_PERMUTED = 1 << 21
"""A longer permutation takes less time with its compile than without."""

_FLOATS = (torch.float32, torch.float64, torch.float16, torch.bfloat16)
_ENCODINGS = {int: (torch.int64, "q"), float: (torch.float64, "d")}

_PERMUTATIONS = (aten.randperm.default, aten.randperm.generator)
_SHAPED: dict[OpOverload, Callable[..., tuple[Any, torch.dtype]]] = {
    **dict.fromkeys(_PERMUTATIONS, lambda n, *_: ((n,), torch.int64)),
    **dict.fromkeys(
        (aten.bernoulli.default, aten.normal.Tensor_float), lambda x, *_: (x.shape, x.dtype)
    ),
    aten.multinomial.default: lambda x, count, *_: ((*x.shape[:-1], count), torch.int64),
}
"""For each op that has an `out=` form of its own, the shape and dtype of its result."""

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

    def each(self, rule: Callable[..., Array], dtype: torch.dtype, *parameters: Tensor) -> Tensor:
        """What `rule(*parameters, rng=)` draws, for tensors of one shape that it accepts."""
        count = parameters[0].numel()
        seed, offset = _C.reserve(self.generator, count)
        size = SMALLEST_CHUNK if count <= 4 * SMALLEST_CHUNK else SMALL_CHUNK
        signature = _elementwise(self.op, rule, dtype, size, parameters[0].dtype, len(parameters))
        padded = (torch.constant_pad_nd(x.reshape(-1), [0, -count % size], 1) for x in parameters)
        chunks = []
        for start, parts in zip(range(0, count, size), zip(*(x.split(size) for x in padded))):
            hosts = {slot: part.clone() for slot, part in enumerate(parts, start=1)}
            words = struct.pack("QQ", seed, (offset + start) % 2**64)
            entry = signature, (0, *hosts), words, 0
            self.run_alone(self.generator.device.index, entry, hosts)
            chunks.append(hosts[0].view(dtype))
        return torch.cat(chunks)[:count].view(parameters[0].shape)


def find(op: OpOverload, run_alone: RunAlone) -> HostKernel | None:
    form = op if op in _functions else schemas.functional(op)

    def call(arguments: tuple[Any, ...], generator: torch.Generator) -> Any:
        return _functions[op](Source(op, generator, run_alone), *arguments)

    def call_for_out(arguments: tuple[Any, ...], generator: torch.Generator) -> Any:
        inputs, outs = schemas.without_outs(op, arguments)
        if not _suits_out(form, inputs, *outs):
            return None
        if form in _PERMUTATIONS:
            inputs += (outs[0].dtype, None, None, None)
        results = _functions[form](Source(form, generator, run_alone), *inputs)
        return results and deliver(op, arguments, results)

    if op in _functions:
        return HostKernel(call)
    has_out = sum(argument.is_out for argument in op._schema.arguments) == 1
    return HostKernel(call_for_out) if has_out and form in _SHAPED else None


def _suits_out(op: OpOverload, inputs: tuple[Any, ...], out: Tensor) -> bool:
    """Whether it has the result's dtype, and its shape or no elements."""
    shape, dtype = _SHAPED[op](*inputs)
    fits = out.numel() == 0 or (out.shape == shape and _is_writable(out))
    return fits and out.dtype == dtype


@functools.lru_cache(maxsize=1024)
def _signature(
    op: OpOverload, rule: Any, dtype: torch.dtype, size: int, types: tuple[type, ...]
) -> Signature:
    layout, words = Layout(dtype, (size,), (1,), size * dtype.itemsize), iter(range(len(types)))
    encodings = [_ENCODINGS[kind][0] if kind in _ENCODINGS else None for kind in types]
    numbers = tuple(each and Number(next(words), each, each) for each in encodings)

    def apply(arguments: Any, stream: Any) -> tuple[Array]:
        return (rule(layout.spec, *arguments, rng=Stream.of(stream)),)

    description = repr(("chunk", rule.__name__, layout, numbers))
    count = 2 + sum(number is not None for number in numbers)
    return Signature(description, op, numbers, (Operand(0, layout),), apply, 1, count, random=True)


@functools.cache
def _elementwise(
    op: OpOverload, rule: Any, dtype: torch.dtype, size: int, given: torch.dtype, count: int
) -> Signature:
    result, layout = (Layout(each, (size,), (1,), size * each.itemsize) for each in (dtype, given))
    operands = tuple(Operand(1 + position, layout) for position in range(count))

    def apply(arguments: Any, stream: Any) -> tuple[Array]:
        return (rule(*arguments, rng=Stream.of(stream)),)

    parts = repr(("chunk", rule.__name__, result, operands)), op, operands, (Operand(0, result),)
    return Signature(*parts, apply, 1 + count, 2, random=True, call=operands)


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


def _within(x: Tensor, high: float = math.inf) -> bool:
    """Whether it holds parameters from 0 to `high`, in a dtype that every kernel takes."""
    return x.dtype in _FLOATS[:2] and x.numel() > 0 and bool(((x >= 0) & (x <= high)).all())


@_serves(aten._standard_gamma.default, aten.poisson.default)
def gamma_or_poisson(source: Source, x: Tensor, _: Any) -> Any:
    return (source.each(registry.rules[source.op].function, x.dtype, x),) if _within(x) else None


@_serves(aten.binomial.default)
def binomial(source: Source, count: Tensor, p: Tensor, _: Any) -> Any:
    alike = count.dtype == p.dtype and _broadcasts(p, count)
    if not (alike and _within(count) and count.isfinite().all() and _within(p, 1)):
        return None
    return (source.each(random_rejection.binomial, p.dtype, count, p.expand_as(count)),)


@_serves(aten._sample_dirichlet.default)
def dirichlet(source: Source, alpha: Tensor, _: Any) -> Any:
    if not _within(alpha):
        return None
    logs = source.each(random_rejection.finite_log_of_gamma, torch.float64, alpha)
    limits = torch.finfo(alpha.dtype)
    return (logs.softmax(-1).clamp_(limits.tiny, 1 - limits.eps / 2).to(alpha.dtype),)


@_serves(aten.rrelu_with_noise.default, aten.rrelu_with_noise_.default)
def rrelu(source: Source, x: Tensor, noise: Tensor, *arguments: Any) -> Any:
    lower, upper, training, _ = arguments
    in_place = source.op is aten.rrelu_with_noise_.default
    if in_place and not _is_writable(x):
        return None
    if not training and x.dtype in _FLOATS:
        return (torch.nn.functional.leaky_relu(x, (lower + upper) / 2, in_place),)
    alike = (noise.shape, noise.dtype) == (x.shape, x.dtype) and _is_writable(noise)
    if not (alike and x.dtype in _FLOATS[:2] and lower <= upper):
        return None
    source = source._replace(op=aten.uniform_.default)
    slopes = source.take(random.uniform, x.dtype, x.numel(), float(lower), float(upper))
    noise.copy_(slopes.view(x.shape).where(x <= 0, 1))
    return (x.mul_(noise) if in_place else x * noise,)


@_serves(*_PERMUTATIONS)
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
