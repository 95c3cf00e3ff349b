"""The optimizers' fused steps, and GradScaler's ops. Their hyperparameters are run-time values."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.lowering.elementwise import scaled
from torch_xlite.lowering.promotion import convert, widen
from torch_xlite.lowering.registry import Raw, lowers
from torch_xlite.lowering.rules.arithmetic import lerp

aten = torch.ops.aten

Arrays = Sequence[Raw]


def _check_lists(op: Any, *lists: Any, **options: Any) -> None:
    """PyTorch's kernels trust the lists to match, and would run off their ends."""
    unused = {
        "max_exp_avg_sqs": not options.get("amsgrad"),
        "momentum_buffer_list": not options.get("momentum"),
    }
    for declared, tensors in zip(op._schema.arguments, lists):
        if unused.get(declared.name):
            continue
        if declared.name == "state_steps":
            fits = [step.numel() == 1 for step in tensors]
        else:
            fits = [a.shape == b.shape and a.is_floating_point() for a, b in zip(tensors, lists[0])]
        if len(tensors) != len(lists[0]) or not all(fits):
            raise RuntimeError(
                f"{op} needs floating point tensors in `{declared.name}` that match the parameters"
            )


def _step_each(
    update: Callable[..., Sequence[Array]],
    params: Arrays,
    grads: Arrays,
    states: Sequence[Arrays],
    steps: Arrays,
    maximize: bool,
    grad_scale: Array | None,
    found_inf: Array | None,
) -> list[Any]:
    """The new parameters, gradients and states.

    `update` takes a step count, a parameter, its gradient and its states, and gives the new
    parameter and states. It gets no states from the lists that are empty.
    """
    rows = []
    for step, *old in itertools.zip_longest(steps, params, grads, *filter(len, states)):
        param, grad, *state = map(widen, old)
        if grad_scale is not None:
            grad = grad / convert(grad_scale.reshape(()), grad.dtype)
        step = None if step is None else convert(step.reshape(()), np.float64)
        param, *state = update(step, param, -grad if maximize else grad, *state)
        new = [convert(x, was.dtype) for x, was in zip([param, grad, *state], old)]
        if found_inf is not None:
            new = [jnp.where(found_inf.reshape(()) == 1, was, x) for x, was in zip(new, old)]
        rows.append(new)
    columns = zip(*rows)
    return [next(columns) if len(given) else None for given in (params, grads, *states)]


def _decayed(grad: Array, param: Array, weight_decay: Any) -> Array:
    return grad + scaled(param, weight_decay) if isinstance(weight_decay, Array) else grad


def _fused(op: Any, *pinned: str) -> Callable[..., Any]:
    zero = dict.fromkeys(("weight_decay", *pinned), (0,))
    return lowers(op.default, op.tensor_lr, infer=_check_lists, pinned=zero, by_element=True)


def _adam(decoupled: bool) -> Callable[..., list[Any]]:
    def adam(
        params: Arrays,
        grads: Arrays,
        means: Arrays,
        squares: Arrays,
        peaks: Arrays,
        steps: Arrays,
        *,
        lr: Raw,
        beta1: Raw,
        beta2: Raw,
        weight_decay: Raw,
        eps: Raw,
        amsgrad: bool,
        maximize: bool,
        grad_scale: Raw | None,
        found_inf: Raw | None,
    ) -> list[Any]:
        lr = lr.reshape(())

        def update(
            step: Array, param: Array, grad: Array, mean: Array, square: Array, *peak: Array
        ) -> Sequence[Array]:
            cast = functools.partial(convert, dtype=param.dtype)
            if decoupled:
                param = scaled(param, 1 - lr * weight_decay)
            else:
                grad = _decayed(grad, param, weight_decay)
            mean = lerp(mean, grad, cast(1 - beta1))
            square = scaled(square, beta2) + scaled(grad, 1 - beta2) * grad
            peak = tuple(jnp.maximum(each, square) for each in peak)
            spread = jnp.sqrt(peak[0] if peak else square) / cast(jnp.sqrt(1 - beta2**step))
            change = scaled(mean, lr / (1 - beta1**step)) / (spread + cast(eps))
            return param - change, mean, square, *peak

        states = means, squares, peaks if amsgrad else ()
        return _step_each(update, params, grads, states, steps, maximize, grad_scale, found_inf)

    return adam


_fused(aten._fused_adam_)(_adam(decoupled=False))
_fused(aten._fused_adamw_)(_adam(decoupled=True))


@_fused(aten._fused_sgd_, "momentum")
def sgd(
    params: Arrays,
    grads: Arrays,
    velocities: Arrays,
    *,
    weight_decay: Raw,
    momentum: Raw,
    lr: Raw,
    dampening: Raw,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Raw | None,
    found_inf: Raw | None,
) -> list[Any]:
    def update(_: None, param: Array, grad: Array, *velocity: Array) -> Sequence[Array]:
        grad = _decayed(grad, param, weight_decay)
        if velocity:
            later = scaled(velocity[0], momentum) + scaled(grad, 1 - dampening)
            velocity = (grad if is_first_step else later,)
            grad = grad + scaled(velocity[0], momentum) if nesterov else velocity[0]
        return param - scaled(grad, lr.reshape(())), *velocity

    states = [velocities if isinstance(momentum, Array) else ()]
    return _step_each(update, params, grads, states, (), maximize, grad_scale, found_inf)


@_fused(aten._fused_adagrad_)
def adagrad(
    params: Arrays,
    grads: Arrays,
    sums: Arrays,
    steps: Arrays,
    *,
    lr: Raw,
    lr_decay: Raw,
    weight_decay: Raw,
    eps: Raw,
    maximize: bool,
    grad_scale: Raw | None,
    found_inf: Raw | None,
    outs: Sequence[Any],
) -> list[Any]:
    def update(step: Array, param: Array, grad: Array, total: Array) -> Sequence[Array]:
        grad = _decayed(grad, param, weight_decay)
        total = total + grad * grad
        rate = lr.reshape(()) / (1 + (step - 1) * lr_decay)
        return param - scaled(grad, rate) / (jnp.sqrt(total) + convert(eps, total.dtype)), total

    new = _step_each(update, params, grads, [sums], steps, maximize, grad_scale, found_inf)
    return [*new, None][: len(outs)]  # One overload claims to write the steps.


def _check_unscale(op: Any, grads: Any, *scalars: Any) -> None:
    op([grad.new_zeros(1) for grad in grads], *scalars)


@lowers(aten._amp_foreach_non_finite_check_and_unscale_, infer=_check_unscale)
def unscale(grads: Arrays, found_inf: Raw, inverse: Raw) -> tuple[list[Array], Array]:
    for grad in grads:
        found_inf = jnp.where(jnp.isfinite(grad).all(), found_inf, 1)
    return [scaled(widen(grad), inverse.reshape(())) for grad in grads], found_inf


@lowers(aten._amp_update_scale_)
def update_scale(
    scale: Raw, streak: Raw, found_inf: Raw, growth: Raw, backoff: Raw, interval: Raw
) -> tuple[Array, Array]:
    overflowed, due = found_inf.reshape(()) != 0, streak.reshape(()) + 1 == interval
    grown = convert(scale * growth, scale.dtype)
    kept = jnp.where(due & jnp.isfinite(grown), grown, scale)
    return jnp.where(overflowed, scale * backoff, kept), jnp.where(overflowed | due, 0, streak + 1)
