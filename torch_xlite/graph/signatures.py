"""Builds the signature of a call, given the layouts of its results."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from torch_xlite import _C
from torch_xlite.graph.call import Call, Plan
from torch_xlite.ir import trees
from torch_xlite.ir.calls import dense, map_tensors, on_device, targets, tensors
from torch_xlite.ir.layout import Layout
from torch_xlite.ir.signature import (
    Expansion,
    Number,
    Operand,
    Signature,
    Unread,
    flags,
    interned,
    signatures,
)
from torch_xlite.lowering import schemas
from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.registry import Parameter, Role
from torch_xlite.runtime.host import CPU

_ENCODINGS = {bool: torch.int64, int: torch.int64, float: torch.float64, complex: torch.complex128}


class Draft:
    """A call described by slots and words, in the order that the C++ kernel gives them."""

    def __init__(self, call: Call, parameters: Sequence[Parameter], returns: Sequence[Any]) -> None:
        self.call = call
        self._slots = itertools.count()
        arguments = [self._argument(i, value) for i, value in enumerate(call.arguments)]
        self.results = tuple(map_tensors(dense, result) for result in returns)
        self.destinations = tuple(
            self._fresh(self.results[index]) if target is None else arguments[target]
            for index, target in enumerate(targets(call.op))
        )
        if schemas.skips_writes(call.op, call.arguments):
            kept = self.destinations[: len(returns)]
            self.destinations = kept + (None,) * (len(self.destinations) - len(kept))
        self.arguments = tuple(map(_as_taken, parameters, arguments))
        self.on_host = tuple(
            CPU
            if isinstance(value, torch.device)
            else None
            if declared.name == "generator"
            else value
            for declared, value in zip(call.op._schema.arguments, arguments)
        )
        self.slots = next(self._slots)
        numbers = trees.leaves(arguments, Number)
        self.has_numbers = bool(numbers)
        self.words = len(call.positions) + sum(n.encoding.is_complex for n in numbers)

    @property
    def outs(self) -> tuple[Any, ...]:
        """The spec of each destination."""
        return trees.map_only(Operand, lambda operand: operand.layout.spec, self.destinations)

    def description(self, *context: Any) -> str:
        return repr((str(self.call.op), self.arguments, self.destinations, flags(), *context))

    def plan(
        self,
        description: str,
        make_rule: Callable[[], Callable[..., tuple[Any, ...]] | Expansion],
        bounds: tuple[Bounds, ...] = (),
        random: bool = False,
        rule_of_element: Any = None,
    ) -> Plan:
        """The plan that records this call, with the signature that an equal call already has."""
        call = self.call
        signature = signatures.get(description)
        if signature is None:
            counts = self.slots, self.words + 2 * random
            parts = call.op, self.arguments, self.destinations, make_rule()
            signature = Signature(
                description, *parts, *counts, bounds, random, self.on_host, rule_of_element
            )
            signature = interned(signature)

        if not signature.written and trees.leaves(self.destinations, Operand):
            record = _ignore
        elif bounds:
            record = call.tape.record_checked
        else:
            record = call.tape.record
        sizes = [tensor.numel() for tensor in tensors([call.arguments, self.results])]
        return Plan(record, signature, self.results, max(sizes) if random else None)

    def _argument(self, index: int, value: Any, element: int = 0) -> Any:
        if isinstance(value, list):
            return tuple(self._argument(index, each, i) for i, each in enumerate(value))
        word, wraps = self.call.positions.get((index, element), (None, False))
        if isinstance(value, torch.Tensor) and on_device(value):
            return Operand(next(self._slots), Layout.of(value, wraps), word)
        number = value.item() if isinstance(value, torch.Tensor) else value
        if word is None:
            return number
        encoding = torch.uint64 if type(number) is int and number >> 63 > 0 else None
        encoding = encoding or _ENCODINGS[type(number)]
        if isinstance(value, torch.Tensor) and not _C.is_wrapped_number(value):
            return Number(word, encoding, value.dtype, tensor=True)
        return Number(word, encoding, torch.bool if type(number) is bool else encoding)

    def _fresh(self, result: Any) -> Any:
        """Operands for the tensors that the kernel will allocate; None for any other result."""
        if isinstance(result, list | tuple):
            return tuple(map(self._fresh, result))
        return Operand(next(self._slots), Layout.of(result)) if torch.is_tensor(result) else None


def unwrapped(arguments: Any) -> Any:
    """The arguments with Python numbers where PyTorch had wrapped those in tensors."""
    return map_tensors(lambda x: x.item() if _C.is_wrapped_number(x) else x, arguments)


def operands_of(call: Call, parameters: Sequence[Parameter]) -> list[Any]:
    """The tensors and numbers that decide the common dtype."""
    chosen = [value for p, value in zip(parameters, call.arguments) if p.role is Role.OPERAND]
    return [leaf for leaf in trees.leaves(unwrapped(chosen)) if leaf is not None]


def _as_taken(parameter: Parameter, argument: Any) -> Any:
    if parameter.name is not None and parameter.role is not Role.SPEC:
        return argument
    return trees.map_only(Operand, Unread, argument) if trees.leaves(argument, Operand) else None


def _ignore(*_: Any) -> None:
    """Records an op whose results have no elements."""
