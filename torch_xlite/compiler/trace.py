"""Walks a tape under a JAX trace. Keeping a value for each slot is what makes it functional."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.compiler import layout
from torch_xlite.compiler.signature import Entry, Number, Operand, Signature, Unread
from torch_xlite.lowering import checks
from torch_xlite.lowering.promotion import convert
from torch_xlite.runtime.dtypes import array_dtype

Word = Callable[[int], Any]
"""Gives a run-time value by its index: an int64 array, or an int where it is a constant."""


class Frame:
    """The values of the slots at one point of the tape."""

    def __init__(self, values: Mapping[int, Array]) -> None:
        self.values = dict(values)
        # What each slot was last written as, so that reading it back the same way costs nothing.
        self._written: dict[int, tuple[layout.Layout, Array]] = {}

    def read(self, slot: int, where: layout.Layout, offset: layout.Offset = 0) -> Array:
        if slot in self._written and self._written[slot][0] == where:
            return self._written[slot][1]
        return layout.read(self.values.get(slot), where, offset)

    def write(self, slot: int, where: layout.Layout, offset: layout.Offset, new: Array) -> None:
        if where.empty:
            return
        if new.shape != where.shape:
            raise AssertionError(f"a rule gave shape {new.shape} where PyTorch has {where.shape}")
        new = convert(new, where.spec.dtype)
        self.values[slot] = layout.write(self.values.get(slot), where, offset, new)
        self._written.pop(slot, None)
        if where.whole and where.dtype != torch.complex32:
            self._written[slot] = where, new

    def apply(self, signature: Signature, slots: tuple[int, ...], word: Word) -> None:
        """Run one entry."""
        if signature.copies_storage and slots[1] in self.values:
            self.values[slots[0]] = self.values[slots[1]]
            self._written.pop(slots[0], None)
            return

        def place(operand: Operand) -> tuple[int, layout.Layout, layout.Offset]:
            offset = 0 if operand.word is None else word(operand.word)
            return slots[operand.position], operand.layout, offset

        def load(argument: Any) -> Any:
            if isinstance(argument, Operand):
                return self.read(*place(argument))
            if isinstance(argument, Unread):
                return argument.operand.layout.spec
            if isinstance(argument, Number):
                return _decode(argument, word)
            return tuple(map(load, argument)) if type(argument) is tuple else argument

        def store(destination: Any, result: Any) -> None:
            if destination is None or result is None:
                return
            if isinstance(destination, Operand):
                self.write(*place(destination), result)
            else:
                for pair in zip(destination, result, strict=True):
                    store(*pair)

        with checks.blaming(signature.op):
            for bounds in signature.bounds:
                bounds.require(load(bounds.indices))
            last = signature.words - 1
            stream = (word(last - 1), word(last)) if signature.random else None
            store(signature.destinations, signature.rule(load(signature.arguments), stream))

    def replay(self, entries: Iterable[Entry]) -> None:
        """Run entries whose words are constants."""
        for signature, slots, packed in entries:
            self.apply(signature, slots, memoryview(packed).cast("q").__getitem__)


def _decode(number: Number, word: Word) -> Array:
    def part(index: int, dtype: Any) -> Array:
        return lax.bitcast_convert_type(jnp.asarray(word(number.word + index), np.int64), dtype)

    if number.encoding.is_complex:
        value = lax.complex(part(0, np.float64), part(1, np.float64))
    else:
        value = part(0, array_dtype(number.encoding))
    return convert(value, array_dtype(number.dtype))
