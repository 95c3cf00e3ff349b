"""Switches for debugging and testing.

They hold for the whole process, because backward passes run on threads of their own.
"""

import contextlib
import os
from collections.abc import Iterator


class Switch(list[None]):
    """True while any thread is inside `on()`. A list, because appending and popping are atomic."""

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self.append(None)
        try:
            yield
        finally:
            self.pop()


strict = Switch([None] * (os.environ.get("XLITE_STRICT") == "1"))
blocking = Switch()

disabled = frozenset(os.environ.get("XLITE_DISABLE", "").replace(",", " ").split())
"""The names of the patterns and kernels that are switched off, or "all"."""


def is_disabled(name: str) -> bool:
    return name in disabled or "all" in disabled
