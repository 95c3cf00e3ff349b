"""Builds the C++ extension. Everything else is in pyproject.toml."""

import os
from pathlib import Path

import jaxlib
import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension, include_paths

TORCH = torch.__version__.partition("+")[0]
# Unless the build backend knows that there is no torch to replace, any will do for the installer.
TORCH_NEEDED = os.environ.get("XLITE_TORCH_NEEDED", "torch")
JAX = ">=0.10.2,<0.13"
HEADERS = [*include_paths(), Path(jaxlib.__file__).with_name("include")]


class Build(BuildExtension):
    """Leaves the release of torch beside the extension, for the check at import."""

    def run(self) -> None:
        super().run()
        Path(self.get_ext_fullpath("torch_xlite._C")).with_name("_built_with.txt").write_text(TORCH)


setup(
    install_requires=[
        TORCH_NEEDED,
        f"jax{JAX}",
        f"jaxlib{JAX}",
        "numpy>=2",
        "scipy",
        "flatbuffers",
    ],
    extras_require={"cuda": [f"jax[cuda12]{JAX}"], "test": ["pytest", "expecttest"]},
    ext_modules=[
        CppExtension(
            "torch_xlite._C",
            sources=sorted(map(str, Path("csrc").glob("*.cpp"))),
            depends=sorted(map(str, Path("csrc").glob("*.h"))),
            extra_compile_args=[
                *("-std=c++20", "-O2", "-g0", "-fvisibility=hidden", "-Wall", "-Wextra"),
                *os.environ.get("XLITE_BUILD_FLAGS", "").split(),  # These override the above.
                *(f"-isystem{path}" for path in HEADERS),  # Warn of our code alone.
            ],
        )
    ],
    cmdclass={"build_ext": Build},
)
