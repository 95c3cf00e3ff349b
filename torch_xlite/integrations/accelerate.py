"""Accelerate under torchrun, where it would form no group for a device that it does not list.

Its mode for several CPU processes is the right one, since xlite's collectives are Gloo's.
"""

import os
import sys
from typing import Any

import torch

from torch_xlite import device as xlite
from torch_xlite.integrations.imports import after_import, replace


def install() -> None:
    after_import("accelerate.state", _extend)


def _extend() -> None:
    state = sys.modules["accelerate.state"].PartialState
    replace(state, "_prepare_backend", _prepare_backend)
    replace(state, "set_device", _set_device)


def _prepare_backend(original: Any, state: Any, cpu: bool = False, *rest: Any, **named: Any) -> Any:
    return original(state, cpu or "LOCAL_RANK" in os.environ, *rest, **named)


def _set_device(original: Any, state: Any) -> None:
    if state.device is None and not state._cpu and state.distributed_type == "MULTI_CPU":
        state.device = torch.device("xlite", state.local_process_index % xlite.device_count())
        xlite.set_device(state.device)
    original(state)
