"""A logged outcome stands only for the source and the versions that gave it."""

from unittest import mock

import pytest
from conformance import log

FILES = ["torch_xlite/graph/tape.py", "csrc/kernel.cpp", "tests/conformance/oracle.py"]


def project(path, **changes):
    """Has the log describe the files beside the path. This run may have a log of its own."""
    return mock.patch.multiple(log, ROOT=path.parent, revision=log.revision.__wrapped__, **changes)


@pytest.fixture
def path(tmp_path):
    """The log of a small project, with one pass in it."""
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("before")
    with project(tmp_path / "log"):
        log.append(tmp_path / "log", "test", "passed")
    return tmp_path / "log"


def passes(path, **changes):
    with project(path, **changes):
        return list(log.read(path))


def test_a_pass_stands_while_nothing_changes(path):
    assert passes(path) == ["test"]


@pytest.mark.parametrize("name", FILES)
def test_a_pass_of_other_source_is_dropped(path, name):
    (path.parent / name).write_text("after")
    assert not passes(path)


@pytest.mark.parametrize("package", ["torch", "jax", "jaxlib"])
def test_a_pass_with_another_version_is_dropped(path, package, installed=log.version):
    assert not passes(path, version=lambda name: "0" if name == package else installed(name))
