"""`export`: a function of tensors as StableHLO, which JAX runs without PyTorch."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.utils import _pytree as pytree

from torch_xlite import _compat, backends
from torch_xlite.device.devices import current_device
from torch_xlite.graph import subgraph
from torch_xlite.graph.tape import NeedsValues, Tape, tapes
from torch_xlite.ir.calls import on_device
from torch_xlite.ir.layout import read_host
from torch_xlite.runtime.dtypes import array_dtype


def export(
    function: Callable[..., Any],
    /,
    *args: Any,
    platforms: Sequence[str] | None = None,
    **kwargs: Any,
) -> jax.export.Exported:
    """A function or a module as a JAX program, for arguments of these shapes and dtypes.

    The function is called once. Its program takes the arguments that hold tensors, and keeps the
    others, and the tensors that the function finds elsewhere, as constants. `platforms` are JAX's,
    such as `["cuda", "tpu"]`; the default is the one that JAX has here.
    """
    taken = [x for x in args if _has_tensor(x)], {k: x for k, x in kwargs.items() if _has_tensor(x)}
    given = jax.tree.leaves(taken := _plain(taken, "arguments"))
    index = next((x.device.index for x in given if on_device(x)), current_device())
    device, results = torch.device("xlite", index), []
    if isinstance(function, torch.nn.Module):
        function = _on(device, function)

    def flat(*inputs: torch.Tensor) -> list[torch.Tensor]:
        swapped = dict(zip(map(id, given), inputs))
        call = pytree.tree_map_only(torch.Tensor, lambda x: swapped[id(x)], (args, kwargs))
        results.append(_plain(function(*call[0], **call[1]), "results"))
        return [x.to(device) for x in jax.tree.leaves(results)]

    if len(set(map(id, given))) < len(given):
        raise ValueError(
            "export needs a tensor of its own for each argument: clone the repeated one"
        )
    copies = [
        x.detach().to(device, memory_format=torch.contiguous_format, copy=True) for x in given
    ]
    with torch.no_grad(), _compat.exporting():
        graph = _capture(tapes[index], flat, copies)
    positional, named, returned = jax.tree.map(_spec, (*taken, results[0]))

    def program(*args: Any, **kwargs: Any) -> Any:
        pairs = zip(jax.tree.leaves((args, kwargs)), given)
        arrays = graph([array.astype(array_dtype(x.dtype)) for array, x in pairs])
        tree = jax.tree.unflatten(jax.tree.structure(returned), arrays)
        return jax.tree.map(lambda array, spec: array.astype(spec.dtype), tree, returned)

    return backends.export(program, platforms, positional, named)


def _capture(
    tape: Tape, function: Callable[..., Any], inputs: list[torch.Tensor]
) -> Callable[[list[jax.Array]], list[jax.Array]]:
    """A call as a function of arrays. Its ops also run, as the caller may keep their results."""
    errors = []

    def attempt(*inputs: torch.Tensor) -> list[torch.Tensor]:
        try:
            return function(*inputs)
        except Exception as error:
            errors.append(error)
            return []

    tape.synchronize()
    with tape.lock:
        recording = subgraph.record(tape, attempt, inputs)
        found = [(tape.read(slot), where) for slot, where, _ in recording.others]
        constants = [
            np.zeros(*where.spec) if value is None else read_host(value, where, 0).copy()
            for value, where in found
        ]
        tape.resume(recording.capture)
    if errors and isinstance(errors[0], NeedsValues):
        raise RuntimeError(
            "export cannot take a function that reads a tensor's value on the host, as `item()`, "
            "`if tensor:`, `cpu()` and ops whose shapes depend on data do. Use `torch.where` or "
            "`torch.cond`."
        ) from errors[0]
    if errors:
        raise errors[0]
    if recording.draws:
        raise RuntimeError(
            "export cannot take a function that draws random numbers, since every call would draw "
            "the same. Put the module in `eval()` mode, or pass the noise as an argument."
        )
    graph, words = recording.subgraph(), np.frombuffer(recording.words, np.int64)
    return lambda arrays: graph([*arrays, *map(jnp.asarray, constants)], words)[0]


def _on(device: torch.device, module: torch.nn.Module) -> Callable[..., Any]:
    """The module as if it were on the device. It stays where it is."""
    state = dict(module.named_parameters()) | dict(module.named_buffers())
    moved = {name: x.detach().to(device) for name, x in state.items() if x.device != device}
    return lambda *args, **kwargs: torch.func.functional_call(module, moved, args, kwargs)


def _has_tensor(tree: Any) -> bool:
    return any(map(torch.is_tensor, pytree.tree_leaves(tree)))


def _plain(tree: Any, what: str) -> Any:
    """In the containers that JAX can store."""
    if isinstance(tree, Mapping):
        return {key: _plain(value, what) for key, value in tree.items()}
    if isinstance(tree, list | tuple):
        return (list if isinstance(tree, list) else tuple)(_plain(each, what) for each in tree)
    if tree is None or isinstance(tree, torch.Tensor):
        return tree
    raise TypeError(
        f"export takes {what} of tensors, tuples, lists and dicts, but got a {type(tree).__name__}"
    )


def _spec(x: torch.Tensor) -> jax.ShapeDtypeStruct:
    """Integers have the width that the user's JAX gives them."""
    dtype = array_dtype(x.dtype)
    narrow = jax.dtypes.canonicalize_dtype(dtype) if dtype.kind in "iu" else dtype
    return jax.ShapeDtypeStruct(x.shape, narrow)
