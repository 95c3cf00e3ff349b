"""The CPU backend's rewrites of the op graph. Importing this package registers them."""

import importlib
import pkgutil

from torch_xlite.ir import rewrites
from torch_xlite.ir.patterns import Patterns

patterns = Patterns(rewrites.patterns)

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
