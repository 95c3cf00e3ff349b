"""Context managers for testing and debugging. Each holds for all threads."""

import contextlib
from collections.abc import Iterator

from torch_xlite.graph.tape import tapes
from torch_xlite.runtime import modes


@contextlib.contextmanager
def strict() -> Iterator[None]:
    """Run everything through XLA: an op that would use a CPU kernel raises NotImplementedError."""
    with modes.strict.on():
        try:
            yield
        finally:
            for tape in list(tapes.values()):
                tape.executor.strict_until = tape.pending.end


@contextlib.contextmanager
def blocking() -> Iterator[None]:
    """Run each op as it is called, so that an error which depends on data points at its line."""
    for tape in list(tapes.values()):
        tape.synchronize()
    with modes.blocking.on():
        yield
