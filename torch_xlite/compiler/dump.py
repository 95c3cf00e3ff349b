"""A graph as text that reads like Python."""

from typing import Any

import numpy as np

from torch_xlite.compiler.graph import Graph
from torch_xlite.compiler.layout import Layout
from torch_xlite.compiler.signature import Number, Operand, Signature, Unread, operands


def dump(graph: Graph) -> str:
    """One line for each op. Slots are `s0`, `s1`, ...; run-time values are `$0`, `$1`, ..."""
    stored = {slot: value.spec for slot, value in enumerate(graph.stored) if value}
    inputs = ", ".join(f"s{slot}: {_type(*spec)}" for slot, spec in stored.items())
    body = [_line(*entry) for entry in graph.entries()]
    outputs = ", ".join(f"s{slot}" for slot in graph.results())
    return "\n    ".join([f"def program({inputs}):", *body, f"return {outputs}".rstrip()])


def _line(signature: Signature, slots: tuple[int, ...], first_word: int) -> str:
    def show(value: Any) -> str:
        if isinstance(value, Unread):
            return show(value.operand)
        if isinstance(value, Operand):
            offset = None if value.word is None else f"${first_word + value.word}"
            return f"s{slots[value.position]}{_view(value.layout, offset)}"
        if isinstance(value, Number):
            return f"${first_word + value.word}"
        return f"[{', '.join(map(show, value))}]" if type(value) is tuple else repr(value)

    shown = [
        f"{parameter.name}={show(value)}" if parameter.kwarg_only else show(value)
        for parameter, value in zip(signature.op._schema.arguments, signature.arguments)
        if not (parameter.kwarg_only and value in (None, parameter.default_value))
    ]
    results = list(operands(signature.destinations))
    call = f"{signature.op.__name__.removesuffix('.default')}({', '.join(shown)})"
    types = ", ".join(_type(*result.layout.spec) for result in results)
    return f"{', '.join(map(show, results)) or '_'} = {call}  # {types}"


def _view(layout: Layout, offset: str | None) -> str:
    bits = ".conj()" * layout.conj + ".neg()" * layout.neg
    strides = [stride for size, stride in zip(layout.shape, layout.strides) if size > 1]
    if layout.empty or (layout.whole and strides == sorted(strides, reverse=True) and all(strides)):
        return bits
    moved = "" if offset is None else f", {offset}"
    return f".as_strided({list(layout.shape)}, {list(layout.strides)}{moved}){bits}"


def _type(shape: tuple[int, ...], dtype: np.dtype) -> str:
    return f"{dtype.name}{list(shape)}"
