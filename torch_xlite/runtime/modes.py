"""Switches for debugging and testing.

They hold for the whole process, because backward passes run on threads of their own.
"""

import contextlib
import os
from collections.abc import Iterator


class Switch:
    """On while any thread is inside `on()`. A list, because appending and popping are atomic."""

    def __init__(self, always: bool = False) -> None:
        self.holders: list[None] = [None] * always

    def __bool__(self) -> bool:
        return bool(self.holders)

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self.holders.append(None)
        try:
            yield
        finally:
            self.holders.pop()


strict = Switch(always=os.environ.get("XLITE_STRICT") == "1")
blocking = Switch()

disabled = frozenset(os.environ.get("XLITE_DISABLE", "").replace(",", " ").split())
"""The names of the patterns and kernels that are switched off, or "all"."""


def is_disabled(name: str) -> bool:
    return name in disabled or "all" in disabled
