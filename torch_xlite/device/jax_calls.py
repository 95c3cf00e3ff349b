"""`call_jax`: a JAX function as one op on the tape."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array

from torch_xlite.device.devices import current_device
from torch_xlite.device.exchange import require_on_device, torch_dtype
from torch_xlite.graph import functions
from torch_xlite.runtime.dtypes import Spec, array_dtype

_serials = itertools.count()


def call_jax(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call a JAX function on xlite tensors, as one op that fuses and differentiates.

    Arguments and results may be nested in lists, tuples and dicts. Each argument that is no tensor
    is a constant of the program, and must be hashable. As with `jax.jit`, the function is traced
    once for each set of shapes, dtypes and constants, and a new function object compiles again.
    """
    leaves, structure = jax.tree.flatten((args, kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    described = tuple(
        _spec(leaf) if isinstance(leaf, torch.Tensor) else _Constant(leaf, repr(leaf))
        for leaf in leaves
    )
    traced, results = _trace_call(function, structure, described, jax.enable_x64.value)
    return jax.tree.unflatten(results, _Apply.apply(traced, *tensors))


@dataclasses.dataclass(frozen=True)
class _Constant:
    value: Any
    text: str
    """Tells apart values that are equal, such as 1, 1.0 and True."""

    def __post_init__(self) -> None:
        if not isinstance(self.value, Hashable):
            kind = type(self.value).__name__
            raise TypeError(f"call_jax takes tensors and hashable constants, but got {kind}")


class _Traced:
    """A function from arrays to a list of arrays, frozen as it was when it was traced."""

    def __init__(
        self, name: str, function: Callable[..., Sequence[Array]], specs: Sequence[Spec], x64: bool
    ) -> None:
        self.name, self.specs = name, specs
        # Nothing would identify the function on the disk.
        self.description = f"local:call_jax({name})#{next(_serials)}"
        # The user's setting decides what `jnp.ones(3)` is, unless it would narrow an argument.
        self.x64 = x64 or any(spec.dtype.name in _WIDE for spec in specs)
        with jax.enable_x64(self.x64):
            jaxpr = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(*spec) for spec in specs))
        if jaxpr.effects:
            raise ValueError(f"call_jax takes a pure function, but {name} has side effects")
        self.function = jax.extend.core.jaxpr_as_fun(jaxpr)
        self.outs = [Spec(out.shape, out.dtype) for out in jaxpr.out_avals]
        self.dtypes = [torch_dtype(out.dtype) for out in self.outs]

    def __call__(self, arrays: Sequence[Array], words: Sequence[Array]) -> Sequence[Array]:
        return self.function(*arrays)

    @functools.cached_property
    def vjp(self) -> "_Traced":
        """From the inputs and the gradients of the inexact results, those of the inexact inputs."""

        def pull_back(*arrays: Array) -> Sequence[Array]:
            inputs, grads = arrays[: len(self.specs)], arrays[len(self.specs) :]
            pull = jax.vjp(self._restricted(inputs), _inexact(inputs))[1]
            # The two libraries' complex gradients are each other's conjugates.
            return [jnp.conj(grad) for grad in pull([jnp.conj(grad) for grad in grads])[0]]

        return _Traced(
            f"vjp({self.name})", pull_back, [*self.specs, *_inexact(self.outs)], self.x64
        )

    @functools.cached_property
    def jvp(self) -> "_Traced":
        """From the inputs and the tangents of the inexact ones, those of the inexact results."""

        def push(*arrays: Array) -> Sequence[Array]:
            inputs, tangents = arrays[: len(self.specs)], list(arrays[len(self.specs) :])
            return jax.jvp(self._restricted(inputs), [_inexact(inputs)], [tangents])[1]

        return _Traced(f"jvp({self.name})", push, [*self.specs, *_inexact(self.specs)], self.x64)

    def _restricted(self, inputs: Sequence[Array]) -> Callable[[list[Array]], list[Array]]:
        """The function from the inexact inputs to the inexact results."""
        return lambda varied: _inexact(self.function(*_spread(varied, self.specs, inputs)))


_WIDE = ("float64", "complex128", "int64", "uint64")


def _is_inexact(value: Any) -> bool:
    return jnp.issubdtype(value.dtype, np.inexact)


def _inexact(values: Sequence[Any], specs: Sequence[Spec] | None = None) -> list[Any]:
    return [value for value, spec in zip(values, specs or values) if _is_inexact(spec)]


def _spread(values: Sequence[Any], specs: Sequence[Spec], others: Any = None) -> tuple[Any, ...]:
    """Undo `_inexact`, filling the gaps from `others` or with None."""
    remaining, others = iter(values), others or [None] * len(specs)
    return tuple(next(remaining) if _is_inexact(s) else other for s, other in zip(specs, others))


def _spec(tensor: torch.Tensor) -> Spec:
    return Spec(tuple(tensor.shape), array_dtype(tensor.dtype))


@functools.lru_cache(maxsize=256)
def _trace_call(
    function: Callable[..., Any], structure: Any, leaves: tuple[Spec | _Constant, ...], x64: bool
) -> tuple[_Traced, Any]:
    structures = []

    def flat(*arrays: Array) -> list[Array]:
        remaining = iter(arrays)
        values = [leaf.value if isinstance(leaf, _Constant) else next(remaining) for leaf in leaves]
        args, kwargs = jax.tree.unflatten(structure, values)
        results, result_structure = jax.tree.flatten(function(*args, **kwargs))
        structures.append(result_structure)
        return results

    name = getattr(function, "__name__", type(function).__name__)
    specs = [leaf for leaf in leaves if isinstance(leaf, Spec)]
    return _Traced(name, flat, specs, x64), structures[0]


@functools.lru_cache(maxsize=256)
def _trace_batch(traced: _Traced, dims: tuple[int | None, ...], specs: tuple[Spec, ...]) -> _Traced:
    return _Traced(f"vmap({traced.name})", jax.vmap(traced.function, dims), specs, traced.x64)


class _Apply(torch.autograd.Function):
    @staticmethod
    def forward(traced: _Traced, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        for tensor in tensors:
            require_on_device(tensor, "call_jax")
        devices = {tensor.device for tensor in tensors} or {torch.device("xlite", current_device())}
        if len(devices) > 1:
            raise RuntimeError(f"call_jax got tensors on {' and '.join(sorted(map(str, devices)))}")
        return tuple(functions.apply(traced, devices.pop(), tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.traced = inputs[0]
        ctx.save_for_backward(*inputs[1:])
        ctx.save_for_forward(*inputs[1:])

    @staticmethod
    def backward(ctx: Any, *grads: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        traced = ctx.traced
        found = _Apply.apply(traced.vjp, *ctx.saved_tensors, *_inexact(grads, traced.outs))
        return None, *_spread(found, traced.specs)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        traced = ctx.traced
        found = _Apply.apply(traced.jvp, *ctx.saved_tensors, *_inexact(tangents, traced.specs))
        return _spread(found, traced.outs)

    @staticmethod
    def vmap(_: Any, dims: tuple[int | None, ...], traced: _Traced, *tensors: torch.Tensor) -> Any:
        batched = _trace_batch(traced, dims[1:], tuple(map(_spec, tensors)))
        return _Apply.apply(batched, *tensors), 0


# `apply` asks for this at every call, and working it out took a quarter of a call's time.
vars(_Apply.forward)["__signature__"] = inspect.signature(_Apply.forward)
