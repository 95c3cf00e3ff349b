"""What the tape is made of: signatures, and entries that apply them to slots."""

import dataclasses
import functools
import hashlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from torch_xlite.ir import trees
from torch_xlite.ir.layout import Layout
from torch_xlite.lowering import precision
from torch_xlite.lowering.checks import Bounds
from torch_xlite.runtime.dtypes import array_dtype


class Operand(NamedTuple):
    """A tensor on the device."""

    position: int
    """Which of the entry's slots it lies in."""
    layout: Layout
    word: int | None = None
    """Which of the entry's words is its storage offset, or None if that can only be 0."""
    sizes: int | None = None
    """Which is the first of a padded layout's."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.layout.shape

    @property
    def ndim(self) -> int:
        return len(self.layout.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.layout.dtype


class Unread(NamedTuple):
    """A tensor of which the rule needs only the shape and dtype."""

    operand: Operand


class Number(NamedTuple):
    """A number that reaches the program at run time. A complex one takes two words."""

    word: int
    encoding: torch.dtype
    dtype: torch.dtype
    """That of the 0-d CPU tensor which held it; for a Python number, the encoding."""
    tensor: bool = False
    """Whether a 0-d CPU tensor held it."""

    def read(self, words: Sequence[Any]) -> Any:
        """Its value, from its own words."""
        parts = np.array(words, np.int64).view(array_dtype(self.encoding))
        return bool(parts[0]) if self.dtype == torch.bool else parts.item()

    @property
    def shape(self) -> tuple[int, ...]:
        return ()

    @property
    def ndim(self) -> int:
        return 0


def flags() -> tuple[Any, ...]:
    """The settings of PyTorch's that change what one of its kernels does."""
    mkldnn: Any = torch.backends.mkldnn
    precisions = [
        ops.fp32_precision.replace("none", "ieee") for ops in (mkldnn.matmul, mkldnn.conv)
    ]
    precisions += precision.allowed("matmul"), precision.allowed("conv")
    return torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled(), *precisions


@dataclasses.dataclass(eq=False)
class Signature:
    """All that is fixed about a call. Equal calls share one object, so identity compares them."""

    description: str
    """A text that is equal for equal calls, in every process."""
    op: torch._ops.OpOverload
    arguments: tuple[Any, ...]
    """In the schema's order: operands, numbers, constants and tuples of those."""
    destinations: tuple[Any, ...]
    """For each of the rule's results: an operand, a tuple of operands, or None."""
    rule: "Callable[..., tuple[Any, ...]] | Expansion"
    """Takes the arguments with arrays for operands and numbers, and a random op's two words."""
    slots: int
    words: int
    """How many of each an entry has."""
    bounds: tuple[Bounds, ...] = ()
    random: bool = False
    """Whether the last two words are a seed and an offset."""
    call: tuple[Any, ...] = ()
    """As `arguments`, but with those that the rule does not take."""
    rule_of_element: Callable[[int], tuple[str, Any]] | None = None
    """If the op treats each place in its lists by itself: for one, what else its rule depends on,
    as text, and that rule, which takes lists of one."""
    flags: tuple[Any, ...] = dataclasses.field(default_factory=flags)
    """As they were at the call."""
    verified: bool = False
    """Whether the host has found the indices within `bounds`, so that a program need not."""

    def __post_init__(self) -> None:
        self.read = tuple(trees.leaves(self.arguments, Operand))
        self.written = tuple(
            o for o in trees.leaves(self.destinations, Operand) if not o.layout.empty
        )

    @functools.cached_property
    def mutated(self) -> tuple[Operand, ...]:
        """The arguments that the op writes."""
        return tuple(filter(set(self.written).__contains__, trees.leaves(self.call, Operand)))

    @functools.cached_property
    def wrapped(self) -> tuple[int, ...]:
        """The arguments that PyTorch passes as tensors though they may be numbers."""
        return tuple(
            index
            for index, (declared, value) in enumerate(zip(self.op._schema.arguments, self.call))
            if "Tensor" in str(declared.type) and isinstance(value, Number | int | float | complex)
        )

    @functools.cached_property
    def unchecked(self) -> "Signature":
        """For a call whose indices are verified. Nothing then waits for its program's verdict."""
        described = f"{self.description} verified"
        return interned(dataclasses.replace(self, description=described, verified=True))

    @property
    def checks(self) -> tuple[Bounds, ...]:
        return () if self.verified else self.bounds

    @property
    def deterministic(self) -> bool:
        return self.flags[1]

    @functools.cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.description.encode()).digest()

    @functools.cached_property
    def portable(self) -> bool:
        """Whether the description fixes the rule in every process, as it cannot a user's code."""
        return self.op.namespace in ("aten", "xlite") and not self.description.startswith("local:")

    @property
    def copies_storage(self) -> bool:
        """Whether the first slot takes the second's value as it is.

        deepcopy copies storages as bytes. A value that lost its dtype that way would have to be
        converted at every read.
        """
        if self.op is not torch.ops.aten.copy_.default or len(self.read) != 1:
            return False
        return self.read[0].layout.whole and self.read[0].layout == self.destinations[0].layout


signatures: weakref.WeakValueDictionary[str, Signature] = weakref.WeakValueDictionary()
"""Those in use, by their descriptions."""


def interned(signature: Signature) -> Signature:
    """The equal signature that is in use, or else this one."""
    return signatures.setdefault(signature.description, signature)


Entry = tuple[Signature, tuple[int, ...], bytes, int]
"""A call: its signature, its slots, its run-time values as 64-bit words, and its `_C.caller`."""


class Place(NamedTuple):
    """Where a tensor lies that is all of a storage."""

    slot: int
    layout: Layout
    sizes: int | None = None
    """As an operand's, among the words of the decomposed op."""


class Expansion(NamedTuple):
    """The parts of a decomposed op, recorded on slots of their own."""

    entries: list[Entry]
    """If the op is padded, their words are ranges of its own."""
    constants: dict[int, np.ndarray]
    inputs: Any
    """As the op's arguments, with a place for each tensor."""
    outputs: Any
    """As the signature's destinations, with a place or None for each operand."""
