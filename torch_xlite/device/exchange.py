"""Tensors as JAX arrays and back. A shared buffer is never donated, so neither side changes it."""

import jax
import torch

from torch_xlite import _C
from torch_xlite.device.devices import current_device
from torch_xlite.graph.tape import tapes
from torch_xlite.ir import layout
from torch_xlite.ir.calls import on_device
from torch_xlite.runtime.dtypes import storage_dtype


def to_jax(tensor: torch.Tensor) -> jax.Array:
    """The tensor's present values. Later writes to the tensor do not change them.

    A contiguous tensor that is no view of another shares its buffer with the array, so do not
    donate the array while the tensor is in use.
    """
    require_on_device(tensor, "to_jax")
    where, offset = layout.Layout.of(tensor), int(tensor.storage_offset())
    plain = where.whole and tensor.is_contiguous() and not (where.conj or where.neg)

    def elements(value: jax.Array | None) -> jax.Array:
        if plain and value is not None and (value.shape, value.dtype) == where.spec:
            return value
        # Nobody has proved that this offset keeps the tensor within the rows of its storage.
        found = layout.read(value, where._replace(wraps=True), offset)
        return found.copy() if where.whole else found  # It might still be the slot's buffer.

    tape = tapes[tensor.device.index]
    return _C.on_tape([tensor], lambda: tape.share(_C.slot(tensor), elements))


def from_jax(array: jax.Array) -> torch.Tensor:
    """An xlite tensor of the array's values. Writes to the tensor do not change the array.

    It shares the array's buffer until it is first written, so do not donate the array meanwhile.
    An array that is not on one of the xlite devices is copied to the current one.
    """
    if not isinstance(array, jax.Array) or isinstance(array, jax.core.Tracer):
        raise TypeError(f"from_jax takes a concrete JAX array, but got {type(array).__name__}")
    dtype = torch_dtype(array.dtype)
    places = [{device} for device in jax.local_devices()]
    index = places.index(array.devices()) if array.devices() in places else current_device()
    place = torch.device("xlite", index)
    # Or deterministic mode would record a fill, which would overwrite the array.
    tensor = _C.call_cleanly(lambda: torch.empty(array.shape, dtype=dtype, device=place))
    if array.size:
        _C.on_tape([tensor], lambda: tapes[index].adopt(_C.slot(tensor), array))
    return tensor


def torch_dtype(dtype: jax.typing.DTypeLike) -> torch.dtype:
    found = getattr(torch, str(dtype), None)
    if not isinstance(found, torch.dtype) or storage_dtype(found) != dtype:
        raise TypeError(f"xlite has no counterpart of JAX's dtype {dtype}")
    return found


def require_on_device(tensor: torch.Tensor, caller: str) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{caller} takes a tensor, but got {type(tensor).__name__}")
    if not on_device(tensor):
        raise ValueError(f"{caller} takes xlite tensors, but got one on {tensor.device}")
    if type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        raise TypeError(f"{caller} takes plain tensors, but got a {type(tensor).__name__}")
