"""Says in words why one graph is not another."""

from collections.abc import Callable
from typing import Any

from torch_xlite.ir.graph import Graph, Stored
from torch_xlite.ir.signature import Number, Operand, Signature

_LAYOUT_FIELDS = {
    "shape": "shape",
    "dtype": "dtype",
    "strides": "strides",
    "nbytes": "bytes of storage",
    "conj": "conjugate bit",
    "neg": "negative bit",
    "wraps": "an offset that straddles rows",
    "varying": "padded dimensions",
}


def first_change(old: Graph, new: Graph, name: Callable[[Signature], str]) -> str:
    """The earliest difference, of which later ones mostly follow. `name` labels an op."""
    for index, (before, now) in enumerate(zip(old.signatures, new.signatures)):
        if before.op is not now.op:
            return f"op {index} is {name(now)}, and was {before.op}"
        if before is not now:
            return f"in {name(now)}, {_call_change(before, now)}"
    if len(old.signatures) != len(new.signatures):
        return f"it has {len(new.signatures)} ops, and had {len(old.signatures)}"
    for (_, old_slots, _), (signature, slots, _) in zip(old.entries(), new.entries()):
        if old_slots != slots:
            return f"{name(signature)} is given other tensors of the program than before"
        for slot in slots:
            tensor = f"tensor s{slot} of {name(signature)}"
            if old.dead[slot] != new.dead[slot]:
                return f"{tensor} is {'no longer' if new.dead[slot] else 'now'} kept by the caller"
            if old.stored[slot] != new.stored[slot]:
                return (
                    f"{tensor} is {_stored(new.stored[slot])}, and was {_stored(old.stored[slot])}"
                )
    return "an equal program was unloaded, or is on another device"


def _call_change(old: Signature, new: Signature) -> str:
    for declared, before, now in zip(new.op._schema.arguments, old.call, new.call):
        if change := _change(f"`{declared.name}`", before, now):
            return change
    return _change("the result", old.destinations, new.destinations) or (
        "its indices are checked elsewhere"
        if old.verified != new.verified
        else "a flag or the function is new"
    )


def _change(what: str, old: Any, new: Any) -> str | None:
    if isinstance(old, Operand) and isinstance(new, Operand):
        for field, label in _LAYOUT_FIELDS.items():
            before, now = getattr(old.layout, field), getattr(new.layout, field)
            if before != now:
                return f"{what} has {label} {_show(now)}, and had {_show(before)}"
        return None
    if type(old) is type(new) is tuple and len(old) == len(new) and _has_operands(new):
        changes = (_change(f"item {i} of {what}", *pair) for i, pair in enumerate(zip(old, new)))
        return next(filter(None, changes), None)
    return None if _show(old) == _show(new) else f"{what} is {_show(new)}, and was {_show(old)}"


def _has_operands(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, Operand) for value in values)


def _show(value: Any) -> str:
    if isinstance(value, Operand):
        return "a tensor"
    if isinstance(value, Number):
        return f"a run-time {value.dtype} number"
    if type(value) is tuple:
        return (
            f"{len(value)} tensors" if _has_operands(value) else f"[{', '.join(map(_show, value))}]"
        )
    return repr(value)


def _stored(stored: Stored | None) -> str:
    if stored is None:
        return "unwritten"
    shared = ", shared with JAX" if stored.shared else ""
    return f"stored as {stored.spec.dtype.name}{list(stored.spec.shape)}{shared}"
