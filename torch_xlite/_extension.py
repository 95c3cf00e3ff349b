"""Refuses to load the extension into a torch that it was not compiled for."""

from pathlib import Path

import torch


def check_build() -> None:
    """Raise one clear error where loading would give an undefined symbol, or a crash later."""
    stamp = Path(__file__).with_name("_built_with.txt")
    running = torch.__version__.partition("+")[0]
    if not stamp.exists():
        raise ImportError(
            f"The extension of torch_xlite in {stamp.parent} is not built. Run `make build` in "
            "the checkout, or leave that folder to use an installed torch_xlite."
        )
    if (built := stamp.read_text()) != running:
        raise ImportError(
            f"torch_xlite was built for torch {built}, but torch {running} is installed. Rebuild "
            "it with `pip install --force-reinstall --no-deps --no-cache-dir <its source>`, or "
            f"change torch with `pip install torch=={built}`."
        )
