"""FlexAttention, as PyTorch's own math on one block of queries at a time, and so in linear memory.

PyTorch refuses a device that is not on its list. It would also make masks on the accelerator, which
breaks a program for the CPU. So they stay there unless a device is named.
"""

import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from torch_xlite.integrations.imports import after_import
from torch_xlite.lowering.rules import attention

_MODULE = "torch.nn.attention.flex_attention"
_OPS = "torch._higher_order_ops.flex_attention"

Key: Any = torch._C.DispatchKey


def install() -> None:
    after_import(_MODULE, _accept_xlite)
    after_import(_OPS, _register)


def _accept_xlite() -> None:
    module: Any = sys.modules[_MODULE]
    # Dynamo must be able to trace the check, which it would not do with a function of ours.
    code = module._validate_device.__code__
    constants = (x | {"xlite"} if isinstance(x, frozenset) else x for x in code.co_consts)
    module._validate_device.__code__ = code.replace(co_consts=tuple(constants))
    # Changing the functions themselves also reaches those who have imported them already.
    for function in (module.create_mask, module.create_block_mask):
        code, defaults = function.__code__, function.__defaults__
        names = code.co_varnames[code.co_argcount - len(defaults) : code.co_argcount]
        function.__defaults__ = tuple(
            "cpu" if name == "device" and value is None else value
            for name, value in zip(names, defaults)
        )


def _register() -> None:
    ops = sys.modules[_OPS]
    ops.flex_attention.py_impl(Key.PrivateUse1)(functools.partial(_forward, ops.sdpa_dense))
    backward = functools.partial(_backward, ops.sdpa_dense_backward)
    ops.flex_attention_backward.py_impl(Key.PrivateUse1)(backward)
    ops.flex_attention.py_impl(Key.AutocastPrivateUse1)(
        functools.partial(_autocast, ops.flex_attention)
    )
    ops.flex_attention_backward.fallthrough(Key.AutocastPrivateUse1)


def _autocast(op: Any, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("xlite")
    cast = (x if x.dtype == torch.float64 else x.to(dtype) for x in args[:3])
    with torch.autocast("xlite", enabled=False):
        return op(*cast, *args[3:], **kwargs)


def _blocks(query: Tensor, key: Tensor) -> Iterator[slice]:
    """PyTorch's math keeps several arrays of a block's scores."""
    row = query.shape[0] * query.shape[1] * key.shape[2]
    size = max(attention.MIN_LOOPED, attention.MAX_SCORES // 8 // max(row, 1))
    return (slice(start, start + size) for start in range(0, max(query.shape[2], 1), size))


def _shifted(function: Callable[..., Any] | None, place: int, rows: slice) -> Any:
    """The function, whose argument at that place counts the queries from the block's first."""

    def call(*args: Any) -> Any:
        assert function is not None
        return function(*args[:place], args[place] + rows.start, *args[place + 1 :])

    return function and call


def _mask_of(mask: tuple[Any, ...], rows: slice) -> tuple[Any, ...]:
    return *mask[:-1], _shifted(mask[-1], 2, rows)


def _forward(
    dense: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    score, mask, *rest = args
    outputs, *statistics = zip(
        *(
            dense(
                query[:, :, rows],
                key,
                value,
                _shifted(score, 3, rows),
                _mask_of(mask, rows),
                *rest,
                **kwargs,
            )
            for rows in _blocks(query, key)
        )
    )
    return _like(query, outputs), *(torch.cat(parts, 2) for parts in statistics)


def _backward(
    dense: Any, query: Tensor, key: Tensor, value: Tensor, *args: Any, **kwargs: Any
) -> Any:
    by_query, (score, joint, mask, *rest) = args[:4], args[4:]
    parts, sums = [], list[Any]()
    for rows in _blocks(query, key):
        sliced = (None if x is None else x[:, :, rows] for x in by_query)
        functions = _shifted(score, 3, rows), _shifted(joint, 3, rows), _mask_of(mask, rows)
        part, *shared, captured = dense(
            query[:, :, rows], key, value, *sliced, *functions, *rest, **kwargs
        )
        parts.append(part)
        terms = [*shared, *captured]
        sums = [_added(total, term) for total, term in zip(sums or [None] * len(terms), terms)]
    totals = [None if x is None else x.to(like.dtype) for x, like in zip(sums, terms)]
    return _like(query, parts), *totals[:2], tuple(totals[2:])


def _added(total: Tensor | None, term: Tensor | None) -> Tensor | None:
    if term is None:
        return None
    return (
        term.to(torch.promote_types(term.dtype, torch.float32))
        if total is None
        else total.add_(term)
    )


def _like(query: Tensor, parts: Any) -> Tensor:
    """The blocks joined, with their dimensions in the order that the queries have in memory."""
    return sys.modules[_OPS]._permute_strides(torch.cat(parts, 2), query.stride())
