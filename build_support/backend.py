"""setuptools' build backend, with the torch that the extension will run with as a build need.

PyTorch has no stable C++ interface for backends, so the extension works only with the release
that it was compiled against.
"""

import importlib.metadata
import sysconfig
from typing import Any

from setuptools.build_meta import *  # noqa: F403

TESTED_TORCH = "2.13.0"
# XLA runs a handler that was built with the headers of an older release, but not of a newer one.
OLDEST_JAXLIB = "0.10.2"


def target_torch() -> str:
    """The release of torch in the user's environment, or the tested one if there is none."""
    # Build isolation takes the environment off sys.path, but sysconfig still names its folder.
    folders = [sysconfig.get_path("platlib")]
    for installed in importlib.metadata.distributions(name="torch", path=folders):
        return installed.version.partition("+")[0]
    return TESTED_TORCH


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [f"torch=={target_torch()}", f"jaxlib=={OLDEST_JAXLIB}", "ninja", "numpy"]


get_requires_for_build_sdist = get_requires_for_build_editable = get_requires_for_build_wheel
