"""`torch.cond`, `while_loop` and `scan` as XLA's own, with no read on the host.

Each call records its functions once, and is then one op. If a function reads a value, draws, writes
its arguments or changes their shapes, PyTorch's own loop on the host serves instead.
"""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array, lax
from torch import Tensor
from torch._higher_order_ops.cond import cond_op
from torch._higher_order_ops.scan import scan_op
from torch._higher_order_ops.while_loop import while_loop_op

from torch_xlite.graph import functions, subgraph
from torch_xlite.graph.subgraph import Recording, Subgraph
from torch_xlite.graph.tape import NeedsValues, tapes
from torch_xlite.ir.calls import on_device, tensors
from torch_xlite.lowering import checks
from torch_xlite.lowering.checks import PASSED
from torch_xlite.runtime import interruptions
from torch_xlite.runtime.dtypes import Spec

Key = torch._C.DispatchKey


class Unsuited(Exception):
    """The call is for PyTorch's loop."""


def install() -> None:
    for op, lower in ((cond_op, _cond), (while_loop_op, _while_loop), (scan_op, _scan)):
        on_host = op.py_kernels[Key.CompositeExplicitAutograd]
        op.py_impl(Key.PrivateUse1)(functools.partial(_either, lower, on_host))


def _either(
    lower: Callable[..., Any], on_host: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    device, *others = {x.device for x in tensors(args)}  # One of them is ours, for it to be here.
    if not others and not any(kwargs.values()):
        # A flush before the op is recorded would free the constants that its functions have made.
        with contextlib.suppress(Unsuited, NeedsValues), tapes[device.index].lock:
            return tuple(interruptions.held(functools.partial(lower, device, *args)))
    return on_host(*args, **kwargs)


class _Part:
    """One of a call's functions, within a trace. It also gives an array of its verdicts."""

    def __init__(self, graph: Subgraph, shared: Sequence[Array], words: Sequence[Array]) -> None:
        def call(*arrays: Array) -> tuple[list[Array], Array]:
            results, found = graph([*arrays, *shared], jnp.array(words, np.int64))
            self.checks = [check for check, _ in found]
            return results, jnp.array([verdict for _, verdict in found], np.int64)

        self.call = jax.jit(call)

    def passed(self, *arrays: Any) -> Array:
        """Its verdicts if it is never called."""
        return jnp.full_like(jax.eval_shape(self.call, *arrays)[1], PASSED)

    def report(self, verdicts: Array) -> None:
        for check, verdict in zip(self.checks, verdicts, strict=True):
            checks.report(check, verdict)


@dataclasses.dataclass(frozen=True)
class _Function:
    description: str
    name: str = dataclasses.field(compare=False)
    outs: Sequence[Spec] = dataclasses.field(compare=False)
    dtypes: Sequence[torch.dtype] = dataclasses.field(compare=False)
    rule: Callable[..., Sequence[Array]] = dataclasses.field(compare=False)

    def __call__(self, arrays: Sequence[Array], words: Sequence[Array]) -> Sequence[Array]:
        return self.rule(arrays, words)


def _apply(
    rule: Callable[..., Sequence[Array]],
    device: torch.device,
    groups: Sequence[Sequence[Tensor]],
    recordings: Sequence[Recording],
    outs: Sequence[tuple[Spec, torch.dtype]],
) -> list[Tensor]:
    """The rule takes a part for each recording, and then a list of arrays for each group."""
    graphs, others = [r.subgraph() for r in recordings], [r.others for r in recordings]
    sizes, lengths = list(map(len, (*groups, *others))), [len(r.words) // 8 for r in recordings]
    count = len(groups)

    def call(arrays: Sequence[Array], words: Sequence[Array]) -> Sequence[Array]:
        split = _split(arrays, sizes)
        return rule(*map(_Part, graphs, split[count:], _split(words, lengths)), *split[:count])

    local = "" if all(s.portable for g in graphs for s in g.graph.signatures) else "local:"
    description = f"{local}{rule.__name__}{sizes}{[graph.digest() for graph in graphs]}"
    function = _Function(
        description, rule.__name__, [o[0] for o in outs], [o[1] for o in outs], call
    )
    flat = itertools.chain.from_iterable
    words = b"".join(recording.words for recording in recordings)
    return functions.apply(function, device, [*flat(groups)], [*flat(others)], words)


def _split(items: Sequence[Any], sizes: Sequence[int]) -> list[Sequence[Any]]:
    return [items[a:b] for a, b in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def _record(
    function: Callable[..., Any], given: Sequence[Any], shared: Sequence[Any] = ()
) -> Recording:
    """Its inputs stand for the tensors that are `given`. Those that are `shared` are its others."""

    def call(*inputs: Tensor) -> list[Tensor]:
        results = function(*inputs, *shared)
        results = list(results) if isinstance(results, list | tuple) else [results]
        if not all(torch.is_tensor(x) and on_device(x) for x in results):
            raise Unsuited
        return results

    if not all(map(torch.is_tensor, given)):
        raise Unsuited
    tape = tapes[tensors([given, shared])[0].device.index]
    recording = subgraph.record(tape, call, [x.new_empty(x.shape) for x in given])
    if recording.draws or recording.mutates:
        raise Unsuited
    return recording


def _outs(places: Sequence[Any]) -> list[tuple[Spec, torch.dtype]]:
    return [(place.layout.spec, place.layout.dtype) for place in places]


def _cond(device: torch.device, pred: Any, *rest: Any) -> list[Tensor]:
    *branches, operands = rest
    if not (torch.is_tensor(pred) and pred.numel() == 1):
        raise Unsuited
    true, false = (_record(lambda _, *x, f=branch: f(*x), [pred], operands) for branch in branches)
    if _outs(true.outputs) != _outs(false.outputs):
        raise Unsuited
    return _apply(cond, device, [[pred]], (true, false), _outs(true.outputs))


def cond(true: _Part, false: _Part, pred: Sequence[Array]) -> Sequence[Array]:
    def if_true() -> Any:
        results, verdicts = true.call(*pred)
        return results, verdicts, false.passed(*pred)

    def if_false() -> Any:
        results, verdicts = false.call(*pred)
        return results, true.passed(*pred), verdicts

    results, first, second = lax.cond(pred[0].reshape(()) != 0, if_true, if_false)
    true.report(first)
    false.report(second)
    return results


def _while_loop(
    device: torch.device, goes_on: Any, step: Any, carried: Any, shared: Any
) -> list[Tensor]:
    test, body = _record(goes_on, carried, shared), _record(step, carried, shared)
    is_flag = _outs(test.outputs) == [(Spec((), np.dtype(bool)), torch.bool)]
    if not is_flag or _outs(body.outputs) != _outs(body.inputs):
        raise Unsuited
    return _apply(while_loop, device, [carried], (test, body), _outs(body.outputs))


def while_loop(test: _Part, body: _Part, carried: Sequence[Array]) -> Sequence[Array]:
    def goes_on(state: Any) -> Array:
        _, ((flag,), tested), stepped = state
        return flag & (tested == PASSED).all() & (stepped == PASSED).all()

    def step(state: Any) -> Any:
        after, verdicts = body.call(*state[0])
        return after, test.call(*after), verdicts

    first = list(carried), test.call(*carried), body.passed(*carried)
    last, (_, tested), stepped = lax.while_loop(goes_on, step, first)
    body.report(stepped)
    test.report(tested)
    return last


def _scan(
    device: torch.device, combine: Any, first: Any, sequences: Any, shared: Any
) -> list[Tensor]:
    if not sequences or len({len(x) for x in sequences}) > 1 or not len(sequences[0]):
        raise Unsuited
    body = _record(combine, [*first, *(x[0] for x in sequences)], shared)
    carried, each = _outs(body.outputs[: len(first)]), _outs(body.outputs[len(first) :])
    if carried != _outs(body.inputs[: len(first)]):
        raise Unsuited
    stacked = [(Spec((len(sequences[0]), *spec.shape), spec.dtype), dtype) for spec, dtype in each]
    return _apply(scan, device, [first, sequences], [body], carried + stacked)


def scan(body: _Part, first: Sequence[Array], sequences: Sequence[Array]) -> Sequence[Array]:
    def step(carried: list[Array], now: Sequence[Array]) -> Any:
        results, verdicts = body.call(*carried, *now)
        return results[: len(first)], (results[len(first) :], verdicts)

    last, (stacked, verdicts) = lax.scan(step, list(first), sequences)
    body.report(verdicts[(verdicts != PASSED).any(1).argmax()])
    return [*last, *stacked]
