"""`layout` alone, against NumPy's indexing of the same bytes, on random strides and dtypes."""

import random

import jax
import numpy as np
import pytest
import torch
from twins import DTYPES, bytes_covered, random_view, repeats_itself

from torch_xlite.backends.portable import COMPILER_OPTIONS
from torch_xlite.graph.tape import tapes
from torch_xlite.ir import layout
from torch_xlite.runtime.dtypes import storage_dtype

NBYTES = 192


def random_bytes(chooser, count, dtype):
    """Any bits that the dtype can hold, with many NaNs and denormals."""
    choices = [0, 1] if dtype == torch.bool else [0, 1, 0x7F, 0x80, 0x81, 0xC1, 0xFF, 0xFF]
    return np.array(chooser.choices(choices, k=count), np.uint8)


def random_case(seed):
    """A CPU tensor that is some view of a storage, and the bytes of that in any dtype."""
    chooser = random.Random(seed)
    stored, dtype = chooser.choice(DTYPES), chooser.choice(DTYPES)
    raw = random_bytes(chooser, NBYTES, torch.bool if torch.bool in (stored, dtype) else stored)
    x = torch.from_numpy(raw).view(chooser.choice([stored, dtype])).view(2, 3, -1)
    for _ in range(chooser.randint(0, 3)):
        try:
            view = random_view(x, chooser, chooser)(x)
        except (RuntimeError, IndexError):
            continue
        plain = not (view.is_conj() or view.is_neg()) and view.dtype in (x.dtype, x.real.dtype)
        x = view if plain and view.numel() else x
    value = raw.view(storage_dtype(stored)).reshape(chooser.choice([(-1,), (4, -1)]))
    new = random_bytes(chooser, x.nbytes, x.dtype)
    if x.dtype == torch.bfloat16:  # The payload of a NaN in a bfloat16 tensor is not promised.
        for numbers in (raw, new):
            numbers[1::2] &= 0xBF
    return x, raw, value, new


def straddles_rows(x):
    """What the C++ kernel finds at the call, by brute force."""
    geometry = layout._geometry(layout.Layout.of(x))
    if geometry.grid is None:
        return False
    corner = np.unravel_index(x.storage_offset(), geometry.grid)
    return any(at + run[0] > size for at, run, size in zip(corner, geometry.runs, geometry.grid))


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 2000), marks=pytest.mark.slow)]
)
def test_reads_and_writes_move_exactly_the_tensors_bytes(seeds):
    for seed in seeds:
        x, raw, value, new = random_case(seed)
        where = layout.Layout.of(x, straddles_rows(x))

        def access(value, offset, new, where=where):
            return layout.read(value, where, offset), layout.write(value, where, offset, new)

        with tapes[0].backend.settings():
            typed = new.view(where.spec.dtype).reshape(where.shape)
            results = jax.jit(access, compiler_options=COMPILER_OPTIONS)(
                value, x.storage_offset(), typed
            )
        read, written = (np.frombuffer(np.asarray(r).tobytes(), np.uint8) for r in results)

        np.testing.assert_array_equal(read, raw[bytes_covered(x)], f"{seed} {value.dtype} {where}")
        if not repeats_itself(x):
            raw[bytes_covered(x)] = new
            np.testing.assert_array_equal(written, raw, f"{seed} {value.dtype} {where}")
