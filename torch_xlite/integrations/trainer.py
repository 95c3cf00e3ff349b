"""Transformers' Trainer, which has a fixed list of devices and no hook for another.

It would send its batches to the CPU while Accelerate moves the model to xlite, and would leave
xlite's generator out of its checkpoints.
"""

import functools
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from torch_xlite import device as xlite
from torch_xlite.integrations.imports import after_import
from torch_xlite.ir.calls import on_device


def install() -> None:
    after_import("transformers.trainer", _extend)


def _extend() -> None:
    trainer = sys.modules["transformers.trainer"].Trainer
    _precede(trainer, "create_accelerator_and_postprocess", _follow_model)
    _precede(trainer, "_save_rng_state", _save_generator)
    _precede(trainer, "_load_rng_state", _load_generator)


def _precede(owner: type, name: str, action: Callable[..., None]) -> None:
    method = getattr(owner, name)

    @functools.wraps(method)
    def both(*args: Any, **kwargs: Any) -> Any:
        action(*args, **kwargs)
        return method(*args, **kwargs)

    setattr(owner, name, both)


def _follow_model(trainer: Any) -> None:
    """If Trainer found no device, take the model's, and make Accelerate agree."""
    arguments, model = trainer.args, getattr(trainer, "model", None)
    if arguments.device.type != "cpu":
        return
    devices = [x.device for x in (() if model is None else model.parameters()) if on_device(x)]
    if devices and not arguments.use_cpu:
        arguments._setup_devices = devices[0]  # The cached value of `arguments.device`.
    if devices or arguments.distributed_state.device.type == "xlite":
        arguments.distributed_state.device = arguments.device


def _save_generator(trainer: Any, output_dir: str) -> None:
    if xlite.is_initialized():
        path = _generator_file(trainer, output_dir)
        path.parent.mkdir(parents=True, exist_ok=True)
        torch.save(xlite.get_rng_state(_device(trainer)), path)


def _load_generator(trainer: Any, checkpoint: str | None) -> None:
    if checkpoint is not None and (path := _generator_file(trainer, checkpoint)).is_file():
        xlite.set_rng_state(torch.load(path, weights_only=True), _device(trainer))


def _device(trainer: Any) -> torch.device | None:
    return trainer.args.device if trainer.args.device.type == "xlite" else None


def _generator_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"xlite_rng_state_{trainer.args.process_index}.pth")
