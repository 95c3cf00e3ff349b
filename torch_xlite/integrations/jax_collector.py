"""JAX's callback of the garbage collector, which swallows Ctrl-C.

It is a Python function, so a signal that comes during a collection has its handler run within it,
and Python ignores what a callback raises. A built-in function runs no handler.
"""

import gc

from torch_xlite import _C, _compat


def install() -> None:
    callback, collect = _compat.collector_callback()
    gc.callbacks[gc.callbacks.index(callback)] = _C.without_arguments(collect)
