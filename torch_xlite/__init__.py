"""A PyTorch device that runs as fused XLA programs. Importing this package registers "xlite".

The public names are on `torch.xlite`.
"""

import warnings

import torch

from torch_xlite._extension import check_build

__version__ = "0.1.0"


def _warn_of_displacement() -> None:
    other = torch.accelerator.current_accelerator()
    # Unlike `is_available`, counting CUDA's devices leaves the process free to fork.
    if other is not None and getattr(torch, other.type).device_count() > 0:
        warnings.warn(
            "Importing torch_xlite makes xlite this process's accelerator in place of "
            f"{other.type}. Backward passes on {other.type} tensors will fail, and "
            "torch.accelerator, pinned memory and fork_rng() will refer to xlite.",
            stacklevel=4,
        )


def _register() -> None:
    # The rename cannot be undone and leaves torch broken until the device module is registered,
    # so whatever can fail comes first.
    check_build()
    _warn_of_displacement()
    from torch_xlite import device, integrations
    from torch_xlite.graph import cuts, dispatch, half_fft
    from torch_xlite.lowering import composites, sparse

    torch.utils.rename_privateuse1_backend("xlite")
    torch._register_device_module("xlite", device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dispatch.claim_ops()
    composites.install()
    sparse.install()
    half_fft.install()
    cuts.watch_optimizers()
    integrations.install()


_register()
