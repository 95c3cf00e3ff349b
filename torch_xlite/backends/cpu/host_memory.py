"""XLA's buffers as CPU tensors and back, with no copy either way."""

import numpy as np
import torch
from jax import Array

from torch_xlite import _C
from torch_xlite.backends.portable import Backend
from torch_xlite.ir.layout import Layout, stored_spec


def borrow(backend: Backend, array: Array, shared: bool) -> torch.Tensor:
    """The view that the tensor holds keeps XLA from donating the buffer under a kernel."""
    view = backend.get(array)
    tensor = _C.borrow(view.__array_interface__["data"][0], view.nbytes, (array, view))
    return tensor.clone() if shared else tensor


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
