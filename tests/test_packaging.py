"""Installing with pip, and the match between the extension and torch."""

import subprocess
import sys
import venv
from pathlib import Path
from unittest import mock

import pytest
import torch

from build_support import backend
from torch_xlite._extension import check_build

CHECKOUT = Path(__file__).parents[1]
PROGRAM = "import torch, torch_xlite; print((torch.arange(4, device='xlite') * 2).sum().item())"


def test_the_build_asks_for_the_users_torch(tmp_path):
    with mock.patch("sysconfig.get_path", return_value=str(tmp_path)):
        assert "torch==2.13.0" in backend.get_requires_for_build_wheel()
        (tmp_path / "torch-2.11.0+cu128.dist-info").mkdir()
        metadata = tmp_path / "torch-2.11.0+cu128.dist-info" / "METADATA"
        metadata.write_text("Name: torch\nVersion: 2.11.0+cu128\n")
        assert "torch==2.11.0" in backend.get_requires_for_build_wheel()


def test_another_torch_is_refused_with_the_fix():
    message = "built for torch .* but torch 2.99.0 is installed.*pip install"
    other = mock.patch.object(torch, "__version__", "2.99.0+cpu")
    with other, pytest.raises(ImportError, match=message):
        check_build()


@pytest.mark.slow
def test_pip_installs_the_sdist_the_wheel_and_the_repository(tmp_path):
    def run(*command):
        return subprocess.run(command, cwd=tmp_path, check=True, stdout=subprocess.PIPE).stdout

    venv.create(tmp_path / "venv", with_pip=True)
    python = tmp_path / "venv/bin/python"
    run(sys.executable, "-m", "build", "--outdir", "dist", CHECKOUT)
    (sdist,), (wheel,) = tmp_path.glob("dist/*.tar.gz"), tmp_path.glob("dist/*.whl")
    for source in (sdist, wheel, f"git+{CHECKOUT.as_uri()}"):
        run(python, "-m", "pip", "install", source)
        assert run(python, "-c", PROGRAM) == b"12\n"
        run(python, "-m", "pip", "uninstall", "--yes", "torch_xlite")
