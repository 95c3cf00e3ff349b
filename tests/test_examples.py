"""The examples that no other test runs."""

import re
from pathlib import Path

import pytest
from support import run_python

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_the_demo_reaches_its_accuracy_with_few_compiles():
    summary = run_python(EXAMPLES / "digits.py").splitlines()[-1]
    accuracy, compiles = re.match(r"([\d.]+)% .* (\d+) compiles", summary).groups()
    assert float(accuracy) >= 97
    assert int(compiles) <= 6


@pytest.mark.slow
def test_pretrained_sentiment_matches_the_cpu():
    *verdicts, difference = run_python(EXAMPLES / "sentiment.py").splitlines()
    assert [line.split()[0] for line in verdicts] == ["POSITIVE", "NEGATIVE", "POSITIVE"]
    assert float(difference.split()[-1]) <= 1e-4
