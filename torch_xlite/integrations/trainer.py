"""Transformers' Trainer, which has a fixed list of devices and no hook for another.

It would train on the CPU, refuse bfloat16, and leave xlite's generator out of its checkpoints.
"""

import functools
import os
import sys
from pathlib import Path
from typing import Any

import torch

from torch_xlite import device as xlite
from torch_xlite.device.devices import index_of
from torch_xlite.integrations.imports import after_import, replace


def install() -> None:
    after_import("transformers.training_args", _extend_arguments)
    after_import("transformers.trainer", _extend_trainer)


def _extend_arguments() -> None:
    module: Any = sys.modules["transformers.training_args"]
    module.is_torch_bf16_gpu_available = xlite.is_bf16_supported
    setup = vars(module.TrainingArguments)["_setup_devices"]  # A cached property.
    setup.func = functools.partial(_find_device, setup.func)


def _find_device(original: Any, arguments: Any) -> torch.device:
    """Accelerate has found it, unless the user has asked for the CPU."""
    device, state = original(arguments), arguments.distributed_state
    if "ACCELERATE_TORCH_DEVICE" in os.environ or state is None or state.device.type != "xlite":
        return device
    state.device = torch.device("xlite", index_of(state.device))
    return state.device


def _extend_trainer() -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    replace(trainer, "_save_rng_state", _save_generator)
    replace(trainer, "_load_rng_state", _load_generator)


def _save_generator(original: Any, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    if xlite.is_initialized():
        torch.save(xlite.get_rng_state(_device(trainer)), _generator_file(trainer, output_dir))


def _load_generator(original: Any, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    if checkpoint is not None and (path := _generator_file(trainer, checkpoint)).is_file():
        xlite.set_rng_state(torch.load(path, weights_only=True), _device(trainer))


def _device(trainer: Any) -> torch.device | None:
    return trainer.args.device if trainer.args.device.type == "xlite" else None


def _generator_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"xlite_rng_state_{trainer.args.process_index}.pth")
