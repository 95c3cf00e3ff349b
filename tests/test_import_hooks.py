"""Waiting for the import of another library, which may not be installed."""

import importlib
import importlib.util
import sys

import pytest

from torch_xlite.integrations.imports import after_import


@pytest.fixture(autouse=True)
def own_finders(monkeypatch):
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))


def test_the_action_follows_the_import_and_not_a_search(tmp_path, monkeypatch):
    (tmp_path / "awaited_library.py").write_text("VALUE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    seen = []
    after_import("awaited_library", lambda: seen.append(sys.modules["awaited_library"].VALUE))
    assert importlib.util.find_spec("awaited_library") and seen == []
    importlib.import_module("awaited_library")
    after_import("awaited_library", lambda: seen.append("at once"))
    assert seen == [1, "at once"]


def test_a_missing_library_stays_missing():
    after_import("missing_library", pytest.fail)
    assert importlib.util.find_spec("missing_library") is None
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("missing_library")
