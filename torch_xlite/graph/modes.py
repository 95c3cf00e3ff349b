"""Switches for debugging and testing.

They hold for the whole process, because backward passes run on threads of their own.
"""

import contextlib
from collections.abc import Iterator


class Switch:
    """On while any thread is inside `on()`. A list, because appending and popping are atomic."""

    def __init__(self) -> None:
        self.holders: list[None] = []

    def __bool__(self) -> bool:
        return bool(self.holders)

    @contextlib.contextmanager
    def on(self) -> Iterator[None]:
        self.holders.append(None)
        try:
            yield
        finally:
            self.holders.pop()


strict = Switch()
blocking = Switch()
