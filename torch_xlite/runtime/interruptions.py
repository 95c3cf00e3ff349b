"""Signal handlers and finalizers, which Python may run in the middle of any code of ours."""

import _signal  # type: ignore[import-not-found]  # `signal` takes 1 µs to wrap each handler.
import gc
import sys
import threading
import traceback
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def pass_on(error: Exception) -> None:
    """Raise the error if it comes from a signal handler, as a timeout does, and so is not ours."""
    # The first frame is still running, and a copy of its variables would keep the error alive.
    for frame, _ in list(traceback.walk_tb(error.__traceback__))[1:]:
        # A handler is known by its argument: the frame that it interrupted.
        for value in frame.f_locals.values() if frame.f_back else ():
            if any(x is frame.f_back for x in (value if type(value) is tuple else [value])):
                raise error


def postponed(function: Callable[[], T]) -> T:
    """Call the function, and only then the garbage collector and the user's signal handlers."""
    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {
        number: handler
        for number in (_signal.valid_signals() if on_main_thread else ())
        if callable(handler := _signal.getsignal(number))
        and handler is not _signal.default_int_handler
    }
    arrived: list[int] = []
    collecting = gc.isenabled()
    try:
        gc.disable()
        for number in handlers:
            _signal.signal(number, lambda number, _: arrived.append(number))
        return function()
    finally:
        if collecting:
            gc.enable()
        list(map(_signal.signal, handlers, handlers.values()))  # Ctrl-C could cut a loop short.
        for number in arrived:
            handlers[number](number, sys._getframe())
