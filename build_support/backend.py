"""setuptools' build backend, with the torch that the extension will run with as a build need.

PyTorch has no stable C++ interface for backends, so the extension works only with the release that
it was compiled against. Yet a wheel must not require that release, or installing it would replace
another. The import checks the match instead.
"""

import importlib.metadata
import os
import site
import sys
import sysconfig
from pathlib import Path
from typing import Any

from setuptools.build_meta import *  # noqa: F403

TESTED_TORCH = "2.13.0"
# XLA runs a handler that was built with the headers of an older release, but not of a newer one.
OLDEST_JAXLIB = "0.10.2"

UV = """
uv builds in an environment of its own, where torch_xlite cannot see which torch you have. Use:

    uv pip install torch "setuptools>=77" ninja jaxlib
    uv pip install --no-build-isolation <this source>
"""


def installed_torch() -> str | None:
    """The release in the user's environment."""
    # Build isolation takes the environment off sys.path, but sysconfig still names its folders.
    folders = [sysconfig.get_path(name) for name in ("platlib", "purelib")]
    if sys.prefix == sys.base_prefix:
        folders.insert(0, site.getusersitepackages())
    for installed in importlib.metadata.distributions(name="torch", path=folders):
        return installed.version.partition("+")[0]
    return None


def is_for_this_install_alone() -> bool:
    """pip keeps the wheels of what it has fetched into its own folders, but not of a checkout."""
    fetched = any(part.startswith("pip-") for part in Path.cwd().parts)
    return "PIP_BUILD_TRACKER" in os.environ and not fetched


if installed_torch() is None and is_for_this_install_alone():
    os.environ["XLITE_TORCH_NEEDED"] = f"torch=={TESTED_TORCH}"  # For setup.py.


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    release = installed_torch()
    if release is None and "UV" in os.environ:
        raise SystemExit(UV)
    # With no release named, the build and the install both take the newest.
    torch = f"torch=={release}" if release else os.environ.get("XLITE_TORCH_NEEDED", "torch")
    return [torch, f"jaxlib=={OLDEST_JAXLIB}", "ninja", "numpy"]


get_requires_for_build_sdist = get_requires_for_build_editable = get_requires_for_build_wheel
