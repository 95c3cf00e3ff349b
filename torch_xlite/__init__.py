"""A PyTorch device that runs as fused XLA programs. Importing this package registers "xlite".

The public names are on `torch.xlite`.
"""

import torch

from torch_xlite._extension import check_build

__version__ = "0.1.0"


def _register() -> None:
    # The rename cannot be undone and leaves torch broken until the device module is registered,
    # so whatever can fail comes first.
    check_build()
    from torch_xlite import device, integrations
    from torch_xlite.graph import cuts, dispatch

    torch.utils.rename_privateuse1_backend("xlite")
    torch._register_device_module("xlite", device)
    torch.utils.generate_methods_for_privateuse1_backend(for_storage=True)
    dispatch.claim_ops()
    cuts.watch_optimizers()
    integrations.install()


_register()
