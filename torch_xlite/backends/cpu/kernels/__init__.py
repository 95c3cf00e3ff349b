"""What the CPU backend does in place of a portable rule. Importing this package registers it."""

import importlib
import pkgutil

from torch_xlite.lowering.candidates import Kernels

kernels = Kernels()

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
