"""What PyTorch's schemas say of an op, and what they hide."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

OpOverload = torch._ops.OpOverload
Caller = Callable[[Sequence[Any]], tuple[Any, ...]]

# Arguments that these ops write, though their schemas do not say so.
HIDDEN_WRITES = {
    "aten::native_batch_norm": ("running_mean", "running_var"),
    "aten::batch_norm_update_stats": ("running_mean", "running_var"),
}

# Arguments that only say where and how the result is stored, or that the kernel handles itself.
PLACEMENT = frozenset(
    {"dtype", "layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"}
)


def is_written(op: OpOverload, argument: torch.Argument) -> bool:
    return argument.is_write or argument.name in HIDDEN_WRITES.get(op._schema.name, ())


def skips_writes(op: OpOverload, values: Sequence[Any]) -> bool:
    """Whether this call leaves alone the arguments that the op can write, `out=` apart."""
    named = {argument.name: value for argument, value in zip(op._schema.arguments, values)}
    return "running_mean" in named and named.get("training") is False


def returns_view(op: OpOverload) -> bool:
    return any(r.alias_info and not r.alias_info.is_write for r in op._schema.returns)


def may_be_on_host(argument: torch.Argument) -> bool:
    """Whether the argument may hold CPU tensors, as on CUDA: lists of indices, and lengths."""
    return str(argument.type) == "List[Optional[Tensor]]" or argument.name.endswith("_lengths")


def has_kernel(op: OpOverload, key: str) -> bool:
    name = op.name()
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(
        name, key
    )


def cpu_kernel(op: OpOverload) -> OpOverload | None:
    """The op, if CPU tensors can call it."""
    keys = ("CPU", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional")
    return op if any(has_kernel(op, key) for key in keys) else None


def split(op: OpOverload, values: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
    """One value for each of the schema's arguments, as positional and keyword arguments."""
    positional, keywords, _ = _convention(op)
    return list(values[:positional]), dict(zip(keywords, values[positional:], strict=True))


def without_outs(op: OpOverload, values: Sequence[Any]) -> tuple[tuple[Any, ...], list[Any]]:
    """The values of the op's inputs, and those of its `out=` arguments."""
    count = sum(not argument.is_out for argument in op._schema.arguments)
    return tuple(values[:count]), list(values[count:])


def call(op: OpOverload, values: Sequence[Any], function: Any = None) -> tuple[Any, ...]:
    """Call the op, or a function in its place, and give one value for each of its returns."""
    return caller(op, function)(values)


def caller(op: OpOverload, function: Any = None) -> Caller:
    """As `call`, for many calls."""
    positional, keywords, returns = _convention(op)

    def call(values: Sequence[Any]) -> tuple[Any, ...]:
        named = dict(zip(keywords, values[positional:], strict=True))
        return _as_tuple((function or op)(*values[:positional], **named), returns)

    return call


def as_returns(op: OpOverload, result: Any) -> tuple[Any, ...]:
    return _as_tuple(result, _convention(op)[2])


def _as_tuple(result: Any, count: int) -> tuple[Any, ...]:
    return (result,) if count == 1 else tuple(result) if count else ()


@functools.lru_cache(maxsize=4096)
def _convention(op: OpOverload) -> tuple[int, tuple[str, ...], int]:
    """The number of positional arguments, the names of the others, and the number of returns."""
    keywords = tuple(argument.name for argument in op._schema.arguments if argument.kwarg_only)
    return len(op._schema.arguments) - len(keywords), keywords, len(op._schema.returns)


def variants(op: OpOverload) -> Iterator[OpOverload]:
    """The in-place and `out=` forms of a functional op."""
    name = op.overloadpacket.__name__
    for candidate in (*overloads(op, name), *overloads(op, f"{name}_")):
        if candidate is not op and functional(candidate) is op:
            yield candidate


@functools.lru_cache(maxsize=4096)
def functional(op: OpOverload) -> OpOverload:
    """The op of which this is the in-place or `out=` form; otherwise the op itself."""
    if not op._schema.is_mutable or op.namespace != "aten":
        return op
    name = op.overloadpacket.__name__
    for candidate in overloads(op, name if name.endswith("__") else name.removesuffix("_")):
        arguments = candidate._schema.arguments
        in_place = bool(arguments) and arguments[0].is_write and name.endswith("_")
        if in_place or any(argument.is_out for argument in arguments):
            continue
        if _inputs(candidate) == _inputs(op) and torch._C._dispatch_has_kernel(candidate.name()):
            return candidate
    return op


def overloads(op: OpOverload, name: str) -> list[OpOverload]:
    packet = getattr(getattr(torch.ops, op.namespace), name, None)
    return [getattr(packet, overload) for overload in packet.overloads()] if packet else []


def _inputs(op: OpOverload) -> list[tuple[str, bool]]:
    return [
        (str(argument.type), argument.kwarg_only)
        for argument in op._schema.arguments
        if not argument.is_out and argument.name not in PLACEMENT - {"generator"}
    ]
