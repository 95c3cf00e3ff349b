"""Lets a run be resumed: with `CONFORMANCE_LOG` set, what has passed is not run again."""

import gc
import math
import os

import pytest
from conformance import log, selection

LOG = os.environ.get("CONFORMANCE_LOG")


def pytest_configure(config):
    selection.keyword = config.option.keyword


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    gc.freeze()  # Or every full collection would walk the databases.
    if LOG:
        done = {test for test, record in log.read(LOG).items() if _stands(record)}
        items[:] = [item for item in items if log.name_of(item.nodeid) not in done]


def _stands(record):
    """Whether a test need not run again: it did not fail, and had the samples now asked for."""
    if record["outcome"] in ("failed", "crashed"):
        return record["outcome"] == "crashed"  # It would end this run too.
    complete = "chosen" in record and record["chosen"] == record["samples"]
    return complete or _count(record["asked"]) >= _count(selection.SAMPLES)


def _count(samples):
    return math.inf if samples == "all" else int(samples or 0)


def pytest_runtest_setup(item):
    if LOG:
        log.append(LOG, item.nodeid, "crashed")  # Stands unless the test ends.


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if LOG and (call.when == "call" or not report.passed):
        outcome = "gap" if hasattr(report, "wasxfail") else report.outcome
        facts = dict(item.user_properties, asked=selection.SAMPLES, run=selection.describe())
        facts["seconds"] = round(report.duration, 2)
        if report.failed:
            facts["error"] = report.longreprtext[-4000:]
        log.append(LOG, item.nodeid, outcome, **facts)
    return report


def pytest_keyboard_interrupt():
    if LOG:
        log.forget_unfinished(LOG)


@pytest.fixture(autouse=True)
def _record(request, record_property):
    """Lets a unittest-style test add to its line of the log."""
    if request.instance is not None:
        request.instance.record = record_property
