"""What the C++ extension calls, by name."""

from torch_xlite import _C
from torch_xlite.backends import device_count
from torch_xlite.graph.cuts import backward_started, recomputation_started
from torch_xlite.graph.dispatch import describe
from torch_xlite.graph.tape import Tape, tapes
from torch_xlite.runtime.process import process

__all__ = [
    "backward_started",
    "describe",
    "device_count",
    "empty_cache",
    "recomputation_started",
    "start_device",
    "synchronize",
    "tape",
]


def tape(index: int) -> Tape:
    process.refuse_bad_fork()
    return tapes[index]


def start_device(index: int) -> int:
    """Start the device, and give its capacity in bytes."""
    return tape(index).backend.capacity()


def synchronize(index: int) -> None:
    _C.land_finished_collectives()
    if index in tapes:
        tapes[index].synchronize()


def empty_cache() -> None:
    """Release deleted tensors and spare buffers. Programs stay, since they are slow to get back."""
    for tape in list(tapes.values()):
        tape.empty_cache()
