"""The entry point that `import torch` calls.

It lives outside the package because importing that makes xlite the process's accelerator, which
merely installing it must not do.
"""

import importlib
import os


def autoload() -> None:
    if os.environ.get("XLITE_AUTOLOAD") == "1":
        importlib.import_module("torch_xlite")
