"""The package's layers import one way, and only the backends know a platform."""

import ast
import re
from pathlib import Path

import pytest

import torch_xlite
from torch_xlite.integrations.patches import PATCHES

PACKAGE = Path(torch_xlite.__file__).parent
LAYERS = ["runtime", "lowering", "ir", "backends", "compiler", "graph", "device", "integrations"]
SOURCES = {layer: sorted((PACKAGE / layer).rglob("*.py")) for layer in LAYERS}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def test_every_folder_is_a_layer():
    assert {path.parent.name for path in PACKAGE.glob("*/__init__.py")} == set(LAYERS)


@pytest.mark.parametrize("layer", LAYERS)
def test_imports_run_one_way(layer):
    barred = [f"torch_xlite.{above}." for above in LAYERS[LAYERS.index(layer) + 1 :]]
    barred += ["torch_xlite.backends.cpu."] * (layer != "backends")
    found = [(path.name, name) for path in SOURCES[layer] for name in imported(path)]
    assert [each for each in found if f"{each[1]}.".startswith(tuple(barred))] == []


@pytest.mark.parametrize("layer", [layer for layer in LAYERS if layer != "backends"])
def test_only_the_backends_ask_for_the_platform(layer):
    asks = re.compile(
        r"platform\w* *(==|!=|in\b|=)|default_backend|default_device|platform_dependent|xla_[cg]pu"
        r"|jax\.ffi|sched_getaffinity|cpu_count|CpuBackend"
    )
    lines = [(path.name, line) for path in SOURCES[layer] for line in path.read_text().splitlines()]
    assert [
        each for each in lines if asks.search(each[1].replace("_set_default_backend", ""))
    ] == []


def test_every_patch_is_listed_and_documented():
    patches = {module.__name__.rpartition(".")[2] for module in PATCHES}
    others = {"__init__", "imports", "lightning", "patches", "queues", "refusals"}
    assert {path.stem for path in SOURCES["integrations"]} - others == patches
    documented = (Path(__file__).parents[1] / "docs/libraries.md").read_text()
    assert [name for name in patches if f"`{name}`" not in documented] == []


def test_every_public_name_is_in_the_reference():
    documented = (Path(__file__).parents[1] / "docs/reference.md").read_text()
    names = [name for name in torch_xlite.device.__all__ if not name.startswith("_")]
    assert [name for name in names if not re.search(rf"(`|-> ){name}[(`]", documented)] == []
