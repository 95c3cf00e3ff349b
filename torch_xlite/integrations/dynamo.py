"""torch.compile. A captured graph runs its ops onto the tape, where XLA fuses them like any."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import CodeType, FunctionType
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from torch_xlite import _compat
from torch_xlite.integrations.imports import after_import
from torch_xlite.ir.calls import on_device, tensors


def install() -> None:
    after_import("torch._dynamo", _register)  # That import takes seconds.


def compile_graph(graph: torch.fx.GraphModule, inputs: Sequence[Any], **options: Any) -> Any:
    """The backend "xlite". What it saves over a plain call is the model's own Python."""
    for module in graph.modules():
        if isinstance(module, torch.fx.GraphModule):
            _restore_checkpoints(module)
    return graph.forward


def _restore_checkpoints(module: torch.fx.GraphModule) -> None:
    """Dynamo's stand-in leaves replaying random draws to Inductor, so dropout would go wrong."""
    stand_in = torch.ops.higher_order.tag_activation_checkpoint
    for node in module.graph.find_nodes(op="call_function", target=stand_in):
        node.target = _checkpoint
        module.recompile()


def _checkpoint(body: torch.fx.GraphModule, *args: Any, **options: Any) -> Any:
    options["use_reentrant"] = False
    if "_checkpoint_context_fn" in body.meta:
        options["context_fn"] = body.meta["_checkpoint_context_fn"]
    return checkpoint(body, *args, **options)


def _register() -> None:
    torch._dynamo.register_backend(compile_graph, "xlite")
    _divert_inductor()
    importlib.import_module("torch_xlite.graph.control_flow").install()  # Its ops need Dynamo.
    # The first makes a user's call into the package a graph break. The second covers the calls
    # from C++, which Dynamo would otherwise take for frames of the user's program.
    torch._dynamo.trace_rules.add("torch_xlite")
    for name, module in list(sys.modules.items()):
        if name.startswith("torch_xlite."):
            for code in _code_in(module, name):
                _compat.hide_from_dynamo(code)


def _divert_inductor() -> None:
    """Give us the graphs with xlite tensors, for which Inductor cannot write kernels."""
    wrapper: Any = torch._TorchCompileInductorWrapper  # For `torch.compile`.
    wrapper.__call__ = _diverted(wrapper.__call__)
    importlib.import_module("torch._dynamo.backends.inductor")
    by_name = torch._dynamo.backends.registry._COMPILER_FNS  # For `torch._dynamo.optimize`.
    by_name["inductor"] = _diverted(by_name["inductor"])


def _diverted(inductor: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(inductor)
    def choose(*args: Any, **options: Any) -> Any:
        graph, inputs = args[-2:]
        examples = [node.meta.get("example_value") for node in graph.graph.nodes]
        if any(map(on_device, tensors(pytree.tree_leaves([inputs, examples])))):
            return compile_graph(graph, inputs)
        return inductor(*args, **options)

    return choose


def _code_in(item: Any, module: str) -> Iterator[CodeType]:
    """The code of each function that the module defines in the item, nested ones included."""
    if isinstance(item, CodeType):
        yield item
        parts = [constant for constant in item.co_consts if isinstance(constant, CodeType)]
    elif isinstance(item, FunctionType | staticmethod | functools._lru_cache_wrapper):
        function = inspect.unwrap(item)
        parts = [function.__code__] if function.__module__ == module else []
    elif item is sys.modules[module] or (isinstance(item, type) and item.__module__ == module):
        parts = list(vars(item).values())
    else:
        parts = []
    for part in parts:
        yield from _code_in(part, module)
