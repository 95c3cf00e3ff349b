"""The first call with a new key, and the plan that the C++ kernel follows for all like it."""

import abc
import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from torch_xlite.backends.portable import HostKernel
from torch_xlite.graph.tape import Tape, tapes
from torch_xlite.ir.calls import targets
from torch_xlite.ir.signature import Signature
from torch_xlite.lowering.schemas import OpOverload
from torch_xlite.runtime import interruptions, observers


class Plan(NamedTuple):
    """Either record a signature, or hand the arguments to a function that gives the results."""

    function: Callable[..., Any]
    signature: Signature | None = None
    results: tuple[Any, ...] = ()
    """One for each of the schema's returns, with a meta tensor for each tensor to allocate."""
    draws: int | None = None
    """How many positions of its generator's stream a random op reserves."""
    lasting: bool = True
    """Whether later calls with this key may use the plan."""


@dataclasses.dataclass(frozen=True)
class Call:
    op: OpOverload
    arguments: tuple[Any, ...]
    """One for each of the schema's arguments."""
    device: torch.device
    positions: Mapping[tuple[int, int], tuple[int, bool]]
    """By argument and list element: the word of a run-time value, and whether a tensor wraps."""

    @property
    def tape(self) -> Tape:
        return tapes[self.device.index]


class Planner(abc.ABC):
    """What the C++ kernel knows of an op. It asks for a plan when it meets a new key."""

    parameters: list[Any]
    """A `dispatch.Encoding` for each argument."""
    lasting = True
    """Whether the kernel may keep this, and its plans."""
    host: HostKernel | None = None
    """How the first tier runs the op, if it can."""
    transfers = False
    """Whether the op can move values to the host, or between devices."""
    multiplies = False
    """Whether its plan may depend on the flags for the precision of products."""

    def __init__(self, op: OpOverload) -> None:
        self.op = op
        self.aliases = targets(op)[: len(op._schema.returns)]

    def plan(
        self,
        arguments: tuple[Any, ...],
        device: torch.device,
        positions: Mapping[tuple[int, int], tuple[int, bool]],
    ) -> Plan:
        plan = interruptions.held(lambda: self._plan(Call(self.op, arguments, device, positions)))
        for listener in observers.listeners if plan.signature else ():
            listener.on_signature(plan.signature)
        return plan if self.lasting else plan._replace(lasting=False)

    def has_substitute(self, arguments: tuple[Any, ...]) -> bool:
        """Whether a plan might serve a call that the CPU's kernel has refused."""
        return False

    @abc.abstractmethod
    def _plan(self, call: Call) -> Plan: ...
