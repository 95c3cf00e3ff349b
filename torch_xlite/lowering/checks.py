"""Errors that depend on data. A program returns a verdict on each, and the host raises it."""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

PASSED = np.iinfo(np.int64).min
"""The verdict of a check that held. Any other verdict is the value at fault."""


Failure = Callable[[], Exception]
"""Makes the error of an op that failed."""


class OpFailed(Exception):
    """One of a graph's entries cannot be run, and nothing has changed."""

    def __init__(self, entry: int, failure: Failure) -> None:
        self.entry, self.failure = entry, failure


class Check(NamedTuple):
    op: str
    error: type[Exception]
    message: str
    """May name the value at fault as `{}`, and the next check's verdict as `{size}`."""
    entry: int = 0
    """Which of the tape's entries made it."""

    def failure(self, *values: int) -> Failure:
        message = self.message
        for name, value in zip(("{}", "{size}"), values):
            message = message.replace(name, str(value))
        return lambda: self.error(
            f"{message}\n"
            f"This comes from an earlier call of {self.op}, since xlite runs ops later than they "
            "are called. Use `with torch.xlite.blocking():` to find its line."
        )


_found: contextvars.ContextVar[list[tuple[Check, Array]]] = contextvars.ContextVar("found")
_op: contextvars.ContextVar[tuple[str, int]] = contextvars.ContextVar("op")


def require(ok: Array, message: str, error: type[Exception] = RuntimeError, value: Any = 0) -> None:
    """From a rule, outside any loop: raise `error` later unless `ok` is true everywhere.

    `{}` in the message stands for the integer `value` at a place where it is false.
    """
    at_fault = jnp.where(ok, PASSED, jnp.maximum(jnp.asarray(value, np.int64), PASSED + 1))
    report(Check(_op.get()[0], error, message), at_fault.max(initial=PASSED))


def report(check: Check, verdict: Array) -> None:
    """Make the check one of the entry that is being traced."""
    _found.get().append((check._replace(entry=_op.get()[1]), verdict))


class Bounds(NamedTuple):
    """The range `low <= index < high` of an op's indices.

    Indices that the host has are checked at the call, and the rest in the program.
    """

    indices: Any
    low: Any
    high: Any
    """Integers, or in a padded op numbers that come at run time."""
    message: str
    """May name the index at fault as `{}`."""
    error: type[Exception] = IndexError
    ignored: int | None = None
    """An index that is allowed outside the range."""

    def _allows(self, indices: Any) -> Any:
        indices = indices.astype(np.int64)
        inside = (indices >= self.low) & (indices < self.high)
        return inside if self.ignored is None else inside | (indices == self.ignored)

    def require(self, indices: Array, inside: Any = True) -> None:
        """Only the indices that are `inside` count."""
        ok = self._allows(indices) if inside is True else self._allows(indices) | ~inside
        require(ok, self.message, self.error, indices)
        if "{size}" in self.message:
            require(ok, self.message, self.error, self.high)

    def holds_on_host(self) -> bool:
        """For indices that are a CPU tensor, or a number."""
        indices = np.asarray(self.indices)
        indices = indices[(*(slice(None if stride else 1) for stride in indices.strides), ...)]
        return indices.size == 0 or self.low <= indices.min() <= indices.max() < self.high

    def check(self, indices: np.ndarray) -> None:
        refused = indices[~self._allows(indices)]
        if refused.size:
            raise self.error(self.message.replace("{}", str(refused[0])))


@contextlib.contextmanager
def _setting(variable: contextvars.ContextVar, value: Any) -> Iterator[Any]:
    token = variable.set(value)
    try:
        yield value
    finally:
        variable.reset(token)


def collecting() -> contextlib.AbstractContextManager[list[tuple[Check, Array]]]:
    """Gather the checks that rules make, with their verdicts."""
    return _setting(_found, [])


def blaming(op: Any, entry: int) -> contextlib.AbstractContextManager[Any]:
    """Name the op and its entry in the checks made within."""
    return _setting(_op, (str(op), entry))
