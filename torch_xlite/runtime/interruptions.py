"""Keeps signal handlers and finalizers out of code that changes a device's state.

Python may run either in the middle of anything, and both may raise or use the device. Code that is
`held` need not think of them, and an exception that it catches is its own.
"""

import _signal  # type: ignore[import-not-found]  # `signal` takes 1 µs to wrap each handler.
import contextlib
import gc
import os
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

from torch_xlite import _C

T = TypeVar("T")

_NUMBERS = tuple(_signal.valid_signals())
_main = [threading.main_thread().ident]
os.register_at_fork(after_in_child=lambda: _main.insert(0, threading.get_ident()))


class _Collector:
    """Stops garbage collection while any thread is within. It leaves `gc.isenabled()` alone."""

    def __init__(self) -> None:
        self._lock, self._depth, self._threshold = threading.RLock(), 0, 0
        os.register_at_fork(after_in_child=self._after_fork)

    def __enter__(self) -> None:
        with self._lock:
            self._threshold = gc.get_threshold()[0] or (self._threshold if self._depth else 0)
            gc.set_threshold(0)
            self._depth += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self._depth -= 1
            if not (self._depth or gc.get_threshold()[0]):
                gc.set_threshold(self._threshold)

    def _after_fork(self) -> None:
        self._lock = threading.RLock()
        while self._depth:
            self.__exit__()


no_collection = _Collector()


class _Hold:
    """Stands in for the user's signal handlers, and calls them afterwards.

    A signal mask would not do: another thread would take the signal, and Python would still run
    the handler on this one.
    """

    current: "_Hold | None" = None
    _seen: tuple[list[Any], list[int]] = [], []
    """All handlers when they were last looked at, and the signals whose handlers are Python's."""

    def __init__(self) -> None:
        self.handlers: dict[int, Any] = {}
        self.arrived: list[tuple[int, FrameType | None]] = []

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _Hold.current is self:
            self.arrived.append((number, frame))
        else:  # It has not begun, or its end was cut short by a handler that raised.
            self.handlers[number](number, frame)

    def run(self, function: Callable[[], T]) -> T:
        handlers, (before, numbers) = list(map(_signal.getsignal, _NUMBERS)), _Hold._seen
        if handlers != before:
            numbers = [number for number, each in zip(_NUMBERS, handlers) if callable(each)]
            _Hold._seen = handlers, numbers
        try:
            for number in numbers:
                self.handlers[number] = _signal.getsignal(number)
                _C.swap_handler(_signal.signal, number, self)
            _Hold.current = self
            with no_collection:
                return function()
        finally:
            _Hold.current = None
            for number, handler in self.handlers.items():
                _C.swap_handler(_signal.signal, number, handler)
            if self.arrived:
                with contextlib.ExitStack() as calls:  # Each is called, also if one raises.
                    while self.arrived:
                        calls.callback(self, *self.arrived.pop())


def held(function: Callable[[], T]) -> T:
    """Call the function, and only then the garbage collector and the user's signal handlers."""
    if _Hold.current is None and threading.get_ident() == _main[0]:
        return _Hold().run(function)
    with no_collection:
        return function()


def are_waiting() -> bool:
    """From code that is held: whether a signal's handler is due."""
    return bool(_Hold.current and _Hold.current.arrived and threading.get_ident() == _main[0])
