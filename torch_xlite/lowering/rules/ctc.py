"""Connectionist temporal classification. Lengths are run-time values, so they cause no compile.

A path moves through the *states* of a sequence, which are its labels with a blank on either side
of each. Alpha and beta are the log probabilities of the paths up to a state, and on from it.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax

from torch_xlite.lowering.checks import Bounds
from torch_xlite.lowering.registry import Keyed, Raw, decomposes, lowers
from torch_xlite.runtime.dtypes import Spec

aten = torch.ops.aten

# Room for the longest target is rounded up to a multiple of this, so that few shapes occur.
_ROUNDING = 32


def _infer(op: Any, log_probs: Any, targets: Any, steps: Any, lengths: Any, *rest: Any) -> Any:
    # One step of each sequence makes all the checks.
    first = [min(count, 1) if count <= len(log_probs) else count for count in steps]
    loss, alpha = op(log_probs, targets, first, lengths, *rest)
    return loss, alpha.new_empty(*alpha.shape[:2], _state_count(targets, lengths), device="meta")


def _on_host(log_probs: Any, targets: Any, steps: Any, lengths: Any, *rest: Any) -> Any:
    rows = targets if targets.ndim == 2 else targets[: sum(lengths)].split(lengths)
    used = torch.cat([row[:length] for row, length in zip(rows, lengths)])
    _class_bounds(log_probs).check(used.numpy())
    loss, alpha = aten._ctc_loss(log_probs, targets, steps, lengths, *rest)
    return loss, aten.constant_pad_nd(alpha, [0, _state_count(targets, lengths) - alpha.shape[2]])


def _class_bounds(log_probs: Any) -> Bounds:
    return Bounds(None, 0, log_probs.shape[2], "Target {} is out of bounds.", RuntimeError)


def _state_count(targets: Any, lengths: Sequence[int]) -> int:
    longest = -(-max(lengths) // _ROUNDING) * _ROUNDING
    return 2 * min(longest, targets.shape[-1]) + 1


def _states(targets: Array, lengths: Array, blank: int, count: int) -> Array:
    """The class of each sequence's states. Those past its end are blanks."""
    states = jnp.arange(count)
    if targets.size == 0:
        return jnp.full((len(lengths), count), blank)
    starts = jnp.cumsum(lengths) - lengths
    starts = starts if targets.ndim == 1 else jnp.arange(len(lengths)) * targets.shape[1]
    labels = jnp.take(targets.ravel(), starts[:, None] + states // 2, mode="clip")
    return jnp.where((states % 2 == 1) & (states < 2 * lengths[:, None]), labels, blank)


def _emissions(log_probs: Array, classes: Array) -> Array:
    return jnp.take_along_axis(log_probs, classes[None], 2, mode="clip")


def _advance(paths: Array, classes: Array, direction: int) -> Array:
    """Let each path stay, move to the next state, or skip a blank between different labels."""

    def moved(x: Array, distance: int, fill: Any) -> Array:
        shift = distance * direction
        return lax.pad(x, np.array(fill, x.dtype), [(0, 0, 0), (shift, -shift, 0)])

    skipping = jnp.where(moved(classes, 2, 0) != classes, moved(paths, 2, -np.inf), -np.inf)
    ways = paths, moved(paths, 1, -np.inf), skipping
    top = jnp.maximum(jnp.maximum(ways[0], ways[1]), ways[2])
    top = jnp.where(top == -np.inf, 0, top)
    return jnp.log(sum(jnp.exp(way - top) for way in ways)) + top


def _is_last(lengths: Array, count: int) -> Array:
    """The states in which a path may end: the last label, and the blank after it."""
    return (jnp.arange(count) + 1) // 2 == lengths[:, None]


@lowers(aten._ctc_loss, infer=_infer, host=_on_host)
def ctc_loss(
    log_probs: Array,
    targets: Raw,
    steps: Sequence[Keyed],
    lengths: Sequence[Keyed],
    blank: int,
    zero_infinity: bool,
    *,
    outs: tuple[Spec, Spec],
) -> tuple[Array, Array]:
    ends, sizes, count = jnp.stack(steps)[:, None], jnp.stack(lengths), outs[1].shape[2]
    classes = _states(targets, sizes, blank, count)
    _class_bounds(log_probs).require(classes)

    def step(alpha: Array, now: Any) -> tuple[Array, Array]:
        time, emitted = now
        alpha = jnp.where(time < ends, _advance(alpha, classes, 1) + emitted, alpha)
        return alpha, alpha

    start = jnp.full(classes.shape, -np.inf, log_probs.dtype).at[:, 0].set(0)
    times = jnp.arange(len(log_probs))
    last, alpha = lax.scan(step, start, (times, _emissions(log_probs, classes)))
    loss = -jax.nn.logsumexp(jnp.where(_is_last(sizes, count), last, -np.inf), 1)
    return loss, alpha.transpose(1, 0, 2)


@lowers(aten._ctc_loss_backward, infer=lambda _, grad, x, *rest: x.new_empty(x.shape))
def ctc_loss_backward(
    grad: Array,
    log_probs: Array,
    targets: Raw,
    steps: Sequence[Raw],
    lengths: Sequence[Raw],
    loss: Array,
    alpha: Array,
    blank: int,
    zero_infinity: bool,
) -> Array:
    ends, sizes, count = jnp.stack(steps)[:, None], jnp.stack(lengths), alpha.shape[2]
    classes = _states(targets, sizes, blank, count)
    end = jnp.where(_is_last(sizes, count), 0, -np.inf).astype(log_probs.dtype)

    def step(after: Array, now: Any) -> tuple[Array, Array]:
        time, emitted = now
        beta = jnp.where(time + 1 < ends, _advance(after, classes, -1), end)
        return beta + emitted, beta

    times = jnp.arange(len(log_probs))
    _, beta = lax.scan(step, end, (times, _emissions(log_probs, classes)), reverse=True)
    visits = jnp.exp(alpha.transpose(1, 0, 2) + beta + loss[:, None])
    visits = jnp.where(beta == -np.inf, 0, visits)  # The CPU's kernel leaves alpha unset there.
    rows = jnp.arange(len(classes))[:, None]
    expected = jnp.zeros_like(log_probs).at[:, rows, classes].add(visits)
    # PyTorch gives the gradient before log_softmax, and NaN for whatever is impossible.
    infinite = (loss == np.inf)[:, None]
    result = (jnp.exp(log_probs) - expected) * grad[:, None]
    result = jnp.where(infinite | (log_probs == -np.inf), np.nan, result)
    return jnp.where((times[:, None, None] >= ends) | (infinite & zero_infinity), 0, result)


def _with_listed_lengths(op: Any, first: int) -> None:
    @decomposes(op.Tensor, reads_values=True, infer=lambda *_: (None, None))
    def listed(*arguments: Any) -> Any:
        lengths = [tensor.flatten().tolist() for tensor in arguments[first : first + 2]]
        return op.default(*arguments[:first], *lengths, *arguments[first + 2 :])


_with_listed_lengths(aten._ctc_loss, 2)
_with_listed_lengths(aten._ctc_loss_backward, 3)
