"""Installing with pip and uv, and the match between the extension and torch."""

import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path
from unittest import mock

import pytest
import torch

from build_support import backend
from torch_xlite._extension import check_build

CHECKOUT = Path(__file__).parents[1]
PROGRAM = "import torch, torch_xlite; print((torch.arange(4, device='xlite') * 2).sum().item())"


def test_the_build_asks_for_the_users_torch(tmp_path):
    (tmp_path / "torch-2.11.0+cu128.dist-info").mkdir()
    metadata = tmp_path / "torch-2.11.0+cu128.dist-info" / "METADATA"
    metadata.write_text("Name: torch\nVersion: 2.11.0+cu128\n")
    with mock.patch("sysconfig.get_path", return_value=str(tmp_path)):
        assert "torch==2.11.0" in backend.get_requires_for_build_wheel()


def test_another_torch_is_refused_with_the_fix():
    message = "built for torch .* but torch 2.99.0 is installed.*pip install"
    other = mock.patch.object(torch, "__version__", "2.99.0+cpu")
    with other, pytest.raises(ImportError, match=message):
        check_build()


def run(*command, cwd=None):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PIP_")}
    environment["PIP_CONFIG_FILE"] = os.devnull
    done = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    return done.stdout + done.stderr


def stand_in(folder, name, version, source=""):
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as wheel:
        info = f"{name}-{version}.dist-info"
        wheel.writestr(f"{name}/__init__.py", f"__version__ = {version!r}")
        wheel.writestr(f"{name}/utils/cpp_extension.py", source)
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")


NO_COMPILER = """
from setuptools import Extension
from setuptools.command.build_ext import build_ext
include_paths = list
CppExtension = lambda name, **_: Extension(name, [])
class BuildExtension(build_ext):
    def build_extension(self, extension): ...
"""


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """The last commit's build, with stand-ins for torch and the compiler, in each of its forms."""
    folder = tmp_path_factory.mktemp("sources")
    index, checkout = folder / "index", folder / "checkout"
    subprocess.run(
        [sys.executable, "-m", "pip", "download", "-q", "-d", index, "setuptools>=77"], check=True
    )
    for version in ("2.11.0", "2.13.0", "2.14.1"):
        stand_in(index, "torch", version, NO_COMPILER)
    for name in ("jax", "jaxlib", "ninja", "numpy", "scipy", "flatbuffers"):
        stand_in(index, name, "0.10.2" if "jax" in name else "99")
    run("git", "clone", "-q", CHECKOUT, checkout)
    with mock.patch.dict(os.environ, PIP_NO_INDEX="1", PIP_FIND_LINKS=str(index)):
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, checkout], check=True)
    commit = run("git", "rev-parse", "HEAD", cwd=checkout).strip()
    forms = {"sdist": next(folder.glob("*.tar.gz")), "wheel": next(folder.glob("*.whl"))}
    return index, forms | {"git": f"git+{checkout.as_uri()}@{commit}", "checkout": checkout}


def installed(folder, installer, index, *installs):
    """In a new environment: what the last install printed, torch's version, and the build's."""
    venv.create(folder, with_pip=installer == "pip")
    python, options = (
        folder / "bin/python",
        ("--no-index", "--find-links", index, "--cache-dir", index.parent / installer),
    )
    tool = (
        (python, "-m", "pip", "install")
        if installer == "pip"
        else (shutil.which("uv"), "pip", "install", "--python", python)
    )
    for arguments in installs:
        printed = run(*tool, *options, *arguments, cwd=folder)
    (packages,) = folder.glob("lib/*/site-packages")
    versions = [path.name.removesuffix(".dist-info")[6:] for path in packages.glob("torch-*")]
    built = [path.read_text() for path in packages.glob("torch_xlite/_built_with.txt")]
    return printed, versions, built


@pytest.mark.slow
@pytest.mark.parametrize("form", ["checkout", "sdist", "git", "wheel"])
def test_pip_never_replaces_torch_not_even_from_its_cache(sources, form, tmp_path):
    index, source = sources[0], [sources[1][form]]
    printed, versions, built = installed(tmp_path / "fresh", "pip", index, source)
    assert versions == built == ["2.13.0" if form == "checkout" else "2.14.1"], printed
    printed, versions, built = installed(
        tmp_path / "older", "pip", index, ["torch==2.11.0"], source
    )
    assert versions == ["2.11.0"] and built, (
        printed
    )  # If it is another, the import says what to do.
    assert built == versions or form != "checkout"


@pytest.mark.slow
@pytest.mark.parametrize("form", ["checkout", "sdist", "git", "wheel"])
def test_uv_never_replaces_torch(sources, form, tmp_path):
    index, source, torch = sources[0], sources[1][form], ["torch==2.11.0"]
    printed, versions, built = installed(tmp_path / "isolated", "uv", index, torch, [source])
    assert versions == ["2.11.0"]
    if form != "wheel":
        assert not built and "--no-build-isolation" in printed
        steps = [*torch, "setuptools", "ninja", "jaxlib"], ["--no-build-isolation", source]
        printed, *found = installed(tmp_path / "direct", "uv", index, *steps)
        assert found == [versions, versions], printed


@pytest.mark.slow
def test_pip_builds_the_sdist_for_the_torch_that_is_there(tmp_path):
    venv.create(tmp_path, with_pip=True)
    python, quiet = (
        tmp_path / "bin/python",
        {"check": True, "cwd": tmp_path, "stdout": subprocess.PIPE},
    )
    subprocess.run(
        [sys.executable, "-m", "build", "--sdist", "-n", "-o", "dist", CHECKOUT], **quiet
    )
    for wanted in (f"torch=={backend.TESTED_TORCH}", *tmp_path.glob("dist/*.tar.gz")):
        subprocess.run([python, "-m", "pip", "install", wanted], **quiet)
    assert subprocess.run([python, "-c", PROGRAM], **quiet).stdout == b"12\n"
