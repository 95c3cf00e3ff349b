"""The outcomes of a conformance run, as one line of JSON for each change.

A line counts only for the source and the versions that wrote it.
"""

import functools
import hashlib
import json
import sys
from importlib.metadata import version
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES = (
    "torch_xlite/**/*.py",
    "csrc/*",
    "tests/conformance/*.py",
    "tests/conftest.py",
    "tests/support.py",
)
PACKAGES = ("torch", "jax", "jaxlib", "numpy")


@functools.cache
def revision():
    """A digest of all that decides a test's outcome, which the report's wording does not."""
    digest = hashlib.sha256(repr([sys.version, *map(version, PACKAGES)]).encode())
    for path in sorted(path for pattern in SOURCES for path in ROOT.glob(pattern)):
        if path != ROOT / "tests/conformance/report.py":
            digest.update(repr((str(path.relative_to(ROOT)), path.read_bytes())).encode())
    return digest.hexdigest()[:16]


def name_of(test):
    """PyTorch names the first class that it instantiates differently, whichever that is."""
    return test.replace("PRIVATEUSE1::", "XLITE::")


def append(path, test, outcome, **facts):
    record = {"test": name_of(test), "outcome": outcome, "revision": revision(), **facts}
    with open(path, "a") as file:
        print(json.dumps(record), file=file)


def read(path):
    """The latest record of each test, at this revision."""
    lines = Path(path).read_text().splitlines() if Path(path).exists() else []
    records = {r["test"]: r for r in map(json.loads, lines) if r.get("revision") == revision()}
    return {test: record for test, record in records.items() if record["outcome"] != "interrupted"}


def forget_unfinished(path):
    """After Ctrl-C, the test that was running has not crashed, and is to run again."""
    for test, record in read(path).items():
        if record["outcome"] == "crashed":
            append(path, test, "interrupted")
