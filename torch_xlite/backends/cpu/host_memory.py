"""XLA's buffers as CPU tensors and back, with no copy either way."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from jax import Array

from torch_xlite import _C
from torch_xlite.backends.cpu.library import ADDRESS
from torch_xlite.backends.cpu.memo import memo
from torch_xlite.backends.portable import Backend
from torch_xlite.ir.layout import Layout, stored_spec
from torch_xlite.ir.steady import Derived
from torch_xlite.runtime.host import strided


def borrow(backend: Backend, array: Array, shared: bool) -> torch.Tensor:
    """The view that the tensor holds keeps XLA from donating the buffer under a kernel."""
    if shared:
        return _bytes(backend, array).clone()
    memo.forget(id(array))
    return _bytes(backend, array)


def _bytes(backend: Backend, array: Array) -> torch.Tensor:
    view = backend.get(array)
    return _C.borrow(view.__array_interface__["data"][0], view.nbytes, (array, view))


def give_back(backend: Backend, tensor: torch.Tensor) -> Array | np.ndarray:
    """The array that was borrowed, since only XLA's own can be donated, or else the values."""
    raw, owner = _C.storage_bytes(tensor), _C.owner_of(tensor)
    spec = stored_spec(Layout.of(tensor)) if owner is None else owner[1]
    # Bytes that were written through another dtype may be no booleans.
    if spec.nbytes != raw.size or (spec.dtype == bool and raw.max(initial=0) > 1):
        return raw
    if owner is not None and owner[0].device == backend.device:
        return owner[0]
    return raw.view(spec.dtype).reshape(spec.shape)


def derived(backend: Backend, value: Derived, arrays: Sequence[Array]) -> tuple[Array, object]:
    """A program's argument, from the arrays of its slots, and what must outlive the run."""
    derive = functools.partial(_derive, backend, value, arrays)
    return memo.get(arrays, value.recipe, functools.partial(_C.call_cleanly, derive))


def _derive(backend: Backend, value: Derived, arrays: Sequence[Array]) -> tuple[Array, object]:
    storages = (_bytes(backend, array).untyped_storage() for array in arrays)
    layouts = (source and source.layout for source in value.sources)
    tensors = [at and strided(next(storages), at.dtype, 0, at.shape, at.strides) for at in layouts]
    result = value.function(*value.options, *tensors)
    if value.spec == ADDRESS:
        return backend.put(np.array(result._cdata, ADDRESS.dtype)), result
    raw = _C.storage_bytes(result.contiguous())
    return backend.put(raw.view(value.spec.dtype).reshape(value.spec.shape)), None
