"""Records a function of JAX arrays as one op."""

import functools
from collections.abc import Hashable, Sequence
from typing import Any, Protocol

import torch
from jax import Array

from torch_xlite import _C
from torch_xlite.graph.tape import tapes
from torch_xlite.ir.layout import Layout
from torch_xlite.ir.signature import Number, Operand, Place, Signature
from torch_xlite.runtime.dtypes import Spec

# This only gives signatures a name and a schema to be printed by. It is never dispatched.
torch.library.define("xlite::call_jax", "(str function, Tensor[] inputs) -> Tensor[]")


class Function(Hashable, Protocol):
    @property
    def name(self) -> str: ...
    @property
    def description(self) -> str:
        """Equal for equal functions. It starts with "local:" unless that holds everywhere."""

    @property
    def outs(self) -> Sequence[Spec]: ...
    @property
    def dtypes(self) -> Sequence[torch.dtype]: ...

    def __call__(self, arrays: Sequence[Array], words: Sequence[Array]) -> Sequence[Array]: ...


def whole(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor or a copy, as all of a storage. XLA fuses the copy away."""
    return tensor if Layout.of(tensor).whole else tensor.clone()


def place_of(tensor: torch.Tensor) -> Place:
    tensor = whole(tensor)
    return Place(_C.slot(tensor), Layout.of(tensor))


def apply(
    function: Function,
    device: torch.device,
    tensors: Sequence[torch.Tensor],
    others: Sequence[Place] = (),
    words: bytes = b"",
) -> list[torch.Tensor]:
    """Its arguments are the tensors, and then those in other places, which are on the tape."""
    inputs = list(map(whole, tensors))
    outputs = [
        torch.empty(out.shape, dtype=dtype, device=device)
        for out, dtype in zip(function.outs, function.dtypes)
    ]
    own = [Place(_C.slot(x), Layout.of(x)) for x in inputs + outputs]
    places = [*own[: len(inputs)], *others, *own[len(inputs) :]]
    signature = _signature(function, tuple(place.layout for place in places), len(words) // 8)
    entry = signature, tuple(place.slot for place in places), words, _C.caller()
    _C.on_tape(inputs + outputs, lambda: tapes[device.index].record(entry))
    return outputs


@functools.lru_cache(maxsize=1024)
def _signature(function: Function, layouts: tuple[Layout, ...], words: int) -> Signature:
    operands = tuple(Operand(position, layout) for position, layout in enumerate(layouts))
    count = len(operands) - len(function.outs)
    call = (
        function.name,
        operands[:count],
        tuple(Number(w, torch.int64, torch.int64) for w in range(words)),
    )

    def rule(arguments: tuple[Any, ...], _: None) -> tuple[Any, ...]:
        return (function(*arguments[1:]),)

    parts = f"{function.description} {layouts}", torch.ops.xlite.call_jax.default, call
    return Signature(*parts, (operands[count:],), rule, len(operands), words, call=call)
