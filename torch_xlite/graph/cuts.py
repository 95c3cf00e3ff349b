"""Flushes at the turns of a training loop, so that it needs no step marker.

A step becomes two programs, the backward pass with the forward pass before it, and the update.
The first is then the same in every step, though the first update creates the optimizer's state.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch.optim import optimizer

from torch_xlite import _C
from torch_xlite.graph.tape import tapes
from torch_xlite.ir.calls import on_device
from torch_xlite.runtime.process import process


def backward_started() -> None:
    """Cut where this pass ends, or accumulated batches would all be in memory at once."""
    engine = torch.autograd.Variable._execution_engine
    engine.queue_callback(lambda: tapes.flush("the backward pass ends", joined=True))


def recomputation_started() -> None:
    """Cut before a checkpoint is recomputed, or XLA would keep the first result instead."""
    tapes.flush("a checkpoint is recomputed", joined=True)


def watch_optimizers() -> None:
    optimizer.register_optimizer_step_pre_hook(_before_step)
    optimizer.register_optimizer_step_post_hook(_after_step)


def _before_step(
    stepping: optimizer.Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if _is_bystander() or not tapes:
        return None
    closure = args[1] if len(args) > 1 else kwargs.get("closure")
    if not callable(closure):
        _check_gradients(stepping)
        return None

    def checked(*args: Any, **kwargs: Any) -> Any:
        loss = closure(*args, **kwargs)
        _check_gradients(stepping)
        return loss

    if len(args) > 1:
        return (args[0], checked, *args[2:]), kwargs
    return args, kwargs | {"closure": checked}


def _check_gradients(stepping: optimizer.Optimizer) -> None:
    """If the gradients have failed, raise before an update makes the weights depend on them."""

    def slots() -> Iterator[int]:
        for group in stepping.param_groups:
            for gradient in (parameter.grad for parameter in group["params"]):
                plain = type(gradient) is torch.Tensor and gradient.layout == torch.strided
                if plain and on_device(gradient):
                    yield _C.slot(gradient)

    for tape in list(tapes.values()):
        tape.check(slots)


def _after_step(*_: Any) -> None:
    if not _is_bystander():
        tapes.flush("the optimizer step ends")


def _is_bystander() -> bool:
    """Whether this step cannot be running on xlite, whatever is pending there."""
    return torch.compiler.is_compiling() or process.in_bad_fork
