"""Rules, which compute an op from JAX arrays, and the decorators that register them.

A rule takes the schema's positional arguments in order and its keyword arguments by name. It may
leave out `dtype`, `device` and the like. Annotations say how each argument reaches it:

| Annotation | Argument |
|---|---|
| `Array` | A tensor or number that is an operand. It is promoted. |
| `Raw` | A tensor or number that keeps its dtype, such as a mask or an index. |
| `Spec` | A tensor of which only the shape and dtype matter. It is not read. |
| `Scalar` | A coefficient. It is cast as the operands are, but has no say in their dtype. |
| `Keyed` | A `Raw` number on which the result's shape, or a check against another, depends. |
| anything else | A constant of the program: each new value compiles again. |

Numbers of the first five kinds arrive as 0-d arrays and never cause a compile, except that a
`Scalar` at its default, and a value named in `pinned`, stay Python numbers. A rule may also ask for
the keyword-only parameters `out` (the `Spec` of its first result), `outs` (those of all) and `rng`
(a `Stream`, which makes it a random op).

It returns the schema's results, then a new value or None for each other argument that the op
writes. It also serves the op's in-place and `out=` forms. It need not check its arguments: PyTorch
has accepted them, and has fixed the shape and dtype of each result.
"""

import dataclasses
import enum
import inspect
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NamedTuple, TypeVar

import jax
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering import candidates, precision, schemas
from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.padding import Extent, Padded, Padding, elementwise
from torch_xlite.lowering.promotion import Promote, convert, opmath, widen
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime.dtypes import Spec, array_dtype

F = TypeVar("F", bound=Callable[..., Any])
Target = OpOverload | torch._ops.OpOverloadPacket


class Role(enum.Enum):
    OPERAND = enum.auto()
    RAW = enum.auto()
    SPEC = enum.auto()
    SCALAR = enum.auto()
    KEYED = enum.auto()
    CONSTANT = enum.auto()


Raw = Annotated[Array, Role.RAW]
Keyed = Annotated[Array, Role.KEYED]
Scalar = Annotated[Any, Role.SCALAR]


class Stream(NamedTuple):
    """The part of a generator's stream that one call has reserved, as uint64 scalars."""

    seed: Array
    offset: Array

    @classmethod
    def of(cls, words: Sequence[Array]) -> "Stream":
        return cls(*(word.astype(np.uint64) for word in words))


class Parameter(NamedTuple):
    """The rule's side of one argument of a schema."""

    name: str | None
    """None if the rule does not take it."""
    role: Role = Role.CONSTANT


@dataclasses.dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    promote: Promote = Promote.NONE
    unrounded: bool = False
    """Whether a 0-d operand goes to float32 without being rounded to a half type first."""
    pinned: Mapping[str, Sequence[float]] = dataclasses.field(default_factory=dict)
    """For a parameter, the values that pick another algorithm, and so stay Python numbers."""
    bounds: Callable[..., Iterable[Bounds]] | None = None
    """Takes the rule's arguments, of which tensors have only `shape`, `ndim` and `dtype`."""
    infer: Callable[..., Any] | None = None
    """Takes the op and its arguments as CPU tensors, where calling it would cost too much or fail.
    Returns tensors on any device that are laid out as the results, or raises as the op would."""
    host: Callable[..., Any] | None = None
    """Takes the op's arguments as CPU tensors, and checks them. For the first tier, where the op
    has no CPU kernel that gives the rule's answer."""
    host_if: Callable[[np.dtype], bool] | None = None
    """Whether `host` is needed, given the dtype of any one argument."""
    by_element: bool = False
    """Whether it treats each place in its lists by itself, and makes no check."""
    when: Callable[..., bool] | None = None
    """Takes the op's inputs as torch tensors. If false, the op is treated as having no rule."""
    products: precision.Products | None = None
    """Which of PyTorch's flags may lower the precision of its products."""
    padding: Padding | None = None
    """How it runs on padded arrays. One that PyTorch tags as pointwise need not say."""

    def padding_of(self, op: OpOverload) -> Padding | None:
        op = schemas.functional(op)
        pointwise = torch.Tag.pointwise in op.tags and not self.asks_for("rng")
        return self.padding or (elementwise(op.overloadpacket.__name__) if pointwise else None)

    def accepts(self, op: OpOverload, arguments: Sequence[Any]) -> bool:
        args, kwargs = schemas.split(op, arguments)
        outs = {argument.name for argument in op._schema.arguments if argument.is_out}
        inputs = {name: value for name, value in kwargs.items() if name not in outs}
        return self.when is None or self.when(*args, **inputs)

    def asks_for(self, name: str) -> bool:
        code = self.function.__code__
        return name in code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]

    def parameters(self, op: OpOverload) -> list[Parameter]:
        """Match the op's arguments with the rule's parameters."""
        declared = inspect.signature(self.function).parameters
        positional = iter(name for name, p in declared.items() if p.kind is p.POSITIONAL_OR_KEYWORD)
        ignores_rest = any(p.kind is p.VAR_POSITIONAL for p in declared.values())
        matched = []
        for argument in op._schema.arguments:
            placement = argument.name in schemas.PLACEMENT
            if argument.is_out:
                name = None
            elif argument.kwarg_only or placement:
                name = argument.name if argument.name in declared else None
            else:
                name = next(positional, None)
            if name is None and not (argument.is_out or placement or ignores_rest):
                raise TypeError(f"{self.function.__name__} lacks `{argument.name}` of {op}")
            role = _role(declared[name].annotation) if name else Role.CONSTANT
            matched.append(Parameter(name, role))
        return matched

    def apply(
        self,
        parameters: Sequence[Parameter],
        common: np.dtype | None,
        outs: tuple[Any, ...],
        arguments: Sequence[Any],
        stream: tuple[Array, Array] | None,
        padded: tuple[Padding, Sequence[Any], Extent] | None = None,
    ) -> tuple[Any, ...]:
        """Promote the arguments, call the function, and give one value for each of `outs`.

        If the arrays are `padded`, that has the extents of the arguments and of the first result.
        """
        given = {p: value for p, value in zip(parameters, arguments) if p.name}
        if self.promote is not Promote.NONE:
            self._promote(given, common)
        kwargs: dict[Any, Any] = {
            p.name: array_dtype(value) if isinstance(value, torch.dtype) else value
            for p, value in given.items()
        }
        if self.asks_for("out"):
            kwargs["out"] = outs[0]
        if self.asks_for("outs"):
            kwargs["outs"] = outs
        if stream is not None:
            kwargs["rng"] = Stream.of(stream)
        if padded is None:
            result = candidates.call(self.function, **kwargs)
        else:
            padding, extents, out = padded
            named = dict.fromkeys(kwargs) | {
                p.name: e for p, e in zip(parameters, extents) if p.name
            }
            result = padding.form(Padded(self.function, kwargs, named, out))
        return (result,) if len(outs) == 1 else tuple(result or ())

    def _promote(self, given: dict[Parameter, Any], common: np.dtype | None) -> None:
        def operand(x: Array) -> Array:
            if common is None:
                return widen(x)
            if self.unrounded and x.ndim == 0:
                return convert(x, opmath(common))
            x = convert(x, common)
            return x if self.promote is Promote.EXACT else widen(x)

        def cast(role: Role, function: Callable[[Array], Array]) -> list[Any]:
            chosen = {p: value for p, value in given.items() if p.role is role}
            for p, value in chosen.items():
                given[p] = jax.tree.map(lambda x: function(x) if isinstance(x, Array) else x, value)
            return [x for p in chosen for x in jax.tree.leaves(given[p]) if isinstance(x, Array)]

        operands = cast(Role.OPERAND, operand)
        cast(Role.SCALAR, lambda x: convert(x, operands[0].dtype))


@dataclasses.dataclass(frozen=True)
class Applied:
    """A rule for one signature."""

    rule: Rule
    parameters: Sequence[Parameter]
    common: np.dtype | None
    outs: tuple[Any, ...]
    allowed: precision.Allowed | None = None
    """The precision that its products were allowed at the call."""

    def __call__(self, *rest: Any) -> tuple[Any, ...]:
        allowed = self.allowed or precision.Allowed()
        with jax.default_matmul_precision(precision.of_products(allowed)):
            return self.rule.apply(self.parameters, self.common, self.outs, *rest)


@dataclasses.dataclass(frozen=True)
class Decomposition:
    """An op written in other torch ops."""

    function: Callable[..., Any]
    infer: Callable[..., Any] | None = None
    """As for a rule."""
    reads_values: bool = False
    """Whether the shape of a result depends on data. The function then runs at every call."""


rules: dict[OpOverload, Rule] = {}
decompositions: dict[OpOverload, Decomposition | None] = {}
"""Ours, which come before PyTorch's. None rules out PyTorch's."""


def find_rule(op: OpOverload) -> Rule | None:
    return rules.get(op) or rules.get(schemas.functional(op))


def lowers(*targets: Target, **options: Any) -> Callable[[F], F]:
    """Register a rule for these overloads; a bare op name stands for its default overload.

    The options are the fields of `Rule`.
    """
    return lambda function: _register(rules, targets, Rule(function, **options), function)


def decomposes(*targets: Target, **options: Any) -> Callable[[F], F]:
    """Register a function of torch tensors that takes the schema's arguments.

    It is expanded once for each signature, with its numbers as constants. If it reads a value on
    the host or draws random numbers, it runs at every call instead. The options are the fields of
    `Decomposition`.
    """
    return lambda function: _register(
        decompositions, targets, Decomposition(function, **options), function
    )


def _register(table: dict[OpOverload, Any], targets: Sequence[Target], entry: Any, result: F) -> F:
    for target in targets:
        op = target if isinstance(target, OpOverload) else target.default
        if op in table:
            raise ValueError(f"{op} is lowered twice")
        if schemas.has_kernel(op, "CompositeImplicitAutograd"):
            raise ValueError(f"{op} is differentiated through its parts, so lower those")
        table[op] = entry
    return result


def _role(annotation: Any) -> Role:
    if typing.get_origin(annotation) is Annotated:
        return annotation.__metadata__[0]
    if annotation is Array:
        return Role.OPERAND
    if annotation is Spec:
        return Role.SPEC
    inner = (_role(part) for part in typing.get_args(annotation))
    return next((role for role in inner if role is not Role.CONSTANT), Role.CONSTANT)
